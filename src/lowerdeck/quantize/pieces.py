"""Equalizes across an activation without extra steps, where joining channels costs nothing.

The layer's channels are sorted by range and cut into a few pieces. Each piece is a layer of its own with one
scale, which its own table undoes and redoes.
"""

import itertools

import torch
from torch import Tensor

from lowerdeck import ops
from lowerdeck.ir.graph import Graph
from lowerdeck.ir.node import Node
from lowerdeck.ir.size import static
from lowerdeck.quantize.groups import Group

_MOST_PIECES = 8


def divisible_gate(graph: Graph, group: Group, block: int) -> ops.Chain | None:
    """The group's only activation, if it follows a layer that can be cut."""
    match group.gates:
        case [ops.Chain(ops.Conv() | ops.Linear() as layer) as gate] if block and graph.sole_user(layer):
            return gate if static(layer.shape)[-1] > block else None
    return None


def in_pieces(scales: Tensor, sensitivity: Tensor, block: int) -> Tensor:
    """Raises each scale to the largest of its piece, with the cuts where they save most rounding error."""
    falling, order = scales.sort(descending=True, stable=True)
    steps, below = falling.square().tolist(), [0, *sensitivity[order].cumsum(0).tolist()]

    def error(cuts: list[int]) -> float:
        return sum(steps[start] * (below[end] - below[start]) for start, end in itertools.pairwise(cuts))

    cuts = [0, len(scales)]
    for _ in range(_MOST_PIECES - 1):
        cuts = min((sorted({*cuts, cut}) for cut in range(block, len(scales), block)), key=error)
    raised = falling[cuts[:-1]].repeat_interleave(torch.tensor(cuts).diff())
    return raised[order.argsort()]


def reordered(old: Node, node: Node, orders: dict[Node, Tensor]) -> Node:
    """`node`, restated for an operand and a result whose channels are in their `orders`."""
    if not isinstance(old, ops.Conv | ops.Linear) or not isinstance(node, ops.Conv | ops.Linear):
        return node
    if old.x in orders and getattr(node, "groups", 1) == 1:
        node = node.replace(weight=ops.Const(node.weight.eval()[..., orders[old.x]]))
    return _with_rows(node, orders[old]) if old in orders else node


def _with_rows(layer: ops.Conv | ops.Linear, rows: Tensor | slice, **changes: object) -> ops.Conv | ops.Linear:
    weight, bias = (part and ops.Const(part.eval()[rows]) for part in (layer.weight, layer.bias))
    return layer.replace(weight=weight, bias=bias, **changes)


def cut(gate: ops.Chain, scales: Tensor) -> list[ops.Chain]:
    """`gate(x * scales) / scales`, with one layer and one table for each run of equal scales."""
    layer, pieces, start = gate.x, [], 0
    assert isinstance(layer, ops.Conv | ops.Linear)
    for scale, count in zip(*(x.tolist() for x in scales.unique_consecutive(return_counts=True))):
        changes = {}
        if isinstance(layer, ops.Conv) and layer.is_depthwise:
            changes = {"x": ops.Slice(layer.x, 3, start, count, source=layer.source), "groups": count}
        part = _with_rows(layer, slice(start, start + count), **changes)
        x = gate.body.inputs[0]
        body = Graph([x], [ops.Unary(gate.label, x * scale) / scale])
        pieces.append(gate.replace(x=part, body=body))
        start += count
    return pieces
