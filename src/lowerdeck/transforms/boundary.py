"""The form in which a file takes its inputs and returns its outputs."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lowerdeck import ops
from lowerdeck.formats.signature import Signature, TensorSpec
from lowerdeck.ir.graph import Graph
from lowerdeck.ir.node import Node, dtype_name
from lowerdeck.ir.quant import Quant
from lowerdeck.ir.rewrite import substitute
from lowerdeck.ir.size import is_static

_TO_NHWC, _TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)


def with_layouts(
    graph: Graph, signature: Signature, keep_memory_format: bool, nhwc_inputs: bool
) -> tuple[Graph, Signature]:
    """Makes the graph's inputs and outputs NHWC where their memory is, so that transposes can cancel."""

    def laid_out(spec: TensorSpec, node: Node, may_be_nhwc: bool = False) -> TensorSpec:
        if may_be_nhwc and node.rank == 4 and is_static(node.shape) and not spec.mutated:
            return replace(spec, layout="nhwc", shape=tuple(spec.shape[axis] for axis in _TO_NHWC))
        return spec if keep_memory_format and is_static(node.shape) else replace(spec, layout="contiguous")

    inputs = [laid_out(spec, node, nhwc_inputs) for spec, node in zip(signature.inputs, graph.inputs)]
    outputs = [laid_out(spec, node) for spec, node in zip(signature.outputs, graph.outputs)]
    physical = {
        node: node.replace(sizes=tuple(node.shape[axis] for axis in _TO_NHWC))
        for spec, node in zip(inputs, graph.inputs)
        if spec.layout != "contiguous"
    }
    rebuilt = substitute(
        graph, lambda old, new: ops.Transpose(physical[old], _TO_NCHW, source=old.source) if old in physical else new
    )
    results = [
        node if spec.layout == "contiguous" else ops.Transpose(node, _TO_NHWC, source=node.source)
        for spec, node in zip(outputs, rebuilt.outputs)
    ]
    graph = replace(rebuilt, inputs=[physical.get(node, node) for node in graph.inputs], outputs=results)
    return graph, replace(signature, inputs=inputs, outputs=outputs)


def in_graph_order(specs: Sequence[TensorSpec], tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x if spec.layout == "contiguous" else x.permute(_TO_NHWC) for spec, x in zip(specs, tensors)]


def in_torch_order(specs: Sequence[TensorSpec], tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x if spec.layout == "contiguous" else x.permute(_TO_NCHW) for spec, x in zip(specs, tensors)]


def stored_as(spec: TensorSpec, node: Node) -> TensorSpec:
    scale, zero_point = (node.quant.scale, node.quant.zero_point) if node.quant else (None, None)
    return replace(spec, dtype=dtype_name(node.stored_dtype), scale=scale, zero_point=zero_point)


def with_quantized_io(graph: Graph, signature: Signature) -> tuple[Graph, Signature]:
    """Drops the conversions at both ends of a quantized graph."""
    codes: dict[Node, Node] = {}
    inputs = []
    for node, spec in zip(graph.inputs, signature.inputs):
        widened = user if isinstance(user := graph.sole_user(node), ops.Cast) and user.is_float else node
        users = graph.users[widened]
        grids = [user.quant for user in users if isinstance(user, ops.Requantize) and user.quant]
        if node.is_float and len(grids) == len(users) and not spec.mutated:
            finest = max(grids, key=lambda grid: grid.bits, default=Quant(1.0))
            codes[widened] = node = node.replace(element=torch.float32, quant=finest)
        inputs.append(node)
    graph = substitute(graph, lambda old, new: codes.get(old, new))

    def undone(node: Node) -> Node:
        real = node.x if isinstance(node, ops.Cast) and node.is_float else node
        return real.x if isinstance(real, ops.Requantize) and real.x.quant and not real.quant else node

    graph = replace(graph, inputs=inputs, outputs=[undone(node) for node in graph.outputs])
    return graph, replace(
        signature,
        inputs=[*map(stored_as, signature.inputs, graph.inputs)],
        outputs=[*map(stored_as, signature.outputs, graph.outputs)],
    )
