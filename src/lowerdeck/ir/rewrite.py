"""A stage is one forward rebuild of the graph, with deduplication and rules indexed by operator."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, TypeVar

from lowerdeck.errors import Decline
from lowerdeck.ir.graph import Graph, topological
from lowerdeck.ir.node import Node, Source

Rule = Callable[["Builder", Any], Node | None]
"""Returns a replacement for the node, whose operands are already rewritten, or None."""
R = TypeVar("R", bound=Rule)


class Rules:
    """A rule on `Node` applies to every operator."""

    def __init__(self, *bases: "Rules", on_grids: bool = True) -> None:
        """Unless `on_grids`, this set's own rules pass over nodes that round their result."""
        self._bases = bases
        self._on_grids = on_grids
        self._own: list[tuple[tuple[type[Node], ...], Rule]] = []
        self._by_operator: dict[type[Node], list[Rule]] = {}

    def on(self, *operators: type[Node]) -> Callable[[R], R]:
        def register(rule: R) -> R:
            guarded: Rule = lambda builder, node: None if node.quant else rule(builder, node)  # noqa: E731
            self._own.append((operators, rule if self._on_grids else guarded))
            return rule

        return register

    def __getitem__(self, operator: type[Node]) -> list[Rule]:
        if operator not in self._by_operator:
            inherited = [rule for base in self._bases for rule in base[operator]]
            own = [rule for operators, rule in self._own if issubclass(operator, operators)]
            self._by_operator[operator] = list(dict.fromkeys(inherited + own))
        return self._by_operator[operator]


class Builder:
    """Holds one canonical node for each distinct computation."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._canonical: dict[Node, Node] = {}
        self._by_key: dict[Hashable, Node] = {}
        self._users: dict[Node, list[Node | None]] = defaultdict(list)

    def add(self, root: Node, source: Source | None = None) -> Node:
        """Rewrites `root` and all that it reads. Nodes without a source get `source`."""
        canonical = self._canonical
        if root not in canonical:
            ready = all(operand in canonical for operand in root.inputs)
            for node in (root,) if ready else topological([root], skip=canonical):
                canonical[node] = self._visit(node, source)
        return canonical[root]

    def _visit(self, node: Node, source: Source | None) -> Node:
        canonical = self._canonical
        if node.source is None:
            node.source = source
        if any(canonical[operand] is not operand for operand in node.inputs):
            node = node.replace(**node.operands(canonical))
        key = node.key()
        if key not in self._by_key:
            result = node
            for rule in self._rules[type(node)]:
                try:
                    if (replacement := rule(self, node)) is not None:
                        result = self.add(replacement, node.source)
                        break
                except Decline:
                    continue
            self._by_key[key] = canonical[result] = result
        return self._by_key[key]

    def users(self, node: Node) -> list[Node | None]:
        """The node's readers before this stage. A rule's own intermediates have none."""
        return self._users[node]

    def used_once(self, node: Node) -> bool:
        return len(self._users[node]) <= 1

    def rebuild(self, graph: Graph) -> Graph:
        for node in graph.nodes:
            rebuilt = self.add(node)
            users = self._users[rebuilt]
            # When a node dissolves into an earlier one, its readers take its place among that one's.
            if node in users:
                users.remove(node)
            users += graph.users[node]
        return graph.with_results(self._canonical.__getitem__)


def rewrite(graph: Graph, rules: Rules) -> Graph:
    return Builder(rules).rebuild(graph)


def substitute(graph: Graph, change: Callable[[Node, Node], Node]) -> Graph:
    """Rebuilds the graph from `change(old node, that node over its new operands)`."""
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        moved = any(new[operand] is not operand for operand in node.inputs)
        new[node] = change(node, node.replace(**node.operands(new)) if moved else node)
    return replace(graph.with_results(new.__getitem__), inputs=[new[node] for node in graph.inputs])
