"""What all targets share: a node is supported exactly when one of its lowerings succeeds."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from lowerdeck import ops
from lowerdeck.errors import Decline, Problem, UnsupportedError
from lowerdeck.ir.graph import Graph, post_order
from lowerdeck.ir.node import Node
from lowerdeck.ir.rewrite import Builder, Rules, rewrite
from lowerdeck.ir.size import Shape
from lowerdeck.transforms.layout import settle
from lowerdeck.transforms.rank import within_rank
from lowerdeck.transforms.simplify import simplify

MOST_AXES = 6  # for XNNPACK and for TOSA's level 8K alike
REFERENCE, CONSTANT = "reference", "constant"
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(eq=False)
class Value:
    """One operator of a target, with its result. A lowering returns the last of those it needs."""

    op: str
    inputs: tuple["Value | None", ...]
    shape: Shape
    dtype: str
    attributes: dict[str, Any] = field(default_factory=dict)
    node: Node | None = None
    """For a reference, the node it stands for; after `assemble`, the node it was lowered from."""
    bound: int = 2**31 - 1
    """No integer element is further than this from its zero point."""

    def operands(self) -> list["Value"]:
        return [operand for operand in self.inputs if operand is not None]

    def reads(self) -> list[Node]:
        values = post_order([self], Value.operands)
        return [value.node for value in values if value.op == REFERENCE and value.node]


@dataclass(frozen=True, eq=False)
class KernelCall:
    """One of ExecuTorch's CPU kernels. `arguments` precede the `out` tensors."""

    name: str
    arguments: tuple[Any, ...]
    outputs: tuple[Node, ...]

    def reads(self) -> list[Node]:
        flat = (item for value in self.arguments for item in (value if isinstance(value, tuple) else (value,)))
        return [item for item in flat if isinstance(item, Node)]


Lowered = Value | KernelCall
Route = Callable[[Node], Lowered | Node]
"""Lowers a node, restates it as other nodes, or declines."""


class Lowerings:
    """Lowerings by operator. They are tried in order, then those of `parent`."""

    def __init__(self, name: str, parent: "Lowerings | None" = None) -> None:
        self._name = name
        self._parent = parent
        self._by_operator: dict[type[Node], list[Callable[..., Any]]] = {}

    def on(self, *operators: type[Node]) -> Callable[[F], F]:
        def register(lowering: F) -> F:
            for operator in operators:
                self._by_operator.setdefault(operator, []).append(lowering)
            return lowering

        return register

    def candidates(self, node: Node) -> list[Callable[..., Any]]:
        return self._by_operator.get(type(node), []) + (self._parent.candidates(node) if self._parent else [])

    def lower(self, node: Node, *context: Any) -> Any:
        refusal = Decline(f"{self._name} has no '{node.label}' operator")
        for lowering in self.candidates(node):
            try:
                if (lowered := lowering(*context, node)) is not None:
                    return lowered
            except Decline as why:
                refusal = why
        raise refusal


@dataclass
class Placement:
    graph: Graph
    lowered: dict[Node, Lowered]
    """Every node that is computed, in an order that can run."""
    reads: dict[Node, list[Node]]
    declined: dict[Node, str]
    """Why the first route did not take a node."""


def problem_of(node: Node, reason: str) -> Problem:
    source = node.source
    return Problem(source.operator, reason, source.module, source.line) if source else Problem(node.label, reason)


def place(graph: Graph, routes: Sequence[Route], target: str, known: Iterable[Problem] = ()) -> Placement:
    """Lowers each node by the first route that takes it, or else through its expansion."""
    lowered: dict[Node, Lowered] = {}
    declined: dict[Node, str] = {}
    rules = Rules(simplify, settle)

    @rules.on(Node)
    def lower(_: Builder, node: Node) -> Node | None:
        if not node.inputs and not isinstance(node, ops.SizeValue | ops.Foreign):
            return None
        if max(n.rank for n in (node, *node.inputs)) > MOST_AXES and (smaller := within_rank(node, MOST_AXES)):
            return smaller
        for route in routes:
            try:
                result = route(node)
            except Decline as why:
                declined.setdefault(node, node.reason if isinstance(node, ops.Foreign) else str(why))
                continue
            if isinstance(result, Node):
                return result
            lowered[node] = result
            return None
        return node.expand()

    graph = rewrite(graph, rules)
    reads: dict[Node, list[Node]] = {}

    def operands(node: Node) -> Sequence[Node]:
        reads[node] = list(dict.fromkeys(lowered[node].reads() if node in lowered else node.inputs))
        return reads[node]

    live = post_order(graph.results, operands)
    failed = [node for node in live if node not in lowered and (node in declined or node.inputs)]
    problems = [*known, *(problem_of(node, declined.get(node, "its sizes must be fixed")) for node in failed)]
    if problems:
        raise refusal(target, problems)
    return Placement(graph, {node: lowered[node] for node in live if node in lowered}, reads, declined)


def refusal(target: str, problems: Sequence[Problem]) -> UnsupportedError:
    # One call may fail in several of the nodes that it became; the first reason is enough.
    first = {(p.operator, p.module, p.line): p for p in reversed(problems)}
    count = f"{len(first)} operator" + "s" * (len(first) != 1)
    return UnsupportedError(f"{count} cannot be lowered to {target}:", [p for p in problems if p in first.values()])


def as_float_island(node: Node) -> Node:
    """The node computed in float, between conversions."""

    def real(operand: Node) -> Node:
        if isinstance(operand, ops.Weights):
            return operand if isinstance(node, ops.Linear) else ops.Const(operand.value)
        if isinstance(operand, ops.Const) and operand.quant:
            return ops.Const(operand.quant.snap(operand.value))
        return ops.Requantize(operand) if operand.quant else operand

    return ops.Requantize(node.map_inputs(real, quant=None), quant=node.quant)


def touches_grid(node: Node) -> bool:
    return any(n.quant for n in (node, *node.inputs))


@dataclass
class Assembly:
    """The operators of some nodes, joined up and without repeats."""

    values: list[Value]
    inputs: dict[Node, Value]
    outputs: list[Value]


def assemble(
    fragments: dict[Node, Value], outputs: Sequence[Node], peephole: Callable[[Value], Value] = lambda value: value
) -> Assembly:
    results: dict[Node, Value] = {}
    inputs: dict[Node, Value] = {}
    distinct: dict[Hashable, Value] = {}
    for node, root in fragments.items():
        joined: dict[Value | None, Any] = {None: None}
        for value in post_order([root], Value.operands):
            if value.op == REFERENCE and value.node:
                joined[value] = results.get(value.node) or inputs.setdefault(value.node, value)
                continue
            made = peephole(replace(value, inputs=tuple(joined[operand] for operand in value.inputs), node=node))
            key = made.op, made.inputs, made.shape, made.dtype, tuple(made.attributes.items())
            joined[value] = made if made.op == REFERENCE else distinct.setdefault(key, made)
        results[node] = joined[root]
    roots = [results[node] for node in outputs]
    values = post_order(roots, Value.operands)
    used = set(values)
    return Assembly(values, {node: value for node, value in inputs.items() if value in used}, roots)
