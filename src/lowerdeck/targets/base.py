"""What the compiler needs of a target, and what the .pte targets have in common."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar

from lowerdeck import ops
from lowerdeck.errors import Problem
from lowerdeck.formats.signature import Metadata, Signature
from lowerdeck.ir.graph import Graph
from lowerdeck.ir.node import Node
from lowerdeck.lowering.partition import Partition
from lowerdeck.lowering.placement import (
    KernelCall,
    Placement,
    Route,
    as_float_island,
    place,
    problem_of,
    refusal,
    touches_grid,
)
from lowerdeck.options import Options, TargetName
from lowerdeck.pte.kernels import kernels
from lowerdeck.pte.method import DelegateCall, Method, build_method
from lowerdeck.pte.write import write_pte
from lowerdeck.quantize.result import Support
from lowerdeck.report.data import NpuEstimate
from lowerdeck.runtime.sessions import Session
from lowerdeck.transforms.boundary import with_quantized_io


@dataclass(frozen=True)
class Unit:
    """One method, ready to be lowered."""

    graph: Graph
    signature: Signature
    problems: list[Problem]


@dataclass
class Emitted:
    data: memoryview
    signatures: dict[str, Signature]
    placements: dict[str, Placement]
    methods: dict[str, Method] = field(default_factory=dict)
    open_session: Callable[[], Session] | None = None
    """For a file that no runtime on this machine can load."""
    npu: NpuEstimate | None = None
    cycles: dict[Node, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class Target:
    device: ClassVar[str]
    runtime: ClassVar[str]
    """What verification runs on."""
    keeps_memory_format: ClassVar[bool] = True
    support: Support

    def __init__(self, name: TargetName, options: Options) -> None:
        self.name = name
        self.options = options

    def prepare_tools(self, verify: bool) -> None:
        """Fails early if a vendor's package is missing, and starts loading it."""

    def prepare(self, graph: Graph) -> Graph:
        """Rewrites for this target's costs, before any quantization."""
        return graph

    def emit(self, units: dict[str, Unit]) -> Emitted:
        raise NotImplementedError


def on_cpu(node: Node) -> KernelCall | Node:
    if touches_grid(node) and not isinstance(node, ops.Movement | ops.Requantize):
        return as_float_island(node)
    return kernels.lower(node)


class PteTarget(Target):
    most_nodes: ClassVar[int]
    """In one delegate."""

    def delegate_route(self) -> Route:
        raise NotImplementedError

    def encode(self, partition: Partition) -> DelegateCall:
        raise NotImplementedError

    def emit(self, units: dict[str, Unit]) -> Emitted:
        placements, methods, signatures = {}, {}, {}
        for name, unit in units.items():
            graph, signatures[name] = unit.graph, unit.signature
            if self.options.quantized_io:
                graph, signatures[name] = with_quantized_io(graph, unit.signature)
            placements[name] = place(graph, [self.delegate_route(), on_cpu], self.name.name, unit.problems)
            if not self.options.fallback:
                self._refuse_fallback(placements[name])
        for name, placement in placements.items():
            sides = {"input": signatures[name].inputs, "output": signatures[name].outputs}
            last = {
                (side, at) for side, specs in sides.items() for at, s in enumerate(specs) if s.layout == "channels_last"
            }
            methods[name] = replace(build_method(placement, self.encode, self.most_nodes), channels_last=last)
        data = write_pte(methods | _scale_getters(signatures), Metadata(self.name.name, signatures))
        return Emitted(data, signatures, placements, methods)

    def _refuse_fallback(self, placement: Placement) -> None:
        # Converting float inputs and outputs is the file's interface, not work that the delegate refused.
        ends = {*placement.graph.inputs, *placement.graph.outputs}
        problems = [
            problem_of(node, placement.declined[node])
            for node, lowered in placement.lowered.items()
            if isinstance(lowered, KernelCall) and not (isinstance(node, ops.Requantize) and ends & {node, node.x})
        ]
        if problems:
            raise refusal(f"{self.name.name} without CPU fallback", problems)


def _scale_getters(signatures: dict[str, Signature]) -> dict[str, Method]:
    """Methods such as `input0_scale`, from which an app reads the grids, as in ExecuTorch's own files."""
    getters = {}
    for name, signature in signatures.items():
        for side, specs in (("input", signature.inputs), ("output", signature.outputs)):
            for position, spec in enumerate(specs):
                if spec.scale is not None:
                    prefix = f"{'' if name == 'forward' else name + '_'}{side}{position}"
                    getters[f"{prefix}_scale"] = Method([], [spec.scale], [])
                    getters[f"{prefix}_zp"] = Method([], [spec.zero_point or 0], [])
    return getters
