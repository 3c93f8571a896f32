"""Measures each site: its range on every sample, and how much the outputs feel an error there."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean, median

import torch
from torch import Tensor

from lowerdeck import ops
from lowerdeck.errors import InputError
from lowerdeck.ir.graph import Graph
from lowerdeck.ir.interpret import Observer, compute, interpret
from lowerdeck.ir.node import Node
from lowerdeck.quantize.outputs import centered, channel_groups
from lowerdeck.quantize.samples import Sample

_PROBES_PER_SAMPLE = 1024
_SENSITIVITY_SAMPLES = 8
_FAINT = 0.5  # of the median size of the outputs
_FAINTEST = 0.25  # an output nearer zero than this is not held to a finer error


@dataclass
class Statistics:
    """Vectors run over the last axis, or have one element where channels do not matter."""

    low: Tensor
    high: Tensor
    usual_low: Tensor
    """The mean over samples of each one's minimum."""
    usual_high: Tensor
    usual_extremes: tuple[float, float] = (0, 0)
    """The same, over all channels together."""
    is_finite: bool = True
    sensitivity: Tensor = field(default_factory=lambda: torch.zeros(1))
    """The outputs' relative squared error per unit of variance of independent noise in a channel."""
    variance: Tensor = field(default_factory=lambda: torch.zeros(1))
    share_left_by_row: float = 0
    """The part of the rounding error that is left when each row has a grid of its own."""
    probes: list[Tensor] = field(default_factory=list)
    """Some of the elements, with the part of the sensitivity that each stands for."""
    probe_weights: list[Tensor] = field(default_factory=list)


class Runner:
    """Runs samples in turn, carrying state from each to the next."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.state: dict[str, Tensor] = {}

    def run(self, sample: Sample, observe: Observer) -> list[Tensor]:
        def with_state(node: Node, value: Tensor) -> Tensor | None:
            value = self.state.get(node.name, value) if isinstance(node, ops.State) else value
            return value if (seen := observe(node, value)) is None else seen

        try:
            results = interpret(self.graph, sample, with_state)
        except (RuntimeError, IndexError) as error:
            raise InputError(f"the model fails on a calibration sample: {error}") from error
        self.state = {name: x.detach() for name, x in zip(self.graph.updates, results[len(self.graph.outputs) :])}
        return results


def _rows(value: Tensor, by_channel: bool) -> Tensor:
    return value.reshape(-1, value.shape[-1] if by_channel else 1)


def _size(outputs: Iterable[Tensor]) -> float:
    floats = (x.float().nan_to_num(0, 0, 0) for x in outputs if x.is_floating_point())
    return math.hypot(*(float(centered(x).norm()) for x in floats))


def measure_ranges(
    graph: Graph, by_channel: dict[Node, bool], samples: Iterable[Sample]
) -> tuple[dict[Node, Statistics], list[float]]:
    """Also gives the size of each sample's outputs."""
    found: dict[Node, Statistics] = {}

    def observe(node: Node, value: Tensor) -> None:
        if node not in by_channel or not value.numel():
            return
        rows = _rows(value, by_channel[node])
        low, high = (rows.amin(0), rows.amax(0)) if by_channel[node] else (x.reshape(1) for x in value.aminmax())
        lowest, highest = float(low.min()), float(high.max())
        if not math.isfinite(highest - lowest):
            observe(node, value.nan_to_num(0, 0, 0).clamp(-1e37, 1e37))
            found[node].is_finite = False
            return
        seen = found.setdefault(node, Statistics(low, high, low * 0, high * 0))
        seen.low, seen.high = seen.low.minimum(low), seen.high.maximum(high)
        seen.usual_low += low
        seen.usual_high += high
        seen.usual_extremes = seen.usual_extremes[0] + lowest, seen.usual_extremes[1] + highest

    runner = Runner(graph)
    output_sizes = [_size(runner.run(sample, observe)[: len(graph.outputs)]) for sample in samples]
    count = len(output_sizes)
    for seen in found.values():
        seen.usual_low /= count
        seen.usual_high /= count
        seen.usual_extremes = seen.usual_extremes[0] / count, seen.usual_extremes[1] / count
    return {node: found.get(node) or Statistics(*torch.zeros(4, 1)) for node in by_channel}, output_sizes


