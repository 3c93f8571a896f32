"""Restates a float graph in the operators that quantized targets have, before it is calibrated."""

import math
from collections.abc import Container

import torch
from torch import Tensor

from lowerdeck import ops
from lowerdeck.ir.graph import Graph
from lowerdeck.ir.interpret import interpret
from lowerdeck.ir.node import Node
from lowerdeck.ir.quant import Quant
from lowerdeck.ir.rewrite import Builder, Rules, rewrite, substitute
from lowerdeck.quantize.result import Support
from lowerdeck.quantize.samples import Sample
from lowerdeck.quantize.weights import quantize_rows
from lowerdeck.transforms.chains import form_chains
from lowerdeck.transforms.layout import settle
from lowerdeck.transforms.simplify import simplify

_HIDDEN = -1e4  # a score at or below this is masked out
_SMALLEST_QUANTIZED_TABLE = 4096
_DEPTH_THAT_PAYS_FOR_ROUNDING = 256

_composites = Rules(simplify, settle)
_remaining = Rules(simplify, settle)


def prepare(graph: Graph, support: Support, sample: Sample) -> Graph:
    if support.has_float:
        return form_chains(substitute(quantize_embeddings(graph, has_float=True), _pointwise_as_linear))
    graph = _cap_masks(graph, sample)
    graph = rewrite(graph, Rules(*support.rules, _composites))
    return _copy_for_layers(rewrite(form_chains(quantize_embeddings(graph, has_float=False)), _remaining))


def _pointwise_as_linear(_: Node, node: Node) -> Node:
    """Beside a float tensor a linear layer keeps its int8 weights, and a convolution does not."""
    match node:
        case ops.Conv(x, ops.Const() as weight, bias, (1, 1), ((0, 0), (0, 0)), _, 1, bounds) if node.kernel == (1, 1):
            depth = weight.value.shape[3]
            if not (node.quant or weight.quant) and (x.numel == depth or depth >= _DEPTH_THAT_PAYS_FOR_ROUNDING):
                return ops.Linear(x, ops.Const(weight.value.flatten(1)), bias, bounds, source=node.source)
    return node


def _copy_for_layers(graph: Graph) -> Graph:
    """A normalized tensor that a residual sum needs wide can still reach the layers in eight bits."""
    copies: dict[Node, Node] = {}

    def change(old: Node, node: Node) -> Node:
        if not (isinstance(old, ops.Weighted) and isinstance(old.x, ops.Normalize)) or old.x.quant:
            return node
        if all(isinstance(user, ops.Weighted) for user in graph.users[old.x]):
            return node
        return node.replace(x=copies.setdefault(old.x, ops.Requantize(node.inputs[0], source=old.x.source)))

    return substitute(graph, change)


def quantize_embeddings(graph: Graph, has_float: bool, spared_sources: Container[int] = ()) -> Graph:
    """Int8 rows with a scale each. A table that is tied to a linear layer gets that layer's very codes."""

    def change(old: Node, node: Node) -> Node:
        if not (isinstance(node, ops.Take) and node.axis == 0 and isinstance(node.x, ops.Const) and not node.quant):
            return node
        if node.dtype != torch.float32 or node.x.rank != 2 or node.x.numel < _SMALLEST_QUANTIZED_TABLE:
            return node
        if id(node.source) in spared_sources:
            return node
        rows = quantize_rows(node.x.value)
        if has_float:
            codes: Node = ops.Cast(node.replace(x=ops.Const(rows.codes)), torch.float32, source=old.source)
            scales = ops.Const(rows.scales)
        else:
            codes = node.replace(x=ops.Const(rows.codes.float(), quant=Quant(1.0)))
            scales = ops.Const(rows.scales, quant=Quant.covering(0, float(rows.scales.max()), 16))
        return ops.Binary("mul", codes, node.replace(x=scales), source=old.source)

    return substitute(graph, change)


@_composites.on(ops.Attention, ops.Codes, ops.Scan, ops.Put)
def expand_composite(_: Builder, node: Node) -> Node | None:
    return node.expand() if node.is_float else None


@_composites.on(ops.Softmax)
def expand_softmax(_: Builder, node: ops.Softmax) -> Node:
    exponentials, total = node.weights()
    # The largest term is 1. Saying so lets a division work with fewer bits.
    return exponentials / ops.Clamp(total, (1, math.inf))


@_composites.on(ops.MatMul)
def divide_last(builder: Builder, node: ops.MatMul) -> Node | None:
    """Attention weights are tiny once divided by their sum, and would round to nothing in eight bits."""
    match node.a:
        case ops.Binary("div", weights, ops.Clamp(ops.Reduce("sum", summed, axes)) as total) as shares if (
            summed is weights and axes == (node.rank - 1,) and builder.used_once(shares) and not shares.quant
        ):
            return node.replace(a=weights, quant=None) / total
    return None


