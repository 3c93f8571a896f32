"""Encodes one partition as a call to the XNNPACK delegate."""

from dataclasses import replace
from typing import Any

import torch

from lowerdeck import ops
from lowerdeck.errors import UnsupportedError
from lowerdeck.formats import writer, xnnpack
from lowerdeck.formats.schema import Table
from lowerdeck.formats.xnnpack import NO_ID, SCHEMA
from lowerdeck.ir.data import TensorData
from lowerdeck.ir.size import upper
from lowerdeck.lowering.partition import Partition
from lowerdeck.lowering.placement import CONSTANT, REFERENCE, Value, assemble
from lowerdeck.ops import UNBOUNDED
from lowerdeck.pte.method import DelegateCall
from lowerdeck.targets.xnnpack.values import reshaped

# The runtime's load time grows with the square of a graph's size.
MOST_NODES = 1300
_IS_INPUT, _IS_OUTPUT = 1, 2
_GRAPH_OFFSET = 32


def _merge_reshapes(value: Value) -> Value:
    if value.op == "XNNStaticReshape" and (inner := value.operands()[0]).op == value.op:
        return reshaped(inner.operands()[0], value.shape)
    return value


def encode(partition: Partition) -> DelegateCall:
    assembly = assemble(partition.fragments, partition.outputs, _merge_reshapes)
    values, externals = assembly.values, dict.fromkeys(assembly.inputs.values(), _IS_INPUT)
    for value in assembly.outputs:
        if value in externals or value.op == CONSTANT:
            attributes = {"quant": value.attributes["quant"]}
            values.append(value := replace(value, op="XNNCopy", inputs=(value,), attributes=attributes))
        externals[value] = _IS_OUTPUT
    # XNNPACK writes argmax pooling's maxima even if nobody reads them, and then crashes unless they are outputs.
    maxima = {value: replace(value) for value in values if value.op == "XNNArgMaxPooling2d"}
    outputs = [*partition.outputs, *(ops.Input("", value.shape, torch.float32) for value in maxima)]
    if len(externals) + len(maxima) > xnnpack.MOST_EXTERNALS:
        raise UnsupportedError(f"an XNNPACK delegate takes at most {xnnpack.MOST_EXTERNALS:,} inputs and outputs")
    encoder = _Encoder(externals | dict.fromkeys(maxima.values(), _IS_OUTPUT), maxima)
    for value in values:
        encoder.add(value)
    graph = writer.write(SCHEMA, encoder.table())
    end = writer.aligned(_GRAPH_OFFSET + len(graph))
    header = xnnpack.HEADER.pack(xnnpack.HEADER_MAGIC, xnnpack.HEADER.size, _GRAPH_OFFSET, len(graph), end, 0)
    payload = (header.ljust(_GRAPH_OFFSET, b"\0") + graph).ljust(end, b"\0")
    return DelegateCall(xnnpack.BACKEND_ID, payload, list(assembly.inputs), outputs, list(encoder.constants))


class _Encoder:
    def __init__(self, externals: dict[Value, int], maxima: dict[Value, Value]) -> None:
        self.maxima = maxima
        self.externals = {value: (position, flag) for position, (value, flag) in enumerate(externals.items())}
        self.ids: dict[Value | None, int] = {None: NO_ID}
        self.values: list[Table] = []
        self.nodes: list[Table] = []
        self.constants: dict[TensorData, int] = {}

    def constant_index(self, item: Any) -> Any:
        """Constants are named data: the runtime frees the blob itself while it still needs some of them."""
        return self.constants.setdefault(item, len(self.constants) + 1) if isinstance(item, TensorData) else item

    def define(self, value: Value) -> int:
        position, flags = self.externals.get(value, (NO_ID, 0))
        tensor = {
            "datatype": value.dtype,
            "num_dims": len(value.shape),
            "dims": [upper(size) for size in value.shape],
            "constant_buffer_idx": self.constant_index(value.attributes.get("data")),
            "external_id": position,
            "flags": flags,
            "id_out": len(self.values),
        }
        entry: tuple[str, Table] = "XNNTensorValue", tensor
        if quant := value.attributes["quant"]:
            parameters = quant[0], {name: self.constant_index(item) for name, item in quant[1]}
            entry = "XNNQuantizedTensorValue", {"tensor_value": tensor, "quant_params": parameters}
        self.values.append({"xvalue_union": entry})
        return len(self.values) - 1

    def add(self, value: Value) -> None:
        self.ids[value] = self.define(value)
        if value.op in (REFERENCE, CONSTANT):
            return
        fields = {name: item for name, item in value.attributes.items() if name not in ("quant", "bounds")}
        layout = SCHEMA.tables[SCHEMA.union_members["XNodeUnion"][value.op][1]]
        operands = [name for name in layout if name.endswith("_id") and not name.startswith("output")]
        fields |= {name: self.ids[operand] for name, operand in zip(operands, value.inputs)}
        if "output_id" in layout:
            fields["output_id"] = self.ids[value]
        else:
            fields |= {"output_index_id": self.ids[value], "output_value_id": self.define(self.maxima[value])}
        node: Table = {"xnode_union": (value.op, fields), "debug_handle": len(self.nodes)}
        if (bounds := value.attributes.get("bounds", UNBOUNDED)) != UNBOUNDED:
            node["output_min_max"] = {"output_min": bounds[0], "output_max": bounds[1]}
        self.nodes.append(node)

    def table(self) -> Table:
        named = [{"offset": xnnpack.NAMED_OFFSET, "size": len(data), "named_key": data.key} for data in self.constants]
        return {
            "version": "0",
            "xnodes": self.nodes,
            "xvalues": self.values,
            "num_externs": len(self.externals),
            "constant_data": [{}, *named],
        }
