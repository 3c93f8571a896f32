"""Encodes tables as a FlatBuffer, copying each weight once: straight to its place in the file."""

import struct
from typing import Any, Protocol

import flatbuffers
from flatbuffers import number_types as numbers

from lowerdeck.formats.schema import Schema, Table

ALIGNMENT = 16

_FLAGS = {
    "?": numbers.BoolFlags, "b": numbers.Int8Flags, "B": numbers.Uint8Flags, "h": numbers.Int16Flags,
    "H": numbers.Uint16Flags, "i": numbers.Int32Flags, "I": numbers.Uint32Flags, "q": numbers.Int64Flags,
    "Q": numbers.Uint64Flags, "f": numbers.Float32Flags, "d": numbers.Float64Flags,
}  # fmt: skip


class Deferred(Protocol):
    """Bytes that are produced only when their destination exists."""

    def __len__(self) -> int: ...

    def write_into(self, destination: memoryview) -> None: ...


Data = bytes | memoryview | Deferred


def put(destination: memoryview, data: Data) -> None:
    if isinstance(data, bytes | memoryview):
        destination[:] = data
    else:
        data.write_into(destination)


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def write(schema: Schema, root: Table, header: bytes = b"", capacity: int = 1 << 16) -> memoryview:
    """`header` lands at byte 8, after the identifier, where FlatBuffer readers never look."""
    writer = _Writer(schema, capacity)
    offset = writer.table(schema.root, root)
    builder = writer.builder
    header += bytes(-len(header) % 8)
    builder.Prep(ALIGNMENT, len(header) + 8)
    writer.place(header)
    builder.minalign = 4
    builder.Finish(offset, schema.identifier)
    return memoryview(builder.Bytes)[builder.Head() :]


class _Writer:
    def __init__(self, schema: Schema, capacity: int) -> None:
        self.schema = schema
        self.builder = flatbuffers.Builder(capacity)
        self.shared: dict[tuple[str, bytes], int] = {}

    def place(self, data: Data) -> None:
        builder = self.builder
        builder.head -= len(data)
        with memoryview(builder.Bytes) as view:
            put(view[builder.head : builder.head + len(data)], data)

    def table(self, name: str, values: Table) -> int:
        schema, builder = self.schema, self.builder
        fields = schema.tables[name] if values else {}
        scalars: list[tuple[int, str, Any]] = []
        offsets: list[tuple[int, int]] = []
        for key, value in values.items():
            field = fields[key]
            if value is None:
                continue
            if field.vector:
                offsets.append((field.slot, self.vector(field.type, value)))
            elif code := schema.scalar(field.type):
                number = schema.enums[field.type].codes[value] if field.type in schema.enums else value
                if number != field.default or code in "fd":  # -0.0 equals the default
                    scalars.append((field.slot, code, number))
            elif field.type in schema.unions:
                member, table = schema.union_members[field.type][value[0]]
                scalars.append((field.slot - 1, "B", member))
                offsets.append((field.slot, self.table(table, value[1])))
            else:
                offsets.append((field.slot, self.referenced(field.type, value)))
        builder.StartObject(max([-1, *(entry[0] for entry in scalars), *(slot for slot, _ in offsets)]) + 1)
        for slot, offset in offsets:
            builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
        for slot, code, number in scalars:
            flags = _FLAGS[code]
            builder.Prep(flags.bytewidth, 0)
            builder.head -= flags.bytewidth
            flags.packer_type.pack_into(builder.Bytes, builder.head, number)
            builder.Slot(slot)
        return int(builder.EndObject())

    def referenced(self, kind: str, value: Any) -> int:
        if kind == "str":
            return int(self.builder.CreateSharedString(value))
        if kind == "bytes":
            return self.packed(value, 1, ALIGNMENT)
        return self.table(kind, value)

    def packed(self, data: Data, width: int, alignment: int) -> int:
        self.builder.StartVector(width, len(data) // width, alignment)
        self.place(data)
        return int(self.builder.EndVector())

    def vector(self, kind: str, items: Any) -> int:
        if code := self.schema.scalar(kind):
            key = code, struct.pack(f"<{len(items)}{code}", *items)
            if key not in self.shared:
                self.shared[key] = self.packed(key[1], struct.calcsize(code), struct.calcsize(code))
            return self.shared[key]
        offsets = [self.referenced(kind, item) for item in items]
        self.builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self.builder.PrependUOffsetTRelative(offset)
        return int(self.builder.EndVector())
