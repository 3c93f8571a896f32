"""After verification fails: finds the first layer whose result is wrong, and the stage that made it so."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from lowerdeck import ops
from lowerdeck.errors import LowerdeckError
from lowerdeck.formats.signature import TensorSpec
from lowerdeck.frontend.translate import source_of as source_of
from lowerdeck.ir.graph import Graph, post_order
from lowerdeck.ir.interpret import interpret
from lowerdeck.ir.node import Node, Source, dtype_name
from lowerdeck.ir.size import upper
from lowerdeck.program import Program
from lowerdeck.targets.base import Unit
from lowerdeck.transforms.boundary import in_graph_order
from lowerdeck.verify import Mismatch, Subject, distance, magnitude

Build = Callable[[Unit], Program]
_PROBES_PER_BUILD = 128


def first_divergence(mismatch: Mismatch, build: Build) -> str:
    """A sentence for the error. `build` emits a graph for the target that failed."""
    try:
        for source, stage in _suspects(mismatch.subject, mismatch.sample, build):
            place = f"\n  at {source.line}" if source.line else ""
            return f"The first layer that diverges is {source}, {stage}.{place}"
    except LowerdeckError as error:
        return f"The layers could not be compared one by one: {error}"
    return "No single layer diverges: the difference builds up over many, or arises only when they are fused."


def _suspects(subject: Subject, sample: list[Tensor], build: Build) -> Iterator[tuple[Source, str]]:
    inputs = in_graph_order(subject.signature.inputs, sample)
    if not subject.quantized:  # a quantized file is held against our own graph, not against PyTorch
        traced = _pytorch_values(subject, sample)
        tolerance = max(1e-4, 8 * torch.finfo(subject.imported.precision).eps)
        if source := _first_lost(traced, subject.imported.graph, sample, lambda x: x.reshape(-1), tolerance):
            yield source, "as lowerdeck imports it"
        # Optimizing changes layouts, so only the values count here, not their order.
        if source := _first_lost(traced, subject.graph, inputs, lambda x: x.reshape(-1).sort().values, tolerance):
            yield source, "once the graph is optimized"
    graph = subject.quantized.graph if subject.quantized else subject.graph
    layers = [node for node in graph.nodes if _can_probe(node, graph)]
    for start in range(0, len(layers), _PROBES_PER_BUILD):
        batch = layers[start : start + _PROBES_PER_BUILD]
        probed = [*dict.fromkeys(n for node in batch for n in (*node.inputs, node) if _can_probe(n, graph))]
        if node := _first_wrong(graph, inputs, _runtime_values(subject, graph, probed, sample, build), set(batch)):
            yield node.source or Source(node.label), "as the target computes it"


def _pytorch_values(subject: Subject, sample: list[Tensor]) -> dict[fx.Node, Any]:
    module = subject.imported.program.module(check_guards=False)
    module = copy.deepcopy(module) if subject.graph.updates else module  # it writes the caller's buffers
    arguments: list[Any] = [tensor.clone() for tensor in sample]
    for position, value in subject.signature.constants:
        arguments.insert(position, value)
    values: dict[fx.Node, Any] = {}

    class Recorder(fx.Interpreter):
        def run_node(self, node: fx.Node) -> Any:
            result = super().run_node(node)
            if node.op == "placeholder" or any(operand in values for operand in node.all_input_nodes):
                values[node] = result.clone() if isinstance(result, Tensor) else result
            return result

    Recorder(module).run(*arguments, enable_io_processing=False)
    return values


def _first_lost(
    traced: dict[fx.Node, Any], graph: Graph, inputs: Sequence[Tensor], form: Callable[[Tensor], Tensor], limit: float
) -> Source | None:
    """Follows wrong outputs back to the last of PyTorch's values that the graph still computes."""
    computed: dict[int, list[Tensor]] = defaultdict(list)
    interpret(graph, inputs, lambda node, x: computed[x.numel()].append(form(x.float())) if node.inputs else None)
    for tensor in inputs:
        computed[tensor.numel()].append(form(tensor.float()))

    def is_lost(node: fx.Node) -> bool:
        if not isinstance(traced.get(node), Tensor):
            return isinstance(traced.get(node), tuple | list)
        expected = form(traced[node].float())
        allowed = limit * magnitude(expected)
        return all(distance(ours, expected) > allowed for ours in computed[expected.numel()])

    outputs = [node for node in traced if node.op == "output"]
    reached = set(post_order(outputs, lambda node: filter(is_lost, node.all_input_nodes)))
    lost = [source_of(node) for node in traced if node in reached and node.op == "call_function"]
    # A layer that was fused into a later one has no value of its own, and is not at fault for that.
    surviving = {node.source for node in graph.nodes}
    return next((source for source in lost if source in surviving), lost[0] if lost else None)


def _can_probe(node: Node, graph: Graph) -> bool:
    """The conversions at the ends of a quantized graph are not in an integer-only file."""
    converts = isinstance(node, ops.Requantize | ops.Cast) and node.is_float and not node.quant
    at_an_end = converts and (None in graph.users[node] or node.inputs[0] in graph.inputs)
    return bool(node.inputs and node.numel) and not at_an_end


def _runtime_values(
    subject: Subject, graph: Graph, nodes: list[Node], sample: list[Tensor], build: Build
) -> dict[Node, Tensor]:
    outputs = [ops.Requantize(node, source=node.source) if node.quant else node for node in nodes]
    specs = [
        TensorSpec(f"probe:{at}", tuple(map(upper, n.shape)), dtype_name(n.dtype), torch_dtype=dtype_name(n.dtype))
        for at, n in enumerate(outputs)
    ]
    program = build(Unit(replace(graph, outputs=outputs), replace(subject.signature, outputs=specs), []))
    return dict(zip(nodes, program.run(*(tensor.clone() for tensor in sample))))


def _first_wrong(graph: Graph, inputs: Sequence[Tensor], actual: dict[Node, Tensor], judged: set[Node]) -> Node | None:
    """Each layer is given the runtime's own operands, so that it is judged on its own error alone."""
    wrong = []

    def observe(node: Node, expected: Tensor) -> Tensor | None:
        if node in judged:
            allowed = (1e-4 if node.stored_dtype == torch.float32 else 2e-2) * magnitude(expected) * node.is_float
            allowed += 2 * node.quant.scale * math.sqrt(expected.numel()) if node.quant else 0
            if actual[node].shape != expected.shape or distance(actual[node], expected) > allowed:
                wrong.append(node)
        return None if wrong else actual.get(node)

    interpret(graph, inputs, observe)
    return wrong[0] if wrong else None
