"""Constant folding and local identities. They need no knowledge of a node's users."""

import math

import torch

from lowerdeck import ops
from lowerdeck.ir.interpret import compute
from lowerdeck.ir.node import Node
from lowerdeck.ir.rewrite import Builder, Rules
from lowerdeck.ir.size import is_static, product, static
from lowerdeck.ops import Binary, Broadcast, Clamp, Concat, Const, Reshape, Slice, Transpose, Unary, Weights
from lowerdeck.ops.elementwise import COMMUTATIVE
from lowerdeck.ops.formulas import power_by_products

tidy = Rules()
"""Rules that hold on a quantized graph too: they only rearrange."""
simplify = Rules(tidy, on_grids=False)


def compact(value: torch.Tensor) -> torch.Tensor:
    """Without the axes' repeats that `expand` made."""
    return value[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in value.stride())]


@tidy.on(Node)
def fold_constants(_: Builder, node: Node) -> Node | None:
    if not node.inputs or not is_static(node.shape) or isinstance(node, ops.Foreign):
        return None
    if 0 in node.shape:
        return Const(torch.empty(static(node.shape), dtype=node.dtype), quant=node.quant)
    known = {n: torch.empty(static(n.shape), dtype=n.dtype) for n in node.inputs if 0 in n.shape}
    known |= {n: n.value for n in node.inputs if isinstance(n, Const)}
    if len(known) < len(set(node.inputs)):
        return None
    if isinstance(node, ops.Elementwise):
        value = compute(node, {n: compact(tensor) for n, tensor in known.items()}).expand(static(node.shape))
        return Const(value, quant=node.quant)
    return Const(compute(node, known), quant=node.quant)


@tidy.on(Reshape, Transpose, Slice, ops.Flip)
def rearrange_weights(_: Builder, node: Reshape | Transpose | Slice | ops.Flip) -> Node | None:
    """Quantized weights stay quantized while each row keeps its scale."""
    if not isinstance(node.x, Weights) or node.x.scales.shape[1] > 1 or not node.rank:
        return None
    scales = node.eval(node.x.scales.reshape(-1, *[1] * (node.x.rank - 1)).expand(static(node.x.shape)))
    scales = scales.reshape(len(scales), -1)
    if not bool((scales == scales[:, :1]).all()):
        return None
    return Weights(node.eval(node.x.codes), scales[:, :1].clone(), node.x.bits)


@tidy.on(Reshape)
def merge_reshapes(_: Builder, node: Reshape) -> Node | None:
    match node.x:
        case x if x.shape == node.shape:
            return x
        case Reshape(x):
            return ops.reshape(x, node.shape)
        case ops.ArgMax() as x:
            return x.replace(sizes=node.shape)
    return None


@tidy.on(Transpose)
def merge_transposes(_: Builder, node: Transpose) -> Node | None:
    if node.perm == tuple(range(node.rank)):
        return node.x
    if isinstance(node.x, Transpose):
        return Transpose(node.x.x, tuple(node.x.perm[axis] for axis in node.perm))
    return None


def _repeats_along(value: torch.Tensor, axis: int) -> bool:
    first = value.narrow(axis, 0, 1)
    return torch.equal(first, value.narrow(axis, -1, 1)) and bool((value == first).all())


@tidy.on(Slice)
def simplify_slice(_: Builder, node: Slice) -> Node | None:
    if node.shape == node.x.shape:
        return node.x
    if node.length == 1 and node.step != 1:
        return node.replace(step=1)
    match node.x:
        case Slice(x, node.axis, start, _, step):
            return Slice(x, node.axis, start + node.start * step, node.length, step * node.step)
        case Broadcast(x) if x.shape[node.axis] == 1:
            return ops.broadcast(x, node.shape)
        case Const(value) if not is_static([node.length]) and _repeats_along(value, node.axis):
            return ops.broadcast(node.x.replace(value=value.narrow(node.axis, 0, 1)), node.shape)
        case Concat(parts, node.axis) if node.step == 1:
            start = node.start
            for part in parts:
                if start + node.length <= part.shape[node.axis]:
                    return node.replace(x=part, start=start) if start >= 0 else None
                start -= part.shape[node.axis]
    return None


@tidy.on(Concat)
def drop_empty_parts(_: Builder, node: Concat) -> Node | None:
    parts = tuple(part for part in node.parts if part.shape[node.axis] != 0)
    if len(parts) == 1:
        return parts[0]
    return node.replace(parts=parts) if len(parts) < len(node.parts) else None