@_composites.on(ops.MatMul)
def constant_on_the_left(_: Builder, node: ops.MatMul) -> Node | None:
    """As a linear layer, whose weights quantize by channel."""
    if isinstance(node.a, ops.Const) and node.is_float and node.a.numel == math.prod(node.a.value.shape[-2:]):
        weight = ops.reshape(node.a, node.a.shape[-2:])
        return ops.move_axis(ops.Linear(ops.move_axis(node.b, -1, -2), weight), -1, -2)
    return None


@_composites.on(ops.Conv, ops.ConvTranspose, ops.Linear)
def computed_parameters(_: Builder, node: ops.Weighted) -> Node | None:
    constant = isinstance(node.weight, ops.Const | ops.Weights) and isinstance(node.bias, ops.Const | None)
    return None if constant else node.expand()


@_composites.on(ops.Binary)
def shift_into_bias(builder: Builder, node: ops.Binary) -> Node | None:
    """In `layer + (x + shift)`, as after a norm, the layer's bias adds the shift for nothing."""
    for layer, other in (node.inputs, node.inputs[::-1]) if node.kind == "add" and not node.quant else ():
        match layer, other:
            case ops.Linear(_, ops.Const(), ops.Const() as bias, ops.UNBOUNDED), ops.Binary(
                "add", x, ops.Const() as shift
            ):
                if (
                    builder.used_once(layer)
                    and builder.used_once(other)
                    and shift.numel == shift.shape[-1] == bias.numel
                ):
                    return layer.replace(bias=ops.Const(bias.value + shift.value.reshape(-1))) + x
    return None


@_composites.on(ops.Cast)
def drop_half_rounding(_: Builder, node: ops.Cast) -> Node | None:
    inner = node.x
    return inner.x if isinstance(inner, ops.Cast) and inner.is_float and inner.x.dtype == node.dtype else None


@_remaining.on(ops.Binary, ops.Reduce)
def expand_remaining(_: Builder, node: ops.Binary | ops.Reduce) -> Node | None:
    direct = ("add", "sub", "mul", "div", "min", "max", "sum", "mean")
    return node.expand() if node.is_float and node.kind not in direct else None


def _hides(node: Node, depth: int = 8) -> bool:
    """Whether a constant that masks scores out flows into the node."""
    if isinstance(node, ops.Const):
        return node.is_float and bool((node.value.abs() >= -_HIDDEN).any())
    passes = isinstance(node, ops.Movement | ops.Where | ops.Binary | ops.Cast)
    return passes and depth > 0 and any(_hides(operand, depth - 1) for operand in node.inputs if operand.is_float)


def _cap_masks(graph: Graph, sample: Sample) -> Graph:
    """Replaces a mask's minus infinity by a value just deep enough, on a 16-bit grid that holds it.

    The grid does not come from calibration, whose samples may hide nothing.
    """
    masked = {
        node
        for node in graph.nodes
        if (isinstance(node, ops.Attention) and node.mask) or (isinstance(node, ops.Softmax) and _hides(node.x))
    }
    if not masked:
        return graph
    watched = {operand for node in masked for operand in node.inputs}
    values: dict[Node, Tensor] = {}
    interpret(graph, sample, lambda node, value: values.setdefault(node, value) if node in watched else None)

    def change(old: Node, node: Node) -> Node:
        if old not in masked:
            return node
        first, *others = (values[operand] for operand in old.inputs)
        scores = first @ others[0].mT if others else first
        depth = 4 * float(scores.where(scores > _HIDDEN, 0).abs().max()) + 32
        grid = Quant.covering(-1.5 * depth, 0, 16)
        if isinstance(node, ops.Softmax):
            return node.replace(x=_capped(node.x, depth, grid))
        assert isinstance(node, ops.Attention) and node.mask
        if node.mask.is_float:
            bias = _capped(node.mask, depth, grid)
            live = ops.binary("gt", ops.Reduce("max", bias, (bias.rank - 1,)), -0.99 * depth)
        else:
            bias = ((ops.cast(node.mask, node.dtype).replace(quant=Quant(1.0)) - 1) * depth).replace(quant=grid)
            live = ops.Reduce("max", node.mask, (node.rank - 1,))
        summed = (ops.MatMul(node.query, ops.move_axis(node.key_, -1, -2)) + bias).replace(quant=grid)
        return Builder(Rules()).add(
            ops.MatMul(ops.Softmax(summed), node.value) * ops.cast(live, node.dtype), old.source
        )

    return substitute(graph, change)


def _capped(node: Node, depth: float, grid: Quant) -> Node:
    if isinstance(node, ops.Const):
        return ops.Const(node.value.clamp(min=-depth), quant=grid)
    if not _hides(node):
        return ops.Requantize(node, quant=grid, source=node.source)
    if isinstance(node, ops.Movement | ops.Where) or (isinstance(node, ops.Binary) and node.kind == "add"):
        changed = node.map_inputs(
            lambda x: _capped(x, depth, grid) if x.is_float and (_hides(x) or node.keeps_values) else x
        )
        return changed.replace(quant=grid)
    return ops.Clamp(node, (-depth, math.inf), quant=grid, source=node.source)