def telling_samples(output_sizes: Sequence[float], at_hand: Sequence[int]) -> dict[int, float]:
    """Which places in `at_hand` to measure sensitivity on, and the share of all samples that each stands for.

    A classifier that is sure of its answer feels a thousandth of what one in doubt does. Samples with faint
    outputs are few and carry most of the error, so they are sought out.
    """
    usual = median(output_sizes)
    sizes = dict(enumerate(output_sizes[index] for index in at_hand))
    faint = [place for place, size in sizes.items() if size < _FAINT * usual][: _SENSITIVITY_SAMPLES // 2]
    others = [place for place, size in sizes.items() if size >= _FAINT * usual][: _SENSITIVITY_SAMPLES - len(faint)]
    # With only one kind at hand, that kind stands for all samples.
    faint_share = fmean(size < _FAINT * usual for size in output_sizes) if faint and others else float(bool(faint))
    return {place: (1 - faint_share) / len(others) for place in others} | {
        place: faint_share / len(faint) * min(sizes[place] / (_FAINTEST * usual), 1) ** 2 for place in faint
    }


def measure_sensitivity(graph: Graph, found: dict[Node, Statistics], samples: Iterable[tuple[Sample, float]]) -> None:
    """One backward pass per sample, from random signs at the outputs, measures all sites at once."""
    generator = torch.Generator().manual_seed(0)
    values: dict[Node, Tensor] = {}

    def record(seen: Statistics, share: float, value: Tensor, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        by_channel = len(seen.low) > 1
        weights = gradient.square().mul_(share).nan_to_num_(0, 0, 0)
        seen.sensitivity = seen.sensitivity + (_rows(weights, True).sum(0) if by_channel else weights.sum())
        rows = _rows(value, value.dim() > 0)
        rows = rows[:: max(len(rows) // 61, 1) | 1]
        spans = (rows.amax(1) - rows.amin(1)) / (seen.high.max() - seen.low.min())
        seen.share_left_by_row += float(spans.nan_to_num_(0, 1).square().mean()) * share
        if by_channel:
            seen.variance = seen.variance + rows.square().mean(0) * share
        stride = _stride(value.numel())
        picked = slice(len(seen.probes) * 7 % stride, None, stride)
        seen.probes.append(value.reshape(-1)[picked].nan_to_num(0, 0, 0))
        seen.probe_weights.append(weights.reshape(-1)[picked] * stride)

    def observe(share: float, node: Node, value: Tensor) -> Tensor:
        if node.quant and node.inputs:  # rounding has no gradient
            value = compute(node, values)
        if node in found and value.numel():
            value = value.view_as(value) if value.requires_grad else value.clone().requires_grad_()
            value.register_hook(partial(record, found[node], share, value.detach()))
        values[node] = value
        return value

    runner = Runner(graph)
    for sample, share in samples:
        with torch.enable_grad():
            results = runner.run(sample, partial(observe, share))
            pairs = [
                (x, _direction(node, x.detach(), generator))
                for node, x in zip(graph.results, results)
                if x.requires_grad
            ]
            if pairs:
                torch.autograd.backward([x for x, _ in pairs], [direction for _, direction in pairs])
        values.clear()


def _stride(count: int) -> int:
    """Coprime with the count, so that the probes visit every channel."""
    stride = max(count // _PROBES_PER_SAMPLE, 1)
    while math.gcd(stride, count) > 1:
        stride += 1
    return stride


def _direction(output: Node, value: Tensor, generator: torch.Generator) -> Tensor:
    """Random signs, scaled so that each group of channels counts its error relative to itself."""
    signs = torch.randint(2, value.shape, generator=generator).to(value.dtype).mul_(2).sub_(1)
    value = value.nan_to_num(0, 0, 0)
    for mask in channel_groups(output, value):
        if mask is None:
            return centered(signs) / centered(value).norm().clamp(min=1e-3 * float(value.norm()) + 1e-12)
        signs[mask] /= value[mask].norm().clamp(min=1e-4 * float(value.norm()) + 1e-12)
    return signs
