"""Sinks transposes towards the outputs, where they meet their inverses. That keeps a network in NHWC."""

from itertools import accumulate
from operator import mul

from lowerdeck import ops
from lowerdeck.ir.graph import Graph
from lowerdeck.ir.node import Node
from lowerdeck.ir.rewrite import Builder, Rules, rewrite
from lowerdeck.ir.size import Shape
from lowerdeck.ops import Const, Reshape, Transpose, inverse
from lowerdeck.transforms.simplify import simplify, tidy

_TO_CHANNELS_FIRST = ((0, 3, 1, 2), (0, 4, 1, 2, 3))
_sink = Rules(simplify)
settle = Rules(tidy)
"""Makes what transposes remain as cheap as they can be."""


def optimize_layout(graph: Graph) -> Graph:
    return rewrite(rewrite(graph, _sink), Rules(simplify, settle))


@_sink.on(ops.Elementwise, ops.Concat)
def through_joins(_: Builder, node: Node) -> Node | None:
    transposed = [operand for operand in node.inputs if isinstance(operand, Transpose)]
    if not transposed:
        return None
    perm = max(transposed, key=lambda operand: operand.numel).perm
    moved = {operand: Transpose(operand, inverse(perm)) for operand in node.inputs}
    saved = sum(operand.numel for operand in transposed if operand.perm == perm)
    paid = sum(operand.numel for operand in node.inputs if not isinstance(operand, Const)) - saved
    # A tie goes to channels-last. It must go one way only, or the new transposes would sink back.
    if paid > saved or (paid == saved and perm not in _TO_CHANNELS_FIRST):
        return None
    changes = {"axis": perm[node.axis]} if isinstance(node, ops.Concat) else {}
    return Transpose(node.map_inputs(moved.__getitem__, **changes), perm)


@_sink.on(ops.Slice, ops.Flip, ops.Scan, ops.Pad, ops.Broadcast, ops.Reduce)
def through_one_operand(_: Builder, node: Node) -> Node | None:
    if not isinstance(node.inputs[0], Transpose):
        return None
    x, perm = node.inputs[0].x, node.inputs[0].perm
    match node:
        case ops.Pad():
            return Transpose(node.replace(x=x, pads=tuple(node.pads[axis] for axis in inverse(perm))), perm)
        case ops.Broadcast():
            return Transpose(node.replace(x=x, sizes=tuple(node.sizes[axis] for axis in inverse(perm))), perm)
        case ops.Reduce():
            return Transpose(node.replace(x=x, axes=tuple(sorted(perm[axis] for axis in node.axes))), perm)
        case ops.Slice() | ops.Flip() | ops.Scan():
            return Transpose(node.replace(x=x, axis=perm[node.axis]), perm)
    return None


@_sink.on(ops.Take)
def through_take(_: Builder, node: ops.Take) -> Node | None:
    if isinstance(node.x, Transpose) and node.indices.rank == 1:
        return Transpose(node.replace(x=node.x.x, axis=node.x.perm[node.axis]), node.x.perm)
    return None


@_sink.on(ops.ArgMax)
def into_argmax(_: Builder, node: ops.ArgMax) -> Node | None:
    if not isinstance(node.x, Transpose):
        return None
    others = [axis for axis in node.x.perm if axis != node.x.perm[node.axis] and node.x.x.shape[axis] != 1]
    return node.replace(x=node.x.x, axis=node.x.perm[node.axis]) if others == sorted(others) else None


def regrouping(before: Shape, after: Shape) -> list[tuple[list[int], list[int]]]:
    """A reshape as the smallest runs of axes, before and after, that hold the same elements.

    Axes of size 1 belong to no run.
    """
    sides = [[axis for axis, size in enumerate(shape) if size != 1] for shape in (before, after)]
    totals = [list(accumulate((shape[axis] for axis in axes), mul)) for shape, axes in zip((before, after), sides)]
    runs, starts = [], (0, 0)
    for end, total in enumerate(totals[0], 1):
        if total in totals[1]:
            ends = end, totals[1].index(total) + 1
            runs.append((sides[0][starts[0] : ends[0]], sides[1][starts[1] : ends[1]]))
            starts = ends
    return runs


@_sink.on(Reshape)
def through_reshape(_: Builder, node: Reshape) -> Node | None:
    """Each run of axes is reshaped where it lies in memory, once its own axes are brought together."""
    if not isinstance(node.x, Transpose):
        return None
    x, perm = node.x.x, node.x.perm
    runs = sorted(regrouping(node.x.shape, node.shape), key=lambda run: min(perm[axis] for axis in run[0]))
    order = [axis for _, axes in runs for axis in axes]
    if order == sorted(order):
        return None
    gathered = [perm[axis] for axes, _ in runs for axis in axes]
    # A unit axis goes beside its neighbour, so that a later inverse transpose finds the usual order.
    for axis in range(node.rank):
        if axis not in order:
            order.insert(order.index(axis - 1) + 1 if axis else 0, axis)
    inner = Transpose(x, (*(axis for axis in range(x.rank) if axis not in gathered), *gathered))
    reshaped = Reshape(x if inner.is_reshape else inner, tuple(node.shape[axis] for axis in order))
    return Transpose(reshaped, inverse(order))


@settle.on(Transpose)
def cheapest_transpose(_: Builder, node: Transpose) -> Node | None:
    if node.is_reshape:
        return ops.reshape(node.x, node.shape)
    if not (isinstance(node.x, Reshape) and isinstance(node.x.x, Transpose)):
        return None
    # Two transposes around a reshape are one, over axes fine enough for both.
    first = node.x.x
    split: list[Shape] = [(size,) for size in first.shape]
    pieces: dict[int, list[tuple[int, int]]] = {axis: [] for axis in range(node.rank)}
    for before, after in regrouping(first.shape, node.x.shape):
        if len(after) == 1:
            pieces[after[0]] = [(first.perm[axis], 0) for axis in before]
        elif len(before) == 1:
            split[before[0]] = tuple(node.x.shape[axis] for axis in after)
            pieces |= {axis: [(first.perm[before[0]], index)] for index, axis in enumerate(after)}
        else:
            return None
    wanted = [piece for axis in node.perm for piece in pieces[axis]]
    if len(wanted) > 6:
        return None
    stored = sorted(wanted)
    fine = ops.reshape(first.x, (split[first.perm.index(axis)][index] for axis, index in stored))
    return ops.reshape(Transpose(fine, tuple(stored.index(piece) for piece in wanted)), node.shape)
