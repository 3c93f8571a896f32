"""Gives channels of unlike range a scale each, folded into the weights on both sides.

Neither runtime has per-channel scales for activations, but a scale passes through pooling, ReLU and sums.
It also passes through `x * gate(x)`, such as SiLU, at the price of two more multiplications.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lowerdeck import ops
from lowerdeck.ir.graph import Graph
from lowerdeck.ir.node import Node
from lowerdeck.ir.quant import Quant
from lowerdeck.quantize.groups import GATES, Group, absorbs_scales
from lowerdeck.quantize.ranges import Range, rare_value_risk, rounding_variance, with_headroom
from lowerdeck.quantize.statistics import Statistics
from lowerdeck.quantize.weights import quantize_rows

_EXTRAPOLATION = 1.5
_CLIPPED_SHARE = 0.02
_STRENGTHS = (0.5, 0.75, 1.0)


@dataclass
class Equalization:
    scales: Tensor
    """Each channel is divided by its scale."""
    ranges: dict[Node, Range]
    gain: float


def _column_scales(layer: ops.Weighted, scales: Tensor) -> Tensor:
    """The scale of the input channel that each weight reads."""
    groups, outputs = getattr(layer, "groups", 1), layer.weight.eval().shape[0]
    columns = scales.reshape(groups, -1)
    columns = columns if groups == 1 else columns.repeat_interleave(outputs // groups, 0)
    return columns.reshape(len(columns), *[1] * (layer.weight.rank - 2), -1)


def weight_errors(layer: Node, found: dict[Node, Statistics], power: Tensor, candidates: list[Tensor]) -> Tensor:
    """The error from rounding the layer's weights, for each choice of scales on its input."""
    if not isinstance(layer, ops.Weighted) or layer not in found or layer.weight.shape[-1] == 1:
        return torch.zeros(len(candidates))
    weight = layer.weight.eval()
    largest = weight.abs().amax((1, 2), keepdim=True) if weight.dim() == 4 else weight.abs()
    errors = []
    for scales in candidates:
        steps = (largest * _column_scales(layer, scales)).flatten(1).amax(1) / 127
        sensitivity = found[layer].sensitivity
        felt = (steps.square() * sensitivity).mean() * len(sensitivity)
        errors.append(felt / 12 * (power / scales.square()).mean() * weight[0].numel())
    return torch.stack(errors)


def best_equalization(
    graph: Graph,
    group: Group,
    found: dict[Node, Statistics],
    ranges: dict[Node, Range],
    sample_count: int,
    coarsen: Callable[[Tensor], Tensor] = lambda scales: scales,
) -> Equalization | None:
    sites = [node for node in group.nodes if node in ranges]
    extents = {}
    for site in sites:
        seen, reader = found[site], graph.sole_user(site)
        floor = -1.25 * GATES[reader.label][1] if isinstance(reader, ops.Chain) else -math.inf
        # A channel whose extremes vary much between samples will go further on samples to come.
        low = (seen.low + _EXTRAPOLATION * (seen.low - seen.usual_low)).maximum(seen.low.min())
        high = (seen.high + _EXTRAPOLATION * (seen.high - seen.usual_high)).minimum(seen.high.max())
        extents[site] = low.clamp(floor, 0), high.clamp(min=0)
    if not sites or any(len(found[site].variance) == 1 or not found[site].is_finite for site in sites):
        return None
    spans = torch.stack([torch.maximum(-low, high) for low, high in extents.values()])
    relative = (spans / spans.amax(1, keepdim=True).clamp(min=1e-30)).amax(0)
    # A channel that was quiet on few samples may be loud on the next, so its range is not trusted in full.
    relative = (relative + 0.1 * relative.median() + 1 / 255).clamp(max=1)
    trust = sample_count / (sample_count + 6)
    candidates = [coarsen((relative ** (strength * trust) * 255).ceil() / 255) for strength in _STRENGTHS]

    def scaled_ranges(scales: Tensor) -> dict[Node, Range]:
        chosen = {}
        for site, (low, high) in extents.items():
            lowest, highest = (low / scales).min(), (high / scales).max()
            error = (found[site].sensitivity * scales.square()).sum() * rounding_variance(highest - lowest)
            has_floor = isinstance(site, ops.Chain) or isinstance(graph.sole_user(site), ops.Chain)
            tight = Range(float(lowest), float(highest), float(error))
            chosen[site] = with_headroom(tight, site, found[site], has_floor)
        return chosen

    power, choices = found[sites[-1]].variance, [torch.ones_like(relative), *candidates]
    in_weights = sum((weight_errors(sink, found, power, choices) for sink in group.sinks), torch.zeros(len(choices)))
    before = sum(ranges[site].error for site in sites) + float(in_weights[0])
    options = []
    for scales, weight_error in zip(candidates, in_weights[1:].tolist()):
        chosen = scaled_ranges(scales)
        # Each narrowed channel can clip a value that calibration did not see.
        risk = (
            _CLIPPED_SHARE
            * rare_value_risk(max(sites, key=lambda site: site.numel))
            * float((1 - scales).square().mean())
        )
        options.append(
            Equalization(scales, chosen, before - weight_error - risk - sum(r.error for r in chosen.values()))
        )
    best = max(options, key=lambda option: option.gain)
    return best if best.gain > 0.1 * before else None


def rescaled(old: Node, node: Node, scales: dict[Node, Tensor], gate_bits: int) -> Node:
    """`node`, restated for operands and a result that are divided by their `scales`."""
    own = scales.get(old)
    incoming = scales.get(old.inputs[0]) if old.inputs else None
    if absorbs_scales(old) and (own is not None or incoming is not None):
        if isinstance(node, ops.Binary):
            factors = node.b.eval() * (1 if incoming is None else incoming) / (1 if own is None else own)
            return node.replace(b=ops.Const(factors))
        assert isinstance(node, ops.Weighted)
        weight, bias = node.weight.eval(), node.bias
        if incoming is not None:
            weight = weight * _column_scales(node, incoming)
        if own is not None:
            weight = weight / own.reshape(-1, *[1] * (weight.dim() - 1))
            bias = bias and ops.Const(bias.eval() / own)
        return node.replace(weight=ops.Const(weight), bias=bias)
    if own is None:
        return node
    if isinstance(node, ops.Chain) and node.label == "hardswish" and node.rank == 4:
        # This gate is a clamped line, which one layer computes without a table.
        slopes = quantize_rows((own / 6).reshape(-1, 1, 1, 1))
        line = ops.Conv(node.x, slopes, ops.Const(torch.full_like(own, 0.5)), groups=len(own), bounds=(0, 1))
        line = line.replace(quant=Quant.covering(0, 1, gate_bits), source=node.source)
        return ops.Binary("mul", node.x, line, source=node.source)
    if isinstance(node, ops.Chain):
        kind, reach = GATES[node.label]
        undoing = ops.Const(own.reshape(*[1] * (node.rank - 1), -1), quant=Quant.covering(0, 1, gate_bits))
        unscaled = ops.Binary(
            "mul", node.x, undoing, quant=Quant.covering(-reach, reach, gate_bits), source=node.source
        )
        gate = ops.Unary(kind, unscaled, quant=Quant.covering(0, 1, gate_bits), source=node.source)
        return ops.Binary("mul", node.x, gate, source=node.source)
    if isinstance(node, ops.Binary) and node.kind != "mul":
        return node.map_inputs(lambda x: ops.Const(x.value / own) if isinstance(x, ops.Const) else x)
    return node