@tidy.on(ops.Pad)
def merge_pads(_: Builder, node: ops.Pad) -> Node | None:
    if node.shape == node.x.shape:
        return node.x
    if isinstance(node.x, ops.Pad) and node.x.value == node.value:
        return node.x.replace(pads=tuple((a + c, b + d) for (a, b), (c, d) in zip(node.pads, node.x.pads)))
    return None


@tidy.on(Broadcast)
def merge_broadcasts(_: Builder, node: Broadcast) -> Node | None:
    if node.shape == node.x.shape:
        return node.x
    return node.replace(x=node.x.x) if isinstance(node.x, Broadcast) else None


@tidy.on(ops.Take)
def take_a_range(_: Builder, node: ops.Take) -> Node | None:
    indices, count = node.indices, product(node.indices.shape)
    if isinstance(indices, Slice) and (indices.start, indices.step, indices.length) == (0, 1, count):
        indices = indices.x if indices.x.numel == indices.x.shape[indices.axis] else indices  # a dynamic prefix
    if not isinstance(indices, Const):
        return None
    flat = indices.value.reshape(-1)
    step = int(flat[1] - flat[0]) if len(flat) > 1 else 1
    if step < 1 or not bool((flat.diff() == step).all()):
        return None
    return ops.reshape(Slice(node.x, node.axis, int(flat[0]), count, step), node.shape)


@tidy.on(ops.Flip, ops.Scan)
def along_one_element(_: Builder, node: ops.Flip | ops.Scan) -> Node | None:
    return node.x if node.shape[node.axis] == 1 and node.quant == node.x.quant else None


@tidy.on(ops.Requantize)
def same_grid(_: Builder, node: ops.Requantize) -> Node | None:
    if isinstance(node.x, ops.Requantize) and node.x.quant is None:
        return node.replace(x=node.x.x)
    return node.x if node.quant == node.x.quant else None


@tidy.on(ops.Cast)
def same_dtype(_: Builder, node: ops.Cast) -> Node | None:
    return node.x if node.dtype == node.x.dtype else None


@tidy.on(Clamp)
def merge_clamps(_: Builder, node: Clamp) -> Node | None:
    if node.bounds == ops.UNBOUNDED and node.quant == node.x.quant:
        return node.x
    if isinstance(node.x, Clamp) and node.x.quant is None:
        low, high = (min(max(bound, node.bounds[0]), node.bounds[1]) for bound in node.x.bounds)
        return node.replace(x=node.x.x, bounds=(low, high))
    return None


@simplify.on(ops.ArgMax)
def argmax_of_one(_: Builder, node: ops.ArgMax) -> Node | None:
    return ops.full(node.shape, 0, node.dtype) if node.x.shape[node.axis] == 1 else None


@simplify.on(ops.Reduce)
def drop_unit_axes(_: Builder, node: ops.Reduce) -> Node | None:
    axes = tuple(axis for axis in node.axes if node.x.shape[axis] != 1)
    return node.x if not axes else node.replace(axes=axes) if axes != node.axes else None


@simplify.on(ops.AvgPool, ops.MaxPool)
def pool_of_one(_: Builder, node: ops.Windowed) -> Node | None:
    if node.kernel == (1, 1) and node.pad == ops.NO_PADDING:
        return next(node.taps())
    if node.kernel == node.x.shape[1:3] and node.pad == ops.NO_PADDING:
        return ops.Reduce("mean" if isinstance(node, ops.AvgPool) else "max", node.x, (1, 2))
    return None


@simplify.on(ops.Resize)
def same_size(_: Builder, node: ops.Resize) -> Node | None:
    return ops.broadcast(node.x, node.shape) if node.x.shape[1:3] in (node.size, (1, 1)) else None


def _unrepeated(node: Node) -> Node:
    if isinstance(node, Const) and 0 in node.value.stride() and compact(node.value).shape != node.shape:
        return node.replace(value=compact(node.value))
    return node.x if isinstance(node, Broadcast) else node


@simplify.on(ops.Elementwise)
def broadcast_last(_: Builder, node: Node) -> Node | None:
    """Elementwise operators broadcast by themselves, and are cheaper before the repeats."""
    smaller = {operand: _unrepeated(operand) for operand in node.inputs}
    if all(operand is small for operand, small in smaller.items()):
        return None
    return ops.broadcast(node.map_inputs(smaller.__getitem__), node.shape)


@simplify.on(ops.Elementwise)
def slice_constants_last(_: Builder, node: Node) -> Node | None:
    """Work on the dynamic prefix of a constant, such as positions, is done once on the whole."""
    varying = [operand for operand in node.inputs if ops.scalar_of(operand) is None]
    if len(varying) != 1:
        return None
    part = varying[0]
    if isinstance(part, Slice) and isinstance(part.x, Const):
        return part.replace(x=node.map_inputs(lambda operand: part.x if operand is part else operand))
    return None


