"""Plans one arena, in which tensors share bytes when their lifetimes do not overlap."""

import bisect
import heapq
import math
from collections.abc import Iterable
from dataclasses import dataclass

from lowerdeck.formats.writer import aligned
from lowerdeck.ir.node import Node
from lowerdeck.ir.size import upper
from lowerdeck.pte.method import Method

OVERREAD = 16  # XNNPACK's kernels may read this far past the end of a tensor


def size_in_bytes(node: Node) -> int:
    return math.prod(map(upper, node.shape)) * node.stored_dtype.itemsize


@dataclass
class Arena:
    offsets: dict[Node, int]
    size: int


def state_size(states: Iterable[Node]) -> int:
    total = sum(aligned(size_in_bytes(state)) for state in states)
    return total and total + OVERREAD


def lifetimes(method: Method) -> dict[Node, tuple[int, int]]:
    """The first and last step that need each tensor of the arena; inputs arrive at step -1."""
    last = {node: index for index, step in enumerate(method.steps) for node in step.reads()}
    last |= {node: len(method.steps) for node in method.outputs if isinstance(node, Node)}
    return {
        node: (index, max(last.get(node, index), index))
        for index, created in enumerate([method.inputs, *(step.outputs for step in method.steps)], -1)
        for node in sorted(created, key=size_in_bytes, reverse=True)
        if node not in method.mutated_inputs  # the caller's own memory holds those
    }


def plan(method: Method) -> Arena:
    offsets: dict[Node, int] = {}
    taken: list[tuple[int, int]] = []
    expiring: list[tuple[int, tuple[int, int]]] = []
    size = 0
    for node, (first, last) in lifetimes(method).items():
        while expiring and expiring[0][0] < first:
            taken.pop(bisect.bisect_left(taken, heapq.heappop(expiring)[1]))
        length = aligned(max(size_in_bytes(node), 1))
        offsets[node] = _first_gap(taken, length)
        block = offsets[node], offsets[node] + length
        bisect.insort(taken, block)
        heapq.heappush(expiring, (last, block))
        size = max(size, block[1])
    return Arena(offsets, size + OVERREAD)


def _first_gap(taken: list[tuple[int, int]], length: int) -> int:
    start = 0
    # With very many live tensors the search would make planning quadratic; look at the last few.
    for begin, end in taken[-256:]:
        if begin - start >= length and (start or len(taken) <= 256):
            break
        start = end
    return start
