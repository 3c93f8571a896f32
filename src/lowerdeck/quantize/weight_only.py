"""The modes that need no calibration: int8 or int4 weights with activations rounded at run time."""

from collections.abc import Callable

import torch
from torch import Tensor

from lowerdeck import ops
from lowerdeck.ir.graph import Graph
from lowerdeck.ir.node import Node
from lowerdeck.quantize.prepare import quantize_embeddings
from lowerdeck.quantize.result import Findings, Quantized
from lowerdeck.quantize.rounding import round_in_order
from lowerdeck.quantize.samples import Calibration
from lowerdeck.quantize.weights import INT4_BLOCK, compensate, quantize_blocks, quantize_rows

# A smaller layer takes no time or space, and is often the classifier that every answer passes through.
_SMALLEST_INT4_LAYER = 16384


def quantize_weights(graph: Graph, bits: int, calibration: Calibration, requested: dict[Node, str]) -> Quantized:
    """With calibration data, biases are corrected too, and int4 rounding errors compensated."""
    if calibration.is_given:
        for _ in calibration.stream():
            pass
    kept = {id(node.source): name for node, name in requested.items()}
    tables = {
        node.x.value.data_ptr() for node in graph.nodes if isinstance(node, ops.Take) and isinstance(node.x, ops.Const)
    }
    findings = Findings()

    def convert(_: Node, node: Node, values_of: Callable[[Node], list[Tensor]]) -> Node:
        if not (isinstance(node, ops.Weighted) and isinstance(node.weight, ops.Const)):
            return node
        source, weight = id(node.source), node.weight.value
        if kept.get(source) == "float" or not isinstance(node, ops.Linear) or node.dtype != torch.float32:
            findings.reasons[source] = "as requested" if source in kept else "this mode quantizes linear layers"
            return node
        reason = (
            "as requested" if source in kept
            else "tied to an embedding table" if weight.data_ptr() in tables
            else "too small to gain from int4" if weight.numel() < _SMALLEST_INT4_LAYER
            else f"its rows are no multiple of {INT4_BLOCK}" if weight.shape[1] % INT4_BLOCK
            else None
        )  # fmt: skip
        if bits == 8 or reason:
            findings.reasons |= {source: reason} if bits == 4 and reason else {}
            return node.replace(weight=quantize_rows(weight), dynamic=True)
        blocks = quantize_blocks(weight)
        inputs = values_of(node.x)
        return node.replace(weight=compensate(node, blocks, inputs) if inputs else blocks, dynamic=True)

    samples = [*map(calibration.in_graph_order, calibration.kept)]
    quantized = round_in_order(graph, samples, convert)
    spared = {source for source, name in kept.items() if name == "float"}
    return Quantized(quantize_embeddings(quantized, True, spared), calibration.kept, findings)
