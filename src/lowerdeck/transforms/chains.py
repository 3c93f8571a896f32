"""Finds runs of elementwise steps that are a function of one tensor."""

import torch

from lowerdeck import ops
from lowerdeck.ir.graph import Graph, topological
from lowerdeck.ir.node import Node
from lowerdeck.ir.rewrite import substitute
from lowerdeck.ops import Chain

_ACTIVATIONS = ("gelu", "gelu_tanh", "silu", "hardswish", "hardsigmoid")
_SMOOTH = {"add", "sub", "mul", "div", "square", "sigmoid", "tanh", "erf", "Clamp"}
_LONGEST = 64


def _roots(graph: Graph) -> dict[Node, Node]:
    """For each step of a chain, the float tensor that the chain starts from."""
    roots: dict[Node, Node] = {}
    length: dict[Node, int] = {}
    for node in graph.nodes:
        if not isinstance(node, ops.Elementwise) or isinstance(node, ops.Requantize):
            continue
        varying = [operand for operand in node.inputs if ops.scalar_of(operand) is None]
        # A step that is rounded to a grid ends its chain.
        starts = {n if n.quant or length.get(n, 0) >= _LONGEST else roots.get(n, n) for n in varying}
        if len(starts) == 1 and (root := starts.pop()).dtype == torch.float32 and root.shape == node.shape:
            roots[node] = root
            length[node] = 1 + max(length.get(n, 0) * (n is not root) for n in varying)
    return roots


def _as_chain(end: Node, root: Node, x: Node) -> Chain:
    body: dict[Node, Node] = {root: ops.Input("x", (), root.dtype)}
    for step in topological([end], skip=[root]):
        body[step] = (
            step.replace(**step.operands(body), quant=None) if step.inputs else ops.Const(step.eval().reshape(()))
        )
    return Chain(x, Graph([body[root]], [body[end]]), quant=end.quant, source=end.source)


def form_chains(graph: Graph) -> Graph:
    """Replaces each run by one `Chain`. A lone step stays if it is linear or a clamp."""
    roots = _roots(graph)
    rebuilt: dict[Node, Node] = {}

    def change(old: Node, new: Node) -> Node:
        root = roots.get(old)
        if (
            root is not None
            and old.dtype == torch.float32
            and any(user is None or roots.get(user) is not root for user in graph.users[old])
        ):
            lone = root in old.inputs and all(n is root or not n.inputs for n in old.inputs)
            if not (lone and old.label in ("add", "sub", "mul", "Clamp")) and not isinstance(old, Chain):
                new = _as_chain(old, root, rebuilt[root])
        rebuilt[old] = new
        return new

    return substitute(graph, change)


def name_activations(graph: Graph) -> Graph:
    """Recognizes activations that a model spells out, by their values rather than their spelling."""
    roots = _roots(graph)
    far = torch.logspace(-3, 9, 100, dtype=torch.float32)
    probes = torch.cat([torch.linspace(-8, 8, 1001), far, -far])
    rebuilt: dict[Node, Node] = {}

    def change(old: Node, new: Node) -> Node:
        root = roots.get(old)
        if (
            root is not None
            and old.label in ("mul", "div", "Clamp")
            and any(n in roots and n is not root for n in old.inputs)
        ):
            chain = _as_chain(old, root, root)
            if all(step.label in _SMOOTH for step in chain.body.nodes if step.inputs):
                values = chain.eval(probes)
                for kind in _ACTIVATIONS:
                    candidate = ops.Unary(kind, rebuilt[root], source=old.source)
                    if torch.allclose(values, candidate.eval(probes), rtol=1e-6, atol=1e-6):
                        new = candidate
        rebuilt[old] = new
        return new

    return substitute(graph, change)
