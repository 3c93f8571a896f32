"""A .tosa file: one graph, with no CPU fallback."""

from dataclasses import replace
from functools import partial
from typing import cast

from lowerdeck import ops
from lowerdeck.errors import Decline, Problem, UnsupportedError, require_extra
from lowerdeck.formats import tosa_writer
from lowerdeck.formats.signature import Metadata, TensorSpec
from lowerdeck.formats.tosa_schema import NUMPY_NAMES
from lowerdeck.ir.graph import Graph
from lowerdeck.ir.node import Node
from lowerdeck.ir.size import is_static
from lowerdeck.lowering.placement import MOST_AXES, Value, place, refusal
from lowerdeck.options import Options, TargetName
from lowerdeck.quantize.result import Support
from lowerdeck.runtime import jobs, sessions
from lowerdeck.runtime.worker import shared_worker
from lowerdeck.targets.base import Emitted, Target, Unit
from lowerdeck.targets.tosa import build
from lowerdeck.targets.tosa.emitter import Emitter, dtype_of
from lowerdeck.targets.tosa.profile import Profile
from lowerdeck.transforms.boundary import with_quantized_io


def require_static_shapes(graph: Graph, target: str) -> None:
    if dynamic := [node.label for node in graph.inputs if not is_static(node.shape)]:
        raise UnsupportedError(
            f"{target} has only fixed shapes, and input '{dynamic[0]}' is dynamic. "
            "Compile one file for each size, or use the xnnpack target."
        )


class TosaTarget(Target):
    device = "tosa"
    runtime = sessions.REFERENCE_MODEL
    keeps_memory_format = False

    def __init__(self, name: TargetName, options: Options) -> None:
        super().__init__(name, options)
        self.emitter = Emitter(Profile(name.name, name.version, name.features))
        self.support = Support(has_float=False, wide_matmul="int16" in name.features)

    def prepare_tools(self, verify: bool) -> None:
        if verify:
            require_extra("tosa_tools", "arm", "Verifying a TOSA graph")
            shared_worker().preload(jobs.REFERENCE_MODEL)

    def prepare(self, graph: Graph) -> Graph:
        require_static_shapes(graph, self.name.name)
        if written := [*graph.updates, *(node.name for node in graph.nodes if isinstance(node, ops.State))]:
            raise UnsupportedError(
                f"a .tosa file keeps no state, and the model writes to '{written[0].removeprefix('state:')}'. "
                "Take the value as an input and return the new one, or use a .pte target."
            )
        return graph

    def emit(self, units: dict[str, Unit]) -> Emitted:
        if len(units) > 1:
            raise UnsupportedError("a .tosa file holds one method; compile each by itself, or use a .pte target")
        ((method, unit),) = units.items()
        graph, signature = unit.graph, unit.signature
        if self.name.integer_only or any(node.quant for node in graph.nodes):
            graph, signature = with_quantized_io(graph, signature)
        ends = list(zip((*signature.inputs, *signature.outputs), (*graph.inputs, *graph.outputs)))
        problems = [*unit.problems, *(problem for spec, node in ends for problem in _unfit_end(spec, node))]
        t = self.emitter
        placement = place(graph, [partial(build.lower, t)], self.name.name, problems)
        try:
            assembly = build.join(t, cast(dict[Node, Value], placement.lowered), placement.graph.outputs)
        except Decline as why:
            raise refusal(self.name.name, [Problem("output", str(why))]) from None
        inputs = [
            (spec.name, assembly.inputs.get(node) or t[node]) for spec, node in zip(signature.inputs, graph.inputs)
        ]
        taken = {name for name, _ in inputs}
        tosa_graph, _ = build.tosa_graph(
            assembly, inputs, [s.name + ":out" * (s.name in taken) for s in signature.outputs]
        )
        stored = [replace(spec, dtype=NUMPY_NAMES[dtype_of(node)]) for spec, node in ends]
        signatures = {"forward": replace(signature, inputs=stored[: len(inputs)], outputs=stored[len(inputs) :])}
        data = tosa_writer.encode(tosa_graph, self.name.version, Metadata(self.name.name, signatures))
        return Emitted(data, signatures, {method: placement})


def _unfit_end(spec: TensorSpec, node: Node) -> list[Problem]:
    reason = "TOSA has no empty tensors" if not node.numel else "TOSA's level 8K allows six axes"
    return [Problem(f"'{spec.name}'", reason)] if not node.numel or node.rank > MOST_AXES else []
