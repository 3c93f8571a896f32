"""Gathers the report from what the target emitted and the quantizer found."""

from collections import Counter
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from lowerdeck import ops
from lowerdeck.ir.node import Node, Source, dtype_name
from lowerdeck.ir.size import upper
from lowerdeck.lowering.placement import KernelCall, Placement
from lowerdeck.pte import memory
from lowerdeck.pte.method import DelegateCall, Method
from lowerdeck.quantize.result import Findings
from lowerdeck.report.data import Layer, MemoryStep, Report
from lowerdeck.targets.base import Emitted, Target


def _precision(node: Node) -> str:
    if isinstance(node, ops.Linear) and isinstance(node.weight, ops.Weights) and not node.quant:
        return f"int{node.weight.bits} weights"
    return dtype_name(node.stored_dtype)


def _live_bytes(lifetimes: Mapping[Node, tuple[int, int]], steps: int) -> list[int]:
    changes = [0] * (steps + 2)
    for node, (first, last) in lifetimes.items():
        changes[max(first, 0)] += memory.size_in_bytes(node)
        changes[max(last, 0) + 1] -= memory.size_in_bytes(node)
    return list(accumulate(changes))


def _lifetimes(placement: Placement) -> dict[Node, tuple[int, int]]:
    """From the node that computes each tensor to the last that reads it. Weights do not count."""
    first = dict.fromkeys(placement.graph.inputs, 0) | {n: at for at, n in enumerate(placement.lowered) if n.inputs}
    last = {read: at for at, node in enumerate(placement.lowered) for read in placement.reads[node]}
    last |= dict.fromkeys(placement.graph.results, len(placement.lowered))
    return {node: (at, last.get(node, at)) for node, at in first.items()}


def _add_layers(
    layers: list[Layer], method: str, placement: Placement, device: str, findings: Findings, cycles: Mapping[Node, int]
) -> None:
    """Nodes of one source and one placement are one layer."""
    positions: dict[Any, int] = {}
    position_of: dict[Node, int] = {}
    conversions: dict[Node, Source] = {}
    shares = dict(findings.error_shares)
    live = _live_bytes(_lifetimes(placement), len(placement.lowered))
    for (node, lowered), live_bytes in zip(placement.lowered.items(), live):
        source, on_cpu = node.source or Source(node.label), isinstance(lowered, KernelCall)
        if on_cpu and isinstance(node, ops.Requantize):  # it only borrows its neighbour's source
            source = conversions.setdefault(node, Source("quantize" if node.quant else "dequantize"))
        position = position_of[node] = positions.setdefault((id(source), on_cpu), len(layers))
        if position == len(layers):
            place = "cpu" if on_cpu else device
            layers.append(Layer(method, source.module, source.operator, place, _precision(node), [], []))
        layer = layers[position]
        layer.shape = [upper(size) for size in node.shape]
        layer.live_bytes = max(layer.live_bytes, live_bytes)
        feeding = (position_of[n] for n in placement.reads[node] if position_of.get(n, position) != position)
        layer.reads = list(dict.fromkeys([*layer.reads, *feeding]))
        if isinstance(node, ops.Weighted) or (
            layer.precision_reason is None and not isinstance(node, ops.Requantize | ops.Movement)
        ):
            layer.precision = _precision(node)
            layer.precision_reason = None if layer.precision == "int8" else findings.reasons.get(id(source))
        layer.error_share = shares.pop(id(source), layer.error_share)
        if on_cpu:
            layer.fallback_reason = layer.fallback_reason or placement.declined.get(node)
        if node in cycles:
            layer.cycles = (layer.cycles or 0) + cycles[node]


def _timeline(name: str, method: Method) -> list[MemoryStep]:
    live = _live_bytes(memory.lifetimes(method), len(method.steps))
    names = (step.backend if isinstance(step, DelegateCall) else step.name for step in method.steps)
    return [MemoryStep(name, step, size) for step, size in zip(names, live)]


def collect(target: Target, mode: str | None, emitted: Emitted, findings: Mapping[str, Findings]) -> Report:
    layers: list[Layer] = []
    for name, placement in emitted.placements.items():
        _add_layers(layers, name, placement, target.device, findings[name], emitted.cycles)
    steps = [step for method in emitted.methods.values() for step in method.steps]
    states = {node.name: node for step in steps for node in step.reads() if isinstance(node, ops.State)}
    return Report(
        target=target.name.name,
        quantize=mode,
        file_bytes=len(emitted.data),
        arena_bytes=max((memory.plan(method).size for method in emitted.methods.values()), default=0),
        state_bytes=memory.state_size(states.values()),
        delegates=sum(isinstance(step, DelegateCall) for step in steps),
        kernel_calls=dict(Counter(step.name for step in steps if isinstance(step, KernelCall))),
        layers=layers,
        memory_timeline=[step for name, method in emitted.methods.items() for step in _timeline(name, method)],
        npu=emitted.npu,
        notes=[*emitted.notes, *dict.fromkeys(note for found in findings.values() for note in found.notes)],
    )
