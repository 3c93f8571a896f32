"""Builds the quantized graph layer by layer, running calibration samples through it as it grows.

Each layer's bias takes up the mean error of the rounding since the layer before it. Errors from further
back are left out: over a few samples their mean is mostly noise, and correcting it costs accuracy.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lowerdeck import ops
from lowerdeck.ir.graph import Graph
from lowerdeck.ir.interpret import bind_shapes, compute, evaluate
from lowerdeck.ir.node import Node
from lowerdeck.ir.rewrite import substitute
from lowerdeck.ops.elementwise import bounded
from lowerdeck.quantize.samples import Sample

_MOST_SAMPLES = 8
_CAUTION = 3  # variances of a mean that it must exceed to count as a bias
_MOST_BYTES = 1 << 30

Convert = Callable[[Node, Node, Callable[[Node], list[Tensor]]], Node]
"""From a float node, that node over quantized operands, and a way to get an operand's values."""


class _Run:
    """One sample's live values, in the float graph and in the quantized one."""

    def __init__(self, graph: Graph, sample: Sample) -> None:
        self.graph, self.sample = graph, sample
        self.exact: dict[Node, Tensor] = dict(zip(graph.inputs, sample))
        self.rounded = dict(self.exact)

    def rounded_value(self, node: Node) -> Tensor:
        """Values that are not kept (constants and conversions) are computed when asked for."""
        if node in self.rounded:
            return self.rounded[node]
        bind_shapes(self.graph, self.sample)
        return evaluate(node, {operand: self.rounded_value(operand) for operand in node.inputs})

    def exact_value(self, node: Node) -> Tensor:
        bind_shapes(self.graph, self.sample)
        return self.exact[node] if node in self.exact else compute(node, self.exact)


def round_in_order(graph: Graph, samples: Sequence[Sample], convert: Convert) -> Graph:
    largest = max((node.numel for node in graph.nodes if node.inputs), default=1)
    runs = [_Run(graph, sample) for sample in samples[: max(min(_MOST_SAMPLES, _MOST_BYTES // (24 * largest + 1)), 1)]]
    rebuilt: dict[Node, Node] = {}

    def change(old: Node, node: Node) -> Node:
        node = convert(old, node, lambda operand: [run.rounded_value(operand) for run in runs])
        if (
            runs
            and isinstance(node, ops.Weighted)
            and isinstance(old, ops.Weighted)
            and node.weight is not rebuilt[old.weight]
        ):
            node = _with_corrected_bias(old, node, runs)
        else:
            for run in runs:
                run.exact[old], run.rounded[node] = run.exact_value(old), run.rounded_value(node)
        rebuilt[old] = node
        for operand in old.inputs:
            if graph.users[operand][-1] is old and operand not in graph.inputs:
                for run in runs:
                    run.exact.pop(operand, None)
                    if rebuilt[operand] is not node:
                        run.rounded.pop(rebuilt[operand], None)
        if isinstance(node, ops.Weighted) and isinstance(node.weight, ops.Weights):
            vars(node.weight).pop("value", None)  # the dequantized copy has served
        return node

    quantized = substitute(graph, change)
    return Graph(graph.inputs, quantized.outputs, quantized.updates, graph.initial)


def _with_corrected_bias(old: ops.Weighted, layer: ops.Weighted, runs: list[_Run]) -> Node:
    float_layer, open_layer = (node.replace(bounds=ops.UNBOUNDED, quant=None) for node in (old, layer))
    gaps = []
    for run in runs:
        exact, rounded = run.exact_value(float_layer), run.rounded_value(open_layer)
        gap = (exact - rounded).reshape(-1, exact.shape[-1])
        gaps.append(gap.mean(0) if len(runs) > 3 else gap[:: max(len(gap) // 16, 1)])
        run.exact[old] = bounded(exact, old.bounds)
    draws = torch.vstack(gaps).nan_to_num(0, 0, 0)
    mean = draws.mean(0)
    # Only the part of a mean that stands out from its own uncertainty is a bias.
    doubt = draws.var(0) / len(draws) if len(draws) > 1 else mean.square()
    correction = (mean * (1 - _CAUTION * doubt / mean.square().clamp(min=1e-30)).clamp(min=0)).nan_to_num(0, 0, 0)
    layer = layer.replace(bias=ops.Const(correction if layer.bias is None else layer.bias.eval() + correction))
    for run in runs:
        run.rounded[layer] = layer.quant.snap(run.exact[old]) if layer.quant else run.exact[old]
    return layer
