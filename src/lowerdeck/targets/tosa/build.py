"""Joins lowered nodes into one TOSA graph."""

from collections.abc import Sequence
from dataclasses import replace

from lowerdeck.errors import require
from lowerdeck.formats.tosa import Operator, Tensor, TosaGraph
from lowerdeck.ir.node import Node
from lowerdeck.ir.size import static
from lowerdeck.lowering.placement import CONSTANT, REFERENCE, Assembly, Lowerings, Value, assemble, touches_grid
from lowerdeck.targets.tosa.emitter import Emitter
from lowerdeck.targets.tosa.integer import integer
from lowerdeck.targets.tosa.lower import plain


def lower(t: Emitter, node: Node, quantized: Lowerings = integer, unquantized: Lowerings = plain) -> Value | Node:
    require(all(n.numel for n in (node, *node.inputs)), "TOSA has no empty tensors")
    return (quantized if touches_grid(node) else unquantized).lower(node, t)


def _is_plain_widening(value: Value) -> bool:
    return value.op == "RESCALE" and value.attributes["multiplier"] == (2**30,) and value.attributes["shift"] == (30,)


def _peephole(value: Value) -> Value:
    inner = value.inputs[0] if value.inputs else None
    if inner is None:
        return value
    if value.op == inner.op == "RESHAPE":
        source = inner.operands()[0]
        return source if source.shape == value.shape else replace(value, inputs=(source,))
    if (
        value.op == "RESCALE"
        and _is_plain_widening(inner)
        and inner.dtype == "INT16"
        and inner.operands()[0].dtype == "INT8"
    ):
        attributes = value.attributes | {"input_zp": inner.attributes["input_zp"]}
        return replace(value, inputs=inner.inputs, attributes=attributes)
    return value


def join(t: Emitter, fragments: dict[Node, Value], outputs: Sequence[Node]) -> Assembly:
    """An output that nothing here computes, such as an input or a constant, passes through as it is."""
    passed = {node: t[node] for node in outputs if node not in fragments}
    return assemble(fragments | passed, outputs, _peephole)


def tosa_graph(
    assembly: Assembly, inputs: Sequence[tuple[str, Value]], output_names: Sequence[str]
) -> tuple[TosaGraph, dict[str, Node | None]]:
    """The graph, and the node that each of its tensors came from."""
    graph = TosaGraph(inputs=[name for name, _ in inputs], outputs=list(output_names))
    names = {value: name for name, value in inputs}
    values = [value for value in assembly.values if value.op != REFERENCE]
    for name, value in zip(output_names, assembly.outputs):
        if value in names or value.op == CONSTANT:  # a tensor has one name
            values.append(value := replace(value, op="IDENTITY", inputs=(value,), attributes={}))
        names[value] = name
    for value in values:
        names.setdefault(value, f"t:{len(names)}")
        op, attributes = ("CONST", {}) if value.op == CONSTANT else (value.op, value.attributes)
        graph.operators.append(Operator(op, [names[x] for x in value.operands()], [names[value]], attributes))
    for value, name in names.items():
        graph.tensors[name] = Tensor(static(value.shape), value.dtype, value.attributes.get("data"))
    return graph, {name: value.node for value, name in names.items()}
