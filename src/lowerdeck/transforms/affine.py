"""Folds a norm's scale and shift into the layers that read it."""

from lowerdeck.ir.graph import Graph
from lowerdeck.ir.node import Node
from lowerdeck.ir.rewrite import substitute
from lowerdeck.ops import NO_PADDING, Binary, Const, Conv, Linear, Normalize, Weighted


def _step(node: Node, kind: str) -> tuple[Node, Const | None]:
    match node:
        case Binary(found, x, Const() as values) if found == kind and values.numel in (1, values.shape[-1]):
            if node.shape == x.shape and not node.quant:
                return x, values
    return node, None


def _reads_each_position_whole(node: Node | None) -> bool:
    """Padding would not carry the shift."""
    return isinstance(node, Linear) or (isinstance(node, Conv) and node.groups == 1 and node.pad == NO_PADDING)


def fold_norm_affines(graph: Graph, even_if_shared: bool) -> Graph:
    """`even_if_shared` folds where the affine result is needed anyway: it saves no time, but a
    normalized tensor quantizes far better than one whose channels were scaled apart."""
    storages: dict[int, list[Node]] = {}
    for node in graph.nodes:
        if isinstance(node, Const):
            storages.setdefault(node.value.data_ptr(), []).extend(filter(None, graph.users[node]))

    def is_foldable(user: Node | None, x: Node) -> bool:
        return (
            _reads_each_position_whole(user)
            and isinstance(user, Weighted)
            and user.x is x
            and isinstance(user.weight, Const)
            and isinstance(user.bias, Const | None)
            and len(storages[user.weight.value.data_ptr()]) == 1  # a tied weight would be stored twice
        )

    def change(old: Node, new: Node) -> Node:
        if not (isinstance(old, Weighted) and isinstance(new, Weighted) and is_foldable(old, old.x)):
            return new
        if not even_if_shared and not all(is_foldable(user, old.x) for user in graph.users[old.x]):
            return new
        scaled, shift = _step(new.x, "add")
        x, gain = _step(scaled, "mul")
        if not isinstance(x, Normalize) or x is new.x:
            return new
        weight, bias = new.weight.eval(), None if new.bias is None else new.bias.eval()
        if shift is not None:
            shifts = weight @ shift.value.reshape(-1).expand(weight.shape[-1])
            bias = shifts.reshape(len(weight), -1).sum(1) + (0 if bias is None else bias)
        if gain is not None:
            weight = weight * gain.value.reshape(-1)
        return new.replace(x=x, weight=Const(weight), bias=None if bias is None else Const(bias))

    return substitute(graph, change)
