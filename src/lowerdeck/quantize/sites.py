"""The places where a quantized graph rounds, and the tensors that share each one's grid."""

import math
from dataclasses import dataclass

import torch

from lowerdeck import ops
from lowerdeck.ir.graph import Graph
from lowerdeck.ir.node import Node


@dataclass
class Sites:
    owner: dict[Node, Node]
    """For each float32 activation, the site whose grid it lies on."""
    members: dict[Node, list[Node]]

    def readers(self, graph: Graph, site: Node) -> list[Node | None]:
        """Who computes on the site's values; None stands for the graph's caller."""
        users = (user for node in self.members[site] for user in graph.users[node])
        return [user for user in dict.fromkeys(users) if user is None or self.owner.get(user) is not site]


def is_activation(node: Node) -> bool:
    return node.dtype == torch.float32 and not isinstance(node, ops.Const | ops.Weights)


def is_entry(node: Node) -> bool:
    """Whether the value comes from outside as a float, so that rounding it takes a step of its own."""
    return not node.inputs or isinstance(node, ops.Foreign) or (isinstance(node, ops.Cast) and node.x.is_float)


def _shares_operand_grid(node: Node) -> bool:
    if isinstance(node, ops.Concat) or (isinstance(node, ops.Pad) and node.value and math.isfinite(node.value)):
        return False
    if not (node.keeps_values or isinstance(node, ops.AvgPool)) or not is_activation(node.inputs[0]):
        return False
    return node.quant in (None, node.inputs[0].quant)


def find_sites(graph: Graph) -> Sites:
    owner: dict[Node, Node] = {}
    for node in filter(is_activation, graph.nodes):
        owner[node] = owner[node.inputs[0]] if _shares_operand_grid(node) else node
    # A result that only flows into a join or a clamp is rounded straight to that one's grid.
    joined: dict[Node, Node] = {}
    for node in reversed(graph.nodes):
        if node in owner and isinstance(node, ops.Concat | ops.Requantize | ops.Clamp) and owner[node] is node:
            for part in filter(is_activation, node.inputs):
                while graph.sole_user(part) and owner[part] is not part:
                    part = part.inputs[0]
                if graph.sole_user(part) and not part.quant:
                    joined[part] = joined.get(node, node)
    members: dict[Node, list[Node]] = {}
    for node, site in owner.items():
        owner[node] = joined.get(site, site)
        members.setdefault(owner[node], []).append(node)
    return Sites(owner, members)
