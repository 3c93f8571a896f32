"""Writes a TOSA graph as 0.80 or 1.0. All differences of encoding between the two live here."""

import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lowerdeck.errors import InputError
from lowerdeck.formats import tosa, writer
from lowerdeck.formats.reader import DamagedFile
from lowerdeck.formats.schema import Table
from lowerdeck.formats.signature import Metadata
from lowerdeck.formats.tosa import Operator, Tensor, TosaGraph
from lowerdeck.formats.tosa_schema import ATTRIBUTE_TABLES_0_80, NUMPY_NAMES, OPERANDS_1_0, SCHEMAS, V0_80, V1_0


def pack(values: Any, dtype: str) -> bytes:
    """Little-endian element data; int48 takes six bytes."""
    with np.errstate(over="ignore"):
        array = np.asarray(values).astype(np.dtype(NUMPY_NAMES.get(dtype, "int64")).newbyteorder("<"))
    if dtype == "INT48":
        return array.reshape(-1, 1).view(np.uint8)[:, :6].tobytes()
    return array.tobytes()


def encode(graph: TosaGraph, version: str, metadata: Metadata | None = None) -> memoryview:
    weights = sum(len(tensor.data) for tensor in graph.tensors.values() if tensor.data is not None)
    capacity = weights + 1024 * len(graph.operators) + (1 << 20)
    tosa.require_room(capacity)
    block = _Block1(graph).table() if version == "1.0" else _block_0_80(graph)
    major, minor = map(int, version.split("."))
    root = {
        "version": {"_major": major, "_minor": minor, "_patch": 0, "_draft": False},
        "regions": [{"name": "main", "blocks": [block]}],
    }
    header = b""
    if metadata:
        record = metadata.encode()
        header = tosa.METADATA_HEADER.pack(tosa.METADATA_MAGIC, len(record)) + record
    return writer.write(SCHEMAS[version], root, header, capacity)


def _operator(op: str, attribute: tuple[str, Table] | None, inputs: Sequence[str], outputs: Sequence[str]) -> Table:
    return {"op": op, "attribute": attribute, "inputs": inputs, "outputs": outputs}


def _block(graph: TosaGraph, tensors: dict[str, Tensor], operators: list[Table]) -> Table:
    return {
        "name": "main",
        "tensors": [{"name": n, "shape": t.shape, "type": t.dtype, "data": t.data} for n, t in tensors.items()],
        "operators": operators,
        "inputs": graph.inputs,
        "outputs": graph.outputs,
    }


def _accumulator(input_dtype: str, op: str) -> str:
    if input_dtype.startswith("FP"):
        return "FP32"
    return "INT48" if input_dtype == "INT16" and op != "AVG_POOL2D" else "INT32"


class _Block1:
    def __init__(self, graph: TosaGraph) -> None:
        self.graph = graph
        self.tensors = dict(graph.tensors)
        self.shapes: list[Table] = []
        self.operators: list[Table] = []
        self.parameters: dict[tuple[str, Any], str] = {}

    def table(self) -> Table:
        for operator in self.graph.operators:
            self.add(operator)
        return _block(self.graph, self.tensors, self.operators) | {"shapes": self.shapes}

    def add(self, operator: Operator) -> None:
        op, given = operator.op, dict(operator.attributes)
        dtypes = [self.tensors[name].dtype for name in operator.inputs]
        operand_types = dict(zip(("first", "second"), dtypes))
        operand_types["output"] = self.tensors[operator.outputs[0]].dtype
        operand_types["multiplier"] = "INT32" if given.get("scale32") else "INT16"
        operands = [
            self.parameter(given.get(name, 0), operand_types.get(kind, kind))
            for name, kind in OPERANDS_1_0.get(op, {}).items()
        ]
        if op == "CLAMP":
            given = {name: pack(given[name], dtypes[0]) for name in ("min_val", "max_val")}
        given["nan_mode"] = "PROPAGATE"
        given["rounding_mode"] = "DOUBLE_ROUND" if given.get("double_round") else "SINGLE_ROUND"
        given["acc_type"] = _accumulator(dtypes[0], op) if dtypes else None
        attribute = {name: given.get(name) for name in V1_0.tables.get(op, ())}
        self.operators.append(_operator(op, (op, attribute), [*operator.inputs, *operands], operator.outputs))

    def parameter(self, value: Any, dtype: str) -> str:
        values = tuple(value) if isinstance(value, Sequence) else (value,)
        if (dtype, values) not in self.parameters:
            name = self.parameters[dtype, values] = f"parameter:{len(self.parameters)}"
            if dtype == "SHAPE":
                self.shapes.append({"name": name, "rank": len(values), "data": pack(values, dtype)})
            else:
                self.tensors[name] = Tensor((len(values),), dtype, pack(values, dtype))
            op = "CONST_SHAPE" if dtype == "SHAPE" else "CONST"
            self.operators.append(_operator(op, (op, {}), [], [name]))
        return self.parameters[dtype, values]


# Values that 0.80 stores twice over, in an integer field and a float32 field.
_SPLIT_FIELDS = {
    "min_val": ("min_int", "min_fp"),
    "max_val": ("max_int", "max_fp"),
    "pad_const": ("pad_const_int", "pad_const_fp"),
}


def _block_0_80(graph: TosaGraph) -> Table:
    operators = []
    for operator in graph.operators:
        attribute = None
        if table := ATTRIBUTE_TABLES_0_80.get(operator.op):
            given, output = dict(operator.attributes), graph.tensors[operator.outputs[0]]
            is_float = output.dtype.startswith("FP")
            for name, (integer_field, float_field) in _SPLIT_FIELDS.items():
                if name in given:
                    given[integer_field] = 0 if is_float else int(given[name])
                    given[float_field] = pack(given[name] if is_float else 0, "FP32")
            given["output_shape"] = output.shape
            given["accum_dtype"] = _accumulator(output.dtype, "AVG_POOL2D")
            attribute = table, {name: given.get(name) for name in V0_80.tables[table]}
        operators.append(_operator(operator.op, attribute, operator.inputs, operator.outputs))
    return _block(graph, graph.tensors, operators)


def as_1_0(file: tosa.TosaFile) -> memoryview:
    """A decoded 0.80 file, encoded as 1.0 for Arm's reference model, which no longer reads 0.80."""
    graph = file.graph
    foreign = {o.op for o in graph.operators if o.op not in V1_0.enums["Op"].codes}
    foreign |= {o.op for o in graph.operators if o.op in ("COND_IF", "WHILE_LOOP", "CUSTOM", "FFT2D")}
    foreign |= {t.dtype for t in graph.tensors.values() if t.dtype not in V1_0.enums["DType"].codes}
    if foreign:
        raise InputError(f"lowerdeck cannot run TOSA 0.80 files that use {', '.join(sorted(foreign))}")
    try:
        operators = [replace(o, attributes=_joined(o, graph.tensors[o.outputs[0]].dtype)) for o in graph.operators]
        return encode(replace(graph, operators=operators), "1.0")
    except (KeyError, IndexError, TypeError, ValueError, struct.error) as error:
        raise DamagedFile("an operator's parameters are incomplete") from error


def _joined(operator: Operator, dtype: str) -> Table:
    attributes = dict(operator.attributes)
    for name, (integer_field, float_field) in _SPLIT_FIELDS.items():
        if integer_field in attributes:
            attributes[name] = attributes[integer_field]
            if dtype.startswith("FP"):
                (attributes[name],) = struct.unpack_from("<f", attributes[float_field])
    return attributes
