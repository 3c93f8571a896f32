"""Half precision, for the operators and the ranges that it can hold."""

import torch

from lowerdeck import ops
from lowerdeck.ir.graph import Graph
from lowerdeck.ir.node import Node
from lowerdeck.ir.rewrite import rewrite
from lowerdeck.quantize.result import Findings, Quantized
from lowerdeck.quantize.samples import Calibration
from lowerdeck.quantize.statistics import measure_ranges
from lowerdeck.transforms.simplify import tidy

_LARGEST = torch.finfo(torch.float16).max / 8  # with room for inputs that were not seen
_SMALLEST = 2.0**-10
_SAFE_KINDS = ("add", "sub", "mul", "min", "max", "sigmoid", "tanh", "silu", "gelu", "hardswish", "hardsigmoid")


def _has_half_form(node: Node) -> bool:
    """Sums over long axes, exponentials and divisions overflow or lose too much."""
    direct = ops.Conv | ops.Linear | ops.MatMul | ops.MaxPool | ops.Clamp | ops.Movement
    return isinstance(node, direct) or (isinstance(node, ops.Unary | ops.Binary) and node.kind in _SAFE_KINDS)


def to_half(graph: Graph, calibration: Calibration, requested: dict[Node, str]) -> Quantized:
    floats = [node for node in graph.nodes if node.dtype == torch.float32]
    samples = calibration.stream() if calibration.is_given else [calibration.in_graph_order(calibration.example)]
    found, _ = measure_ranges(graph, dict.fromkeys(floats, False), samples)
    sizes = {node: float(torch.maximum(-seen.low, seen.high)) for node, seen in found.items()}
    findings = Findings()

    def why_single(node: Node) -> str | None:
        if requested.get(node) == "float":
            return "as requested"
        if not _has_half_form(node):
            return "it needs float32's precision"
        tensors = [n for n in (node, *node.inputs) if n in sizes and n is not getattr(node, "bias", None)]
        fits = all(_SMALLEST < (sizes[n] or 1) < _LARGEST for n in tensors)
        return None if fits else "its values are beyond float16's range"

    rebuilt: dict[Node, Node] = {}

    def as_dtype(old: Node, dtype: torch.dtype) -> Node:
        return ops.Cast(rebuilt[old], dtype, source=old.source) if old.dtype == torch.float32 else rebuilt[old]

    for node in graph.nodes:
        is_half = bool(node.inputs) and node.dtype == torch.float32
        if is_half and (reason := why_single(node)):
            findings.reasons[id(node.source)], is_half = reason, False
        # Moving a tensor is no reason to round it, unless it is a table that takes space.
        if is_half and node.keeps_values and not isinstance(node.inputs[0], ops.Const):
            is_half = rebuilt[node.inputs[0]].dtype == torch.float16
        dtype = torch.float16 if is_half else torch.float32
        operands = {operand: as_dtype(operand, dtype) for operand in node.inputs}
        rebuilt[node] = node.replace(**node.operands(operands)) if operands else node

    converted = rewrite(graph.with_results(lambda node: as_dtype(node, torch.float32)), tidy)
    return Quantized(converted, calibration.kept, findings)
