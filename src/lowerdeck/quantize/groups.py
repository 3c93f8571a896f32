"""Finds the tensors whose channels can be rescaled, or reordered, together without changing the model's answer."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from lowerdeck import ops
from lowerdeck.ir.graph import Graph
from lowerdeck.ir.node import Node

# Each activation's gate, and how far from zero the gate still changes by half a step.
GATES = {"silu": ("sigmoid", 6.4), "hardswish": ("hardsigmoid", 3.05)}


@dataclass(eq=False)
class Group:
    """Tensors that must all carry the same change to each channel, and the layers that undo it."""

    nodes: list[Node] = field(default_factory=list)
    sinks: list[Node] = field(default_factory=list)
    is_free: bool = True

    @property
    def gates(self) -> list[Node]:
        return [node for node in self.nodes if isinstance(node, ops.Chain)]


def _commutes(bounds: tuple[float, float]) -> bool:
    return all(bound == 0 or math.isinf(bound) for bound in bounds)


def absorbs_scales(node: Node) -> bool:
    """Whether the node can undo a scale on its input, and put one on its result."""
    if isinstance(node, ops.Weighted):
        return isinstance(node.weight, ops.Const) and isinstance(node.bias, ops.Const | None)
    if isinstance(node, ops.Binary) and node.kind == "mul" and isinstance(node.b, ops.Const) and not node.b.quant:
        return node.shape == node.a.shape and node.b.numel == node.b.shape[-1]
    return False


def _carried(node: Node) -> list[Node]:
    """The operands whose channel scales pass through the node."""
    last = node.rank - 1
    match node:
        case ops.MaxPool() | ops.AvgPool() | ops.Resize() | ops.Reshape() | ops.Broadcast() | ops.Slice():
            passes = True
        case ops.Transpose():
            passes = node.perm[-1] == last
        case ops.Pad():
            passes = node.value == 0
        case ops.Reduce():
            passes = node.kind != "prod"
        case ops.Clamp():
            passes = _commutes(node.bounds)
        case ops.Chain():
            passes = node.label in GATES
        case ops.Binary("mul", a, b):
            return [x for x in (a, b) if x.shape == node.shape and a is not b][:1]
        case ops.Binary("add" | "sub", a, b):
            return [x for x in (a, b) if not isinstance(x, ops.Const)] if a.shape[-1] == b.shape[-1] else []
        case _:
            passes = False
    return [node.inputs[0]] if passes and node.inputs[0].shape[-1:] == node.shape[-1:] else []


def _absorbs_order(node: Node) -> bool:
    return isinstance(node, ops.Conv | ops.Linear) and absorbs_scales(node) and getattr(node, "groups", 1) == 1


def _carrying_order(node: Node) -> list[Node]:
    """The operands whose channels keep their places in the result."""
    if isinstance(node, ops.Conv):
        return [node.x] if absorbs_scales(node) and node.groups == node.x.shape[3] == node.shape[3] else []
    if isinstance(node, ops.Chain | ops.Clamp | ops.Binary):
        return [x for x in node.inputs if x.shape[-1:] == node.shape[-1:]]
    return _carried(node)


def scale_groups(graph: Graph) -> list[Group]:
    return _find_groups(graph, _carried, absorbs_scales, lambda node: _commutes(getattr(node, "bounds", ops.UNBOUNDED)))


def order_groups(graph: Graph) -> list[Group]:
    return _find_groups(graph, _carrying_order, _absorbs_order, lambda _: True)


def _find_groups(
    graph: Graph,
    carries: Callable[[Node], list[Node]],
    absorbs: Callable[[Node], bool],
    can_start: Callable[[Node], bool],
) -> list[Group]:
    groups: dict[Node, Group] = {}
    for node in graph.nodes:
        has_channels = (
            node.dtype == torch.float32 and node.rank and isinstance(node.shape[-1], int) and node.shape[-1] > 1
        )
        carried = carries(node) if has_channels and node.inputs and not absorbs(node) else []
        joined = sorted({groups[x] for x in carried}, key=lambda group: -len(group.nodes)) or [Group()]
        group = groups[node] = joined[0]
        for other in joined[1:]:
            group.nodes += other.nodes
            group.sinks += other.sinks
            group.is_free &= other.is_free
            groups |= dict.fromkeys(other.nodes, group)
        group.nodes.append(node)
        is_source = absorbs(node) and can_start(node)
        group.is_free &= bool(has_channels and (carried or is_source)) and not node.quant
        for operand in node.inputs:
            if absorbs(node) and operand is node.inputs[0]:
                groups[operand].sinks.append(node)
            elif operand not in carried:
                groups[operand].is_free = False
    for node in graph.results:
        groups[node].is_free = False
    return [group for group in dict.fromkeys(groups.values()) if group.is_free]
