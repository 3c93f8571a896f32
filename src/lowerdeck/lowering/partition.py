"""Groups a placement into as few delegate calls as its CPU kernels allow."""

from collections import defaultdict
from dataclasses import dataclass

from lowerdeck.ir.node import Node
from lowerdeck.lowering.placement import KernelCall, Placement, Value


@dataclass
class Partition:
    fragments: dict[Node, Value]
    outputs: list[Node]


def partition(placement: Placement, most_nodes: int) -> list[Partition | Node]:
    """The method's steps in order; a lone node is a kernel call."""
    # Kernels run in even stages and delegates in odd ones, each node in the first stage that it can.
    stage: dict[Node, int] = {}
    members: dict[int, list[Node]] = defaultdict(list)
    for node, lowered in placement.lowered.items():
        earliest = max((stage.get(operand, 0) for operand in placement.reads[node]), default=0)
        stage[node] = earliest + (earliest % 2 != isinstance(lowered, Value))
        members[stage[node]].append(node)

    steps: list[Partition | Node] = []
    home: dict[Node, Partition] = {}
    for _, nodes in sorted(members.items()):
        for node in nodes:
            lowered = placement.lowered[node]
            if isinstance(lowered, KernelCall):
                steps.append(node)
                continue
            last = steps[-1] if steps else None
            if not isinstance(last, Partition) or len(last.fragments) >= most_nodes:
                steps.append(last := Partition({}, []))
            last.fragments[node] = lowered
            home[node] = last

    crossing = [n for user in placement.lowered for n in placement.reads[user] if home.get(n) is not home.get(user)]
    for node in dict.fromkeys([*placement.graph.results, *crossing]):
        if node in home:
            home[node].outputs.append(node)
    return steps
