"""Our own statement of FlatBuffer layouts, from which one reader and one writer work."""

from dataclasses import dataclass
from typing import Any, NamedTuple

Table = dict[str, Any]
"""A decoded table. A union field holds (member name, table); an enum field holds its name."""

SCALARS = {
    "bool": "?", "i8": "b", "u8": "B", "i16": "h", "u16": "H",
    "i32": "i", "u32": "I", "i64": "q", "u64": "Q", "f32": "f", "f64": "d",
}  # fmt: skip


class Field(NamedTuple):
    name: str
    slot: int
    type: str
    vector: bool
    default: int


@dataclass(frozen=True)
class Enum:
    scalar: str
    codes: dict[str, int]

    @classmethod
    def counting(cls, scalar: str, names: str) -> "Enum":
        return cls(scalar, {name: code for code, name in enumerate(names.split())})


class Schema:
    """Tables are written "name:type name:[type] name:type=default", in slot order.

    "-" skips a slot, `bytes` is an aligned byte vector, and a union takes two slots. Unions are
    written "Member Member:Table", in code order from 1.
    """

    def __init__(
        self, identifier: bytes, root: str, tables: dict[str, str], unions: dict[str, str], enums: dict[str, Enum]
    ) -> None:
        self.identifier = identifier
        self.root = root
        self.enums = enums
        self.enum_names = {key: {code: name for name, code in e.codes.items()} for key, e in enums.items()}
        self.unions = {
            union: [(member.partition(":")[0], member.rpartition(":")[2]) for member in members.split()]
            for union, members in unions.items()
        }
        self.union_members = {
            union: {name: (code, table) for code, (name, table) in enumerate(members, 1)}
            for union, members in self.unions.items()
        }
        self.tables = {name: self._fields(layout) for name, layout in tables.items()}

    def _fields(self, layout: str) -> dict[str, Field]:
        fields, slot = {}, 0
        for entry in layout.split():
            if entry != "-":
                name, _, declared = entry.partition(":")
                kind, _, default = declared.partition("=")
                slot += kind in self.unions
                fields[name] = Field(name, slot, kind.strip("[]"), kind[0] == "[", int(default or 0))
            slot += 1
        return fields

    def scalar(self, kind: str) -> str | None:
        """The struct format of a scalar or enum type."""
        return SCALARS.get(self.enums[kind].scalar if kind in self.enums else kind)
