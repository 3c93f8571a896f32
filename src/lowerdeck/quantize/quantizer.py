"""Picks the quantizer for a mode."""

from collections.abc import Mapping

from torch._ops import OpOverload

from lowerdeck import ops
from lowerdeck.errors import InputError
from lowerdeck.ir.graph import Graph
from lowerdeck.quantize.half import to_half
from lowerdeck.quantize.result import Quantized, Support
from lowerdeck.quantize.samples import Calibration
from lowerdeck.quantize.static import quantize_statically
from lowerdeck.quantize.weight_only import quantize_weights
from lowerdeck.quantize.widths import nodes_in_module

__all__ = ["STATIC_MODES", "Calibration", "quantize_graph"]

STATIC_MODES = ("int8", "int16x8")


def quantize_graph(
    graph: Graph, mode: str | None, support: Support, calibration: Calibration, precision: Mapping[str, str]
) -> Quantized | None:
    """None if the graph stays as it is."""
    came_quantized = any(node.quant for node in graph.nodes)
    if came_quantized and mode not in (None, *STATIC_MODES):
        raise InputError(f"the model is quantized already, and cannot be compiled as '{mode}'")
    if mode is None and not came_quantized:
        if calibration.is_given or precision:
            raise InputError("calibration data and precisions are for quantizing; pass quantize='int8' too")
        return None
    # What has no form in our operators cannot be calibrated; lowering will name all of it.
    foreign = [node for node in graph.nodes if isinstance(node, ops.Foreign)]
    if not all(isinstance(node.function, OpOverload) for node in foreign) or not any(
        node.is_float for node in graph.nodes
    ):
        return None
    if mode is None or mode in STATIC_MODES:
        return quantize_statically(graph, support, calibration, precision, all_wide=mode == "int16x8")
    by_length = sorted(precision.items(), key=lambda item: len(item[0]))
    requested = {node: name for path, name in by_length for node in nodes_in_module(graph, path, name, "float")}
    if mode == "fp16":
        result = to_half(graph, calibration, requested)
    else:
        result = quantize_weights(graph, 4 if mode == "int4-weights" else 8, calibration, requested)
    if not calibration.is_given:
        result.findings.notes.append("Without calibration data, accuracy was measured on the example input only.")
    return result
