"""Decodes FlatBuffers that may be damaged, in time and memory bounded by the file's size."""

import struct
from typing import Any

from lowerdeck.errors import InputError
from lowerdeck.formats.schema import Field, Schema, Table


class DamagedFile(InputError):
    def __init__(self, detail: str) -> None:
        super().__init__(f"the file is damaged or truncated: {detail}")


def read(schema: Schema, data: memoryview) -> Table:
    reader = _Reader(schema, data)
    try:
        return reader.table(schema.root, reader.follow(0))
    except (struct.error, UnicodeDecodeError) as error:
        raise DamagedFile("a field lies outside it or is not text") from error


def span(data: memoryview, start: int, size: int) -> memoryview:
    if start < 0 or size < 0 or start + size > len(data):
        raise DamagedFile(f"it refers to byte {start + size:,} but has {len(data):,}")
    return data[start : start + size]


class _Reader:
    _MOST_ITEMS = 4_000_000

    def __init__(self, schema: Schema, data: memoryview) -> None:
        self.schema = schema
        self.data = data
        # Offsets may share a target, so a small file could otherwise expand without bound.
        self.budget = min(2 * len(data), self._MOST_ITEMS)
        self.strings: dict[int, str] = {}

    def spend(self, items: int) -> None:
        self.budget -= items
        if self.budget < 0:
            raise DamagedFile("it lists more entries than it can hold")

    def number(self, code: str, at: int) -> Any:
        if at < 0:
            raise DamagedFile("an offset points before its start")
        return struct.unpack_from("<" + code, self.data, at)[0]

    def follow(self, at: int) -> int:
        return int(at + self.number("I", at))

    def table(self, name: str, at: int) -> Table:
        self.spend(4)
        vtable = at - self.number("i", at)
        slots = (self.number("H", vtable) - 4) // 2
        offsets = struct.unpack_from(f"<{min(max(slots, 0), 32)}H", self.data, vtable + 4)
        decoded: Table = {}
        for field in self.schema.tables.get(name, {}).values():
            offset = offsets[field.slot] if field.slot < len(offsets) else 0
            if field.type in self.schema.unions:
                code = self.number("B", at + offsets[field.slot - 1]) if offset and offsets[field.slot - 1] else 0
                decoded[field.name] = self.union(field.type, code, at + offset)
            elif field.vector:
                decoded[field.name] = self.vector(field.type, self.follow(at + offset)) if offset else []
            else:
                decoded[field.name] = self.value(field, at + offset if offset else None)
        return decoded

    def union(self, union: str, code: int, at: int) -> tuple[str, Table]:
        members = self.schema.unions[union]
        if not 0 < code <= len(members):
            return (f"#{code}" if code else "", {})
        member, table = members[code - 1]
        return member, self.table(table, self.follow(at))

    def value(self, field: Field, at: int | None) -> Any:
        if code := self.schema.scalar(field.type):
            number = field.default if at is None else self.number(code, at)
            names = self.schema.enum_names.get(field.type)
            return number if names is None else names.get(number, f"#{number}")
        if at is None:
            return {"str": "", "bytes": self.data[:0]}.get(field.type)
        return self.referenced(field.type, self.follow(at))

    def referenced(self, kind: str, at: int) -> Any:
        if kind == "bytes":
            return span(self.data, at + 4, self.number("I", at))
        if kind != "str":
            return self.table(kind, at)
        if at not in self.strings:
            text = self.referenced("bytes", at)
            self.spend(len(text) // 16)
            self.strings[at] = str(text, "utf-8")
        return self.strings[at]

    def vector(self, kind: str, at: int) -> list[Any]:
        length = self.number("I", at)
        self.spend(length)
        if code := self.schema.scalar(kind):
            return list(struct.unpack_from(f"<{length}{code}", self.data, at + 4))
        return [self.referenced(kind, self.follow(at + 4 + 4 * index)) for index in range(length)]
