"""Writes methods as a .pte file. Each distinct constant is stored once, for kernels and delegates alike."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lowerdeck import ops
from lowerdeck.formats import pte, writer
from lowerdeck.formats.schema import Table
from lowerdeck.formats.signature import Metadata
from lowerdeck.formats.writer import Data, aligned
from lowerdeck.ir.data import TensorData
from lowerdeck.ir.node import Node, dtype_name
from lowerdeck.ir.size import Size, is_static, upper
from lowerdeck.pte.memory import OVERREAD, plan, size_in_bytes
from lowerdeck.pte.method import DelegateCall, Method

_SEGMENT_ALIGNMENT = 128
# The runtime shares these two arenas between methods when asked to (`share_memory_arenas`).
_ACTIVATIONS, _STATE = 1, 2


def stored_data(node: Node) -> TensorData:
    value = node.eval()
    return TensorData(node.quant.quantize(value) if node.quant else value)


class _Shared:
    """What all methods of a file have in common."""

    def __init__(self) -> None:
        self.constants: dict[TensorData, int] = {}
        self.named: dict[TensorData, None] = {}
        self.payloads: dict[bytes, int] = {}
        self.states: dict[str, tuple[int, int, TensorData]] = {}
        self.state_bytes = 0

    def state(self, node: ops.State) -> tuple[int, int]:
        """Its offset in the state arena, and the index of its initial value."""
        if node.name not in self.states:
            self.states[node.name] = self.state_bytes, len(self.states) + 1, stored_data(node)
            self.state_bytes += aligned(size_in_bytes(node))
        return self.states[node.name][:2]


class _Plan:
    def __init__(self, method: Method, shared: _Shared) -> None:
        self.method = method
        self.shared = shared
        self.arena = plan(method)
        self.values: list[Table] = []
        self.indices: dict[Any, int] = {}
        self.instructions: list[Table] = []
        self.operators: dict[str, int] = {}
        self.delegates: list[Table] = []

    def add(self, kind: str, fields: Table) -> int:
        self.values.append({"val": (kind, fields)})
        return len(self.values) - 1

    def tensor(self, node: Node, channels_last: bool = False) -> int:
        sizes = [upper(size) for size in node.shape]
        fields: Table = {
            "scalar_type": dtype_name(node.stored_dtype),
            "sizes": [sizes[axis] for axis in (0, 3, 1, 2)] if channels_last else sizes,
            "dim_order": (0, 2, 3, 1) if channels_last else range(node.rank),
            "shape_dynamism": "STATIC" if is_static(node.shape) else "DYNAMIC_BOUND",
        }
        if isinstance(node, ops.State):
            offset, fields["data_buffer_idx"] = self.shared.state(node)
            fields["allocation_info"] = _allocation(_STATE, offset)
            fields["extra_tensor_info"] = {"fully_qualified_name": node.name.removeprefix("state:")}
        elif isinstance(node, ops.Const | ops.Weights):
            constants = self.shared.constants
            fields["data_buffer_idx"] = constants.setdefault(stored_data(node), len(constants) + 1)
        elif node in self.arena.offsets:
            fields["allocation_info"] = _allocation(_ACTIVATIONS, self.arena.offsets[node])
        return self.add("Tensor", fields)

    def index(self, value: Any) -> int:
        value = self.method.aliases.get(value, value) if isinstance(value, Node) else value
        key = (
            value
            if isinstance(value, Node)
            else (type(value), value if isinstance(value, tuple | Size) else repr(value))
        )
        if key not in self.indices:
            self.indices[key] = self.define(value)
        return self.indices[key]

    def define(self, value: Any) -> int:
        match value:
            case Node():
                return self.tensor(value)
            case Size(kind="axis", args=(name, axis)):
                measured = next(node for node in self.method.inputs if node.label == name)
                return self.computed_size("aten::sym_size.int", measured, axis)
            case Size():
                return self.computed_size(f"executorch_prim::{value.kind}.Scalar", *value.args)
            case tuple():
                return self.add("IntList", {"items": [self.index(item) for item in value]})
            case None:
                return self.add("Null", {})
        kind = {bool: "Bool", int: "Int", float: "Double", str: "String"}[type(value)]
        return self.add(kind, {f"{kind.lower()}_val": value})

    def argument(self, value: Any, optional_items: bool) -> int:
        if isinstance(value, tuple) and any(isinstance(item, Node) for item in value):
            items = [-1 if item is None else self.index(item) for item in value]
            return self.add("OptionalTensorList" if optional_items else "TensorList", {"items": items})
        return self.index(value)

    def computed_size(self, kernel: str, *operands: Any) -> int:
        result = self.add("Int", {})
        self.call_kernel(kernel, [*map(self.index, operands), result])
        return result

    def call_kernel(self, name: str, arguments: list[int]) -> None:
        operator = self.operators.setdefault(name, len(self.operators))
        self.instructions.append({"instr_args": ("KernelCall", {"op_index": operator, "args": arguments})})

    def call_delegate(self, step: DelegateCall) -> None:
        self.shared.named |= dict.fromkeys(step.named_data)
        payload = self.shared.payloads.setdefault(step.payload, len(self.shared.payloads))
        arguments = [self.index(node) for node in (*step.inputs, *step.outputs)]
        call = {"delegate_index": len(self.delegates), "args": arguments}
        self.instructions.append({"instr_args": ("DelegateCall", call)})
        self.delegates.append({
            "id": step.backend,
            "processed": {"location": "SEGMENT", "index": _FIRST_PAYLOAD_SEGMENT + payload},
            "compile_specs": [{"key": key, "value": text.encode()} for key, text in step.compile_specs.items()],
        })  # fmt: skip

    def boundary(self, side: str, values: Any) -> list[int]:
        """A channels-last tensor is a second description of the NHWC tensor's own bytes."""
        return [
            self.tensor(value, True) if (side, position) in self.method.channels_last else self.index(value)
            for position, value in enumerate(values)
        ]

    def table(self, name: str) -> Table:
        inputs = self.boundary("input", self.method.inputs)
        for step in self.method.steps:
            if isinstance(step, DelegateCall):
                self.call_delegate(step)
                continue
            arguments = [self.argument(value, "index_put" in step.name) for value in step.arguments]
            outputs = [self.index(node) for node in step.outputs]
            # A call ends with what the kernel returns: its outputs again, or the tensor it changed.
            returned = self.add("TensorList", {"items": outputs}) if len(outputs) > 1 else (outputs or arguments)[0]
            self.call_kernel(step.name, [*arguments, *outputs, returned])
        outputs = self.boundary("output", self.method.outputs)
        return {
            "name": name,
            "values": self.values,
            "inputs": inputs,
            "outputs": outputs,
            "chains": [{"inputs": inputs, "outputs": outputs, "instructions": self.instructions}],
            "operators": [dict(zip(("name", "overload"), key.partition(".")[::2])) for key in self.operators],
            "delegates": self.delegates,
            "non_const_buffer_sizes": [0, self.arena.size],
        }


