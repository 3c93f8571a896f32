"""Finds whether a traced graph's in-place operators can simply be read as pure ones."""

from collections import defaultdict

import torch
from torch import fx
from torch._ops import OpOverload


def _storage(node: fx.Node) -> int | None:
    value = node.meta.get("val")
    return value.untyped_storage()._cdata if isinstance(value, torch.Tensor) else None


def _aliased_operands(node: fx.Node) -> list[fx.Node]:
    target = node.target
    if not isinstance(target, OpOverload):
        return node.all_input_nodes  # getitem, or a subgraph that may return its operands
    declared = any(result.alias_info for result in target._schema.returns)
    if declared or (torch.Tag.maybe_aliasing_or_mutating in target.tags and "norm" not in target.name()):
        return node.all_input_nodes[:1]
    storage = _storage(node)
    return [operand for operand in node.all_input_nodes if storage and _storage(operand) == storage]


def _mutates(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def needs_functionalizing(module: fx.GraphModule) -> bool:
    """True if a write reaches an input or a buffer, or is seen through another view of the same memory."""
    nodes = list(module.graph.nodes)
    subgraphs = [child for child in module.modules() if child is not module and isinstance(child, fx.GraphModule)]
    if any(needs_functionalizing(subgraph) for subgraph in subgraphs):
        return True
    if not any(map(_mutates, nodes)):
        return False
    position = {node: index for index, node in enumerate(nodes)}
    bases: dict[fx.Node, set[fx.Node]] = {}
    last_read: dict[fx.Node, int] = defaultdict(int)
    for node in nodes:
        bases[node] = {base for operand in _aliased_operands(node) for base in bases[operand]} or {node}
        if _mutates(node):
            arguments = node.target._schema.arguments
            written = [index for index, a in enumerate(arguments) if a.alias_info and a.alias_info.is_write]
            if written != [0] or not isinstance(node.args[0], fx.Node) or not node.target._schema.returns:
                return True
            if any(base.op != "call_function" or last_read[base] > position[node] for base in bases[node]):
                return True
        for base in bases[node]:
            last_read[base] = max([last_read[base], *(position[user] for user in node.users)])
    return False
