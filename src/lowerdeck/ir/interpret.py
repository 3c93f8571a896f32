"""Runs a graph on PyTorch's kernels: for constant folding, calibration and finding where results diverge."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from lowerdeck.ir.graph import Graph
from lowerdeck.ir.node import Node
from lowerdeck.ir.size import input_shapes

Observer = Callable[[Node, Tensor], Tensor | None]
"""Sees each node's value, and may return another to use in its place."""


def compute(node: Node, values: Mapping[Node, Tensor]) -> Tensor:
    """The node's value before any rounding to its grid. Half precision is computed in float32."""
    if node.dtype == torch.float16 and not node.keeps_values:
        values = {n: values[n].float() if n.dtype == torch.float16 else values[n] for n in node.inputs}
    result = node.eval(*node.operands(values).values())
    return result if result.dtype == node.dtype else result.to(node.dtype)


def evaluate(node: Node, values: Mapping[Node, Tensor]) -> Tensor:
    result = compute(node, values)
    return node.quant.snap(result) if node.quant else result


def bind_shapes(graph: Graph, inputs: Sequence[Tensor]) -> None:
    input_shapes.set({node.label: tuple(value.shape) for node, value in zip(graph.inputs, inputs)})


def interpret(graph: Graph, inputs: Sequence[Tensor], observe: Observer | None = None) -> list[Tensor]:
    """The graph's results: its outputs, then its updates."""
    bind_shapes(graph, inputs)
    given = dict(zip(graph.inputs, inputs, strict=True))
    values: dict[Node, Tensor] = {}
    for node in graph.nodes:
        value = given[node] if node in given else evaluate(node, values)
        if observe and (replacement := observe(node, value)) is not None:
            value = replacement
        values[node] = value
        for operand in node.inputs:
            if graph.users[operand][-1] is node:
                values.pop(operand, None)
    return [values[node] for node in graph.results]
