"""A .pte whose delegates are Ethos-U command streams."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import partial

import torch

from lowerdeck import ops
from lowerdeck.errors import Decline, InputError, RuntimeFailure, UnsupportedError, require, require_extra
from lowerdeck.files import write_atomically
from lowerdeck.formats import ethosu, tosa_writer
from lowerdeck.ir.graph import Graph
from lowerdeck.ir.node import Node, dtype_name
from lowerdeck.lowering.partition import Partition
from lowerdeck.lowering.placement import Route, Value, problem_of, refusal
from lowerdeck.options import Options, TargetName
from lowerdeck.pte.method import DelegateCall
from lowerdeck.quantize.result import Support
from lowerdeck.report.data import NpuEstimate
from lowerdeck.runtime import jobs
from lowerdeck.runtime.worker import shared_worker
from lowerdeck.targets.base import Emitted, PteTarget, Unit
from lowerdeck.targets.ethosu import vela
from lowerdeck.targets.ethosu.host import HostSession
from lowerdeck.targets.ethosu.limits import NpuEmitter
from lowerdeck.targets.ethosu.lower import NarrowArgMax, npu
from lowerdeck.targets.ethosu.rewrites import rewrites_for
from lowerdeck.targets.tosa import build
from lowerdeck.targets.tosa.profile import Profile
from lowerdeck.targets.tosa.target import require_static_shapes

_CHANNELS_PER_BRICK = 16  # the unit of the NPU's own layout
_NO_NPU_RAN = (
    "No NPU ran. Cycles, time and memory are Vela's estimates, and numbers are checked by running "
    "the graphs given to Vela on Arm's TOSA reference model."
)


@dataclass
class NpuCall:
    tosa: memoryview
    compiled: vela.Compiled
    origins: dict[str, Node | None]

    def node_of(self, vela_name: str) -> Node | None:
        """Vela names what it derives from a tensor after that tensor."""
        found = re.search(r"(t|output):\d+", vela_name)
        return self.origins.get(found[0]) if found else None


class EthosUTarget(PteTarget):
    device = "npu"
    runtime = "Arm's reference model"
    most_nodes = 1 << 30

    def __init__(self, name: TargetName, options: Options) -> None:
        super().__init__(name, options)
        self.settings = vela.Settings.resolve(name.name, options.npu)
        self.emitter = NpuEmitter(Profile(name.name, "1.0", name.features | {"npu"}))
        self.support = Support(
            has_float=False,
            wide_matmul=self.emitter.is_u85,
            macs_per_element=self.settings.macs_per_element,
            macs_per_weight_byte=self.settings.macs_per_weight_byte,
            channel_block=_CHANNELS_PER_BRICK,
            rules=rewrites_for(self.emitter),
        )
        self._graphs_written = 0

    def prepare_tools(self, verify: bool) -> None:
        require_extra("ethosu", "arm", "Compiling for Ethos-U")
        if verify:
            require_extra("executorch", "xnnpack", "Verifying the CPU part of an Ethos-U program")
        shared_worker().preload(jobs.EXECUTORCH if verify else jobs.VELA)

    def prepare(self, graph: Graph) -> Graph:
        require_static_shapes(graph, self.name.name)
        return graph

    def delegate_route(self) -> Route:
        return self._lower

    def _lower(self, node: Node) -> Value | Node:
        tensors = [n for n in (node, *node.inputs) if not isinstance(n, ops.Const | ops.Weights)]
        require(all(n.quant or not n.is_float for n in tensors), "the NPU has no floats")
        if type(node) is ops.ArgMax:
            narrow = NarrowArgMax(node.x, node.axis, node.sizes)
            self._lower(narrow)  # or else the CPU takes the original
            return ops.Cast(narrow, torch.int64)
        try:
            lowered = build.lower(self.emitter, node, npu)
        except Decline:
            # These expand to the same grid, so they need not leave the NPU.
            if node.quant and (node.keeps_values or isinstance(node, ops.ConvTranspose)) and (other := node.expand()):
                return other
            raise
        for tensor in tensors if isinstance(lowered, Value) else ():
            passable = tensor.quant or tensor.dtype in (torch.int32, torch.bool)
            require(passable, f"the runtime passes the NPU no {dtype_name(tensor.dtype)} tensors")
        return lowered

    def _compile(self, partition: Partition) -> tuple[list[Node], NpuCall]:
        assembly = build.join(self.emitter, partition.fragments, partition.outputs)
        inputs = [(f"input:{position}", value) for position, value in enumerate(assembly.inputs.values())]
        graph, origins = build.tosa_graph(assembly, inputs, [f"output:{n}" for n in range(len(partition.outputs))])
        data = tosa_writer.encode(graph, "1.0")
        if self.options.dump_dir:
            write_atomically(self.options.dump_dir / f"delegate{self._graphs_written}.tosa", data)
        compiled = vela.run(data, self.settings)
        # The runtime binds inputs by position, so one that Vela optimized away would shift the others.
        if compiled.input_count != len(inputs):
            raise RuntimeFailure("Vela dropped an input of its graph")
        return list(assembly.inputs), NpuCall(data, compiled, origins)

    def encode(self, partition: Partition) -> DelegateCall:
        try:
            inputs, call = self._compile(partition)
        except RuntimeFailure as failure:
            raise self._blame(partition, failure) from failure
        self._graphs_written += 1
        specs = {
            "tosa_spec": "TOSA-1.0+INT+int16" + ("" if self.emitter.is_u85 else "+u55"),
            "compile_flags": " ".join(flag for flag in self.settings.flags() if not flag.startswith("--config")),
            "output_format": "vela",
            "target": self.name.name,
        }
        return DelegateCall(ethosu.BACKEND_ID, call.compiled.payload, inputs, partition.outputs, (), specs, call)

    def _blame(self, partition: Partition, failure: RuntimeFailure) -> Exception:
        """Vela names no tensor when it refuses a graph, so halves are tried until one layer is left."""
        reason = str(failure).strip().splitlines()[0]
        if re.search("config|section", reason, re.IGNORECASE):
            return InputError(str(failure))
        nodes = list(partition.fragments)
        self.options = Options()  # the trial graphs are not for dump_dir
        while len(nodes) > 1:
            for half in (nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]):
                try:
                    self._compile(Partition({node: partition.fragments[node] for node in half}, half))
                except RuntimeFailure:
                    nodes = half
                    break
            else:
                break
        return refusal(self.name.name, [problem_of(node, reason) for node in nodes[:5]])

    def emit(self, units: dict[str, Unit]) -> Emitted:
        emitted = super().emit(units)
        calls = {
            name: [step.details for step in method.steps if isinstance(step, DelegateCall)]
            for name, method in emitted.methods.items()
        }
        for call in (call for each in calls.values() for call in each):
            self._check_budget(call)
            for name, cycles in call.compiled.cycles_by_tensor.items():
                if node := call.node_of(name):
                    emitted.cycles[node] = emitted.cycles.get(node, 0) + cycles
        emitted.npu = self._estimate(next(iter(calls.values())))
        emitted.open_session = partial(HostSession, emitted.methods)
        emitted.notes.append(_NO_NPU_RAN)
        return emitted

    def _check_budget(self, call: NpuCall) -> None:
        budget, needed = self.settings.sram_budget, call.compiled.kibibytes("sram_memory_used")
        if budget and needed > budget:
            nodes = map(call.node_of, call.compiled.tensors_by_sram)
            peak = next((f", at {node.source}" for node in nodes if node and node.source), "")
            raise UnsupportedError(
                f"the model needs {needed:,} bytes of SRAM at its peak{peak}; the budget is {budget:,}. "
                "Try optimize='size', a smaller input, or a memory mode that keeps activations in DRAM."
            )

    def _estimate(self, calls: list[NpuCall]) -> NpuEstimate:
        by_module: Counter[str] = Counter()
        for call in calls:
            for name, cycles in call.compiled.cycles_by_tensor.items():
                node = call.node_of(name)
                by_module[node.source.module if node and node.source else ""] += cycles
        results = [call.compiled for call in calls]
        return NpuEstimate(
            self.name.name,
            self.settings.system_config,
            self.settings.memory_mode,
            cycles=sum(round(float(result.summary["cycles_total"])) for result in results),
            milliseconds=sum(1000 * float(result.summary["inference_time"]) for result in results),
            sram_bytes=max((result.kibibytes("sram_memory_used") for result in results), default=0),
            dram_bytes=max((result.kibibytes("dram_memory_used") for result in results), default=0),
            flash_bytes=sum(len(result.payload) for result in results),
            scratch_bytes=max((result.scratch_bytes for result in results), default=0),
            fast_scratch_bytes=max((result.fast_scratch_bytes for result in results), default=0),
            cycles_by_module=dict(by_module),
        )
