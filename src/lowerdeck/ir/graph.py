"""Graphs, their order and their text form."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from torch import Tensor

from lowerdeck.ir.node import Node, dtype_name

T = TypeVar("T")


def post_order(roots: Iterable[T], inputs: Callable[[T], Iterable[T]], skip: Container[T] = ()) -> list[T]:
    """Everything that `roots` depend on, operands first. It does not recurse: graphs can be very deep."""
    order: list[T] = []
    seen: set[T] = set()
    stack: list[tuple[T | None, Iterable[T]]] = [(None, iter(roots))]
    while stack:
        for item in stack[-1][1]:
            if item not in seen and item not in skip:
                seen.add(item)
                stack.append((item, iter(inputs(item))))
                break
        else:
            if (finished := stack.pop()[0]) is not None:
                order.append(finished)
    return order


def topological(roots: Iterable[Node], skip: Container[Node] = ()) -> list[Node]:
    return post_order(roots, lambda node: node.inputs, skip)


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    inputs: Sequence[Node]
    outputs: Sequence[Node]
    updates: dict[str, Node] = field(default_factory=dict)
    """The value that each named input or state holds once the graph has run."""
    initial: dict[str, Tensor] = field(default_factory=dict)
    """What each state holds before any method has run."""

    @property
    def results(self) -> list[Node]:
        return [*self.outputs, *self.updates.values()]

    @cached_property
    def nodes(self) -> list[Node]:
        return topological([*self.inputs, *self.results])

    @cached_property
    def users(self) -> dict[Node, list[Node | None]]:
        """Who reads each node; None stands for the graph's caller."""
        users: dict[Node, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for operand in dict.fromkeys(node.inputs):
                users[operand].append(node)
        for node in self.results:
            users[node].append(None)
        return users

    def sole_user(self, node: Node) -> Node | None:
        users = self.users[node]
        return users[0] if len(users) == 1 else None

    def with_results(self, change: Callable[[Node], Node]) -> "Graph":
        updates = {name: change(node) for name, node in self.updates.items()}
        return Graph(self.inputs, [change(node) for node in self.outputs], updates, self.initial)

    def __str__(self) -> str:
        names = {node: f"%{index}" for index, node in enumerate(self.nodes)}
        lines = [f"{names[node]} = {_describe(node, names)}" for node in self.nodes]
        lines += [f"{name} <- {names[node]}" for name, node in self.updates.items()]
        return "\n".join([*lines, "return " + ", ".join(names[node] for node in self.outputs), ""])


def _describe(node: Node, names: dict[Node, str]) -> str:
    operands = node.operands(names)
    parts = [str(operand).replace("'", "") for operand in operands.values() if operand is not None]
    for name in node.own_fields:
        value = getattr(node, name)
        if isinstance(value, Tensor):
            value = value.item() if value.numel() == 1 else None
        if isinstance(value, Graph):
            value = node.label
        if name not in operands and value is not None:
            parts.append(f"{name}={value}")
    grid = f" int{q.bits}(scale={q.scale:.4g}, zero={q.zero_point})" if (q := node.quant) else ""
    origin = f"  # {node.source}" if node.source else ""
    return f"{type(node).__name__}({', '.join(parts)}) : {dtype_name(node.dtype)}{list(node.shape)}{grid}{origin}"