def _allocation(memory_id: int, offset: int) -> Table:
    return {"memory_id": memory_id, "memory_offset_low": offset & 0xFFFFFFFF, "memory_offset_high": offset >> 32}


_CONSTANT_SEGMENT, _STATE_SEGMENT, _METADATA_SEGMENT, _FIRST_PAYLOAD_SEGMENT = range(4)


class _Segments:
    def __init__(self) -> None:
        self.placed: dict[Data, int] = {}
        self.copies: list[tuple[int, Data]] = []
        self.tables: list[Table] = []
        self.end = 0

    def add(self, contents: Sequence[Data], exact: bool = False) -> list[int]:
        """One segment. Returns where in it each item lies; a lone item may lie in an earlier segment."""
        start = self.placed.get(contents[0]) if len(contents) == 1 and not exact else None
        if start is not None:
            self.tables.append({"offset": start, "size": len(contents[0]) + OVERREAD})
            return [0]
        start = self.end = aligned(self.end, _SEGMENT_ALIGNMENT)
        offsets: dict[Data, int] = {}
        for data in dict.fromkeys(contents):
            offsets[data] = self.end - start
            self.placed.setdefault(data, self.end)
            self.copies.append((self.end, data))
            self.end = aligned(self.end + len(data) + OVERREAD, _SEGMENT_ALIGNMENT if len(data) > 4096 else 16)
        self.tables.append({"offset": start, "size": len(contents[0]) if exact else self.end - start})
        return [offsets[data] for data in contents]


def write_pte(methods: Mapping[str, Method], metadata: Metadata | None) -> memoryview:
    shared = _Shared()
    plans = [_Plan(method, shared).table(name) for name, method in methods.items()]
    if shared.states:
        for table in plans:
            table["non_const_buffer_sizes"].append(shared.state_bytes + OVERREAD)
    segments = _Segments()
    constant_offsets = segments.add(list(shared.constants))
    state_offsets = segments.add([data for _, _, data in shared.states.values()])
    for blob in (metadata.encode() if metadata else b"", *shared.payloads):
        segments.add([blob], exact=True)
    named = [{"key": pte.METADATA_KEY, "segment_index": _METADATA_SEGMENT}] if metadata else []
    for data in shared.named:
        named.append({"key": data.key, "segment_index": len(segments.tables)})
        segments.add([data])
    program = {
        "execution_plan": plans,
        "segments": segments.tables,
        # Index 0 is reserved, to mean a tensor without data.
        "constant_segment": {"segment_index": _CONSTANT_SEGMENT, "offsets": [0, *constant_offsets]},
        "mutable_data_segments": [{"segment_index": _STATE_SEGMENT, "offsets": [0, *state_offsets]}],
        "named_data": named,
    }
    head = writer.write(pte.SCHEMA, program, bytes(pte.HEADER.size))
    base = aligned(len(head), _SEGMENT_ALIGNMENT)
    pte.HEADER.pack_into(head, 8, pte.HEADER_MAGIC, pte.HEADER.size, len(head), base, segments.end)
    file = np.zeros(base + segments.end, np.uint8).data
    file[: len(head)] = head
    for offset, contents in segments.copies:
        writer.put(file[base + offset : base + offset + len(contents)], contents)
    return file
