"""Computes only the rows that are read, such as a class token's or the last position's."""

from typing import NamedTuple

from lowerdeck import ops
from lowerdeck.ir.graph import Graph
from lowerdeck.ir.node import Node
from lowerdeck.ir.size import is_static
from lowerdeck.transforms.layout import regrouping


class _Rows(NamedTuple):
    axis: int
    start: int
    length: int


def _needed(node: Node, rows: _Rows) -> dict[str, _Rows] | None:
    """The rows of each operand field that these rows of the node come from; others are read whole."""
    is_last = rows.axis == node.rank - 1
    fields: tuple[str, ...]
    match node:
        case ops.Transpose():
            return {"x": rows._replace(axis=node.perm[rows.axis])}
        case ops.Reshape():
            runs = regrouping(node.x.shape, node.shape)
            return next(({"x": rows._replace(axis=a[0])} for a, b in runs if b == [rows.axis] and len(a) == 1), None)
        case ops.Elementwise():
            fields = node.operand_fields
        case ops.Linear() | ops.Normalize() | ops.Softmax() if not is_last:
            fields = ("x",)
        case ops.Attention() if rows.axis == node.rank - 2:
            fields = ("query", "mask")
        case ops.MatMul() if rows.axis == node.rank - 2:
            fields = ("a",)
        case _:
            return None
    return {name: rows for name in fields if (x := getattr(node, name)) and x.shape[rows.axis] != 1}


def narrow_to_demand(graph: Graph) -> Graph:
    narrowed: dict[Node, tuple[_Rows, dict[str, _Rows]]] = {}

    def asked_by(user: Node | None, node: Node) -> set[_Rows | None]:
        if user in narrowed:
            return {narrowed[user][1].get(name) for name in user.operand_fields if getattr(user, name) is node}
        if isinstance(user, ops.Slice) and user.step == 1 and is_static((user.start, *node.shape)):
            # Cutting off little would not pay for the copies of the operands.
            return {_Rows(user.axis, user.start, user.length) if 2 * user.numel < node.numel else None}  # type: ignore[arg-type]
        return {None}

    for node in reversed(graph.nodes):
        rows, *others = {rows for user in graph.users[node] for rows in asked_by(user, node)} or {None}
        if rows and not others and (needed := _needed(node, rows)) is not None:
            narrowed[node] = rows, needed
    rebuilt: dict[Node, Node] = {}
    if not any(isinstance(node, ops.Linear) for node in narrowed):
        return graph

    for node in graph.nodes:
        if isinstance(node, ops.Slice) and node.x in narrowed:
            rebuilt[node] = rebuilt[node.x]
            continue
        operands = node.operands(rebuilt)
        if node in narrowed:
            rows, needed = narrowed[node]
            for name, part in needed.items():
                if getattr(node, name) not in narrowed:
                    operands[name] = ops.Slice(operands[name], *part, source=node.source)
            if isinstance(node, ops.Reshape):
                operands["sizes"] = ops.with_axis(node.shape, rows.axis, rows.length)
        rebuilt[node] = node.replace(**operands) if node.inputs else node
    return graph.with_results(rebuilt.__getitem__)
