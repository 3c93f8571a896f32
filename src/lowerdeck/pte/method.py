"""A method as the runtime sees it: a list of calls on tensors, for which nodes stand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from lowerdeck import ops
from lowerdeck.ir.data import TensorData
from lowerdeck.ir.node import Node
from lowerdeck.lowering.partition import Partition, partition
from lowerdeck.lowering.placement import KernelCall, Placement
from lowerdeck.pte.kernels import put_arguments


@dataclass(frozen=True, eq=False)
class DelegateCall:
    backend: str
    payload: bytes
    inputs: Sequence[Node]
    outputs: Sequence[Node]
    named_data: Sequence[TensorData] = ()
    compile_specs: dict[str, str] = field(default_factory=dict)
    details: Any = None
    """What the target wants to keep for the report or for running the call on the host."""

    def reads(self) -> Sequence[Node]:
        return self.inputs


Step = KernelCall | DelegateCall


@dataclass
class Method:
    inputs: Sequence[Node]
    outputs: Sequence[Node | int | float]
    steps: list[Step]
    aliases: dict[Node, Node] = field(default_factory=dict)
    """Results that are computed in place, and the state that each overwrites."""
    channels_last: set[tuple[str, int]] = field(default_factory=set)
    """("input" or "output", position) of each NHWC tensor that the caller sees as channels-last NCHW."""
    mutated_inputs: set[Node] = field(default_factory=set)


def build_method(placement: Placement, delegate: Callable[[Partition], DelegateCall], most_nodes: int) -> Method:
    graph = placement.graph
    holders = {getattr(node, "name", None): node for node in (*placement.reads, *graph.inputs)}
    updates = {
        holders.get(name) or ops.State(name, graph.initial[name]): value
        for name, value in graph.updates.items()
        if holders.get(name) is not value
    }
    readers = [operand for node in placement.lowered for operand in placement.reads[node]] + graph.results
    in_place: dict[Node, Node] = {
        value: holder
        for holder, value in updates.items()
        if isinstance(value, ops.Put)
        and isinstance(holder, ops.State)
        and value.x is holder
        and readers.count(holder) == 1
        and not value.accumulate
        and isinstance(placement.lowered[value], KernelCall)
    }

    steps: list[Step] = []
    for step in partition(placement, most_nodes):
        if isinstance(step, Partition):
            steps.append(delegate(step))
        elif isinstance(step, ops.Put) and step in in_place:
            steps.append(KernelCall("aten::index_put_", put_arguments(step), ()))
        else:
            steps.append(placement.lowered[step])  # type: ignore[arg-type]

    def snapshot(node: Node) -> Node:
        """What a state or input holds before it is overwritten."""
        if node not in updates:
            return node
        copy = ops.Input("", node.shape, node.stored_dtype)
        steps.append(KernelCall("aten::alias_copy.out", (node,), (copy,)))
        return copy

    outputs = [snapshot(node) for node in graph.outputs]
    copies = [
        (holder, snapshot(value), False) for holder, value in updates.items() if in_place.get(value) is not holder
    ]
    steps += [KernelCall("aten::copy_", arguments, ()) for arguments in copies]
    return Method(graph.inputs, outputs, steps, in_place, mutated_inputs=set(updates) & set(graph.inputs))