@simplify.on(Reshape)
def reshape_constants_first(_: Builder, node: Reshape) -> Node | None:
    part = node.x
    if (
        isinstance(part, Slice)
        and isinstance(part.x, Const)
        and part.length == product(node.shape) == product(part.shape)
    ):
        axis = next((axis for axis, size in enumerate(node.shape) if size == part.length), None)
        if axis is not None:
            return part.replace(x=Reshape(part.x, ops.with_axis(node.shape, axis, part.x.shape[part.axis])), axis=axis)
    return None


@simplify.on(Reshape)
def reshape_before_repeating(_: Builder, node: Reshape) -> Node | None:
    if isinstance(node.x, Broadcast) and node.x.x.numel == 1:
        return ops.broadcast(ops.reshape(node.x.x, ()), node.shape)
    return None


@simplify.on(ops.Take)
def look_up_constants_first(_: Builder, node: ops.Take) -> Node | None:
    part = node.indices
    if isinstance(part, Broadcast):
        return ops.broadcast(node.replace(indices=part.x), node.shape)
    if not (isinstance(node.x, Const) and isinstance(part, Slice) and isinstance(part.x, Const)):
        return None
    if int(part.x.value.max()) >= node.x.value.shape[node.axis] or int(part.x.value.min()) < 0:
        return None
    return part.replace(x=node.replace(indices=part.x), axis=node.axis + part.axis)


def uniform_value(node: Node) -> float | None:
    """The value that every element of a constant has."""
    if not isinstance(node, Const) or not node.numel:
        return None
    value = compact(node.value)
    first = value[(0,) * value.dim()]
    return (
        first.item() if value.numel() == 1 or (first == value[(-1,) * value.dim()] and (value == first).all()) else None
    )


@simplify.on(Binary)
def identities(_: Builder, node: Binary) -> Node | None:
    kind, a, b = node.kind, node.a, node.b
    if isinstance(a, Const) and kind in COMMUTATIVE:
        return Binary(kind, b, a)
    if a is b and kind in ("add", "mul") and node.is_float:
        return a * 2 if kind == "add" else Unary("square", a)
    if kind == "sub" and isinstance(b, Const) and b.quant is None:
        return a + Unary("neg", b)
    number = uniform_value(b)
    if number is None or b.quant:
        return None
    if b.numel > 1:
        return ops.broadcast(ops.binary(kind, a, ops.const(number, b.dtype)), node.shape)
    neutral = {"add": 0, "or": 0, "mul": 1, "div": 1, "pow": 1, "and": 1 if node.dtype == torch.bool else -1}
    if neutral.get(kind) == number:
        return a
    if kind in ("mul", "and") and number == 0 and not node.is_float:
        return ops.broadcast(b, node.shape)
    if kind in ("min", "max") and node.is_float and not math.isnan(number):
        return Clamp(a, (number, math.inf) if kind == "max" else (-math.inf, number))
    return power_by_products(a, number) if kind == "pow" else None


@simplify.on(ops.Where)
def decided_selection(_: Builder, node: ops.Where) -> Node | None:
    if (chosen := uniform_value(node.condition)) is not None:
        return ops.broadcast(node.a if chosen else node.b, node.shape)
    if isinstance(node.condition, Unary) and node.condition.kind == "not":
        return ops.Where(node.condition.x, node.b, node.a)
    return None


@simplify.on(ops.MatMul)
def product_with_weights(_: Builder, node: ops.MatMul) -> Node | None:
    b = _unrepeated(node.b)
    b = stored = b if b.shape[-2:] == node.b.shape[-2:] else node.b
    while isinstance(stored, Reshape | Transpose):
        stored = stored.x
    if not (isinstance(stored, Const | Weights) and node.is_float and product(b.shape[:-2]) == 1):
        return None
    matrix = b.x if isinstance(b, Reshape) and b.x.shape == b.shape[-2:] else ops.reshape(b, b.shape[-2:])
    return ops.broadcast(ops.Linear(node.a, ops.transpose(matrix, 1, 0)), node.shape)


@simplify.on(ops.Attention)
def simplest_mask(_: Builder, node: ops.Attention) -> Node | None:
    if node.mask is None:
        return None
    if uniform_value(node.mask) == (0 if node.mask.is_float else True):
        return ops.broadcast(node.replace(mask=None), node.shape)
    mask = _unrepeated(node.mask)
    return None if mask is node.mask else ops.broadcast(node.replace(mask=mask), node.shape)
