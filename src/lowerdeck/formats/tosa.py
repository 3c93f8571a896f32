"""One form for TOSA graphs of either version, and its reader."""

import struct
from dataclasses import dataclass, field
from typing import Any

from lowerdeck.errors import InputError, UnsupportedError
from lowerdeck.formats import reader
from lowerdeck.formats.schema import Schema, Table
from lowerdeck.formats.signature import Metadata
from lowerdeck.formats.tosa_schema import SCHEMAS

METADATA_HEADER = struct.Struct("<4sI")  # magic, length of the JSON that follows
METADATA_MAGIC = b"LDM1"
MOST_BYTES = 2**31 - 1  # FlatBuffer offsets are 32-bit and signed

_VERSION_ONLY = Schema(
    b"TOSA", "Root", {"Root": "version:Version", "Version": "major:i32=-1 minor:i32=-1"}, unions={}, enums={}
)


@dataclass
class Tensor:
    shape: tuple[int, ...]
    dtype: str
    data: Any = None


@dataclass
class Operator:
    """Parameters that either version keeps as attributes are in `attributes`, mostly under 0.80's names."""

    op: str
    inputs: list[str]
    outputs: list[str]
    attributes: Table


@dataclass
class TosaGraph:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    operators: list[Operator] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class TosaFile:
    version: str
    graph: TosaGraph
    """The main block. In a 1.0 file, parameters that are operands stay operands."""
    metadata: Metadata | None


def require_room(size: int) -> None:
    if size > MOST_BYTES:
        raise UnsupportedError(
            f"the model needs at least {size:,} bytes, and a TOSA graph ends at 2 GB. "
            "Quantize it further, split it, or use the xnnpack target."
        )


def decode(data: memoryview) -> TosaFile:
    stated = reader.read(_VERSION_ONLY, data)["version"]
    if stated is None:
        raise reader.DamagedFile("it states no TOSA version")
    version = f"{stated['major']}.{stated['minor']}"
    if version != "0.80" and stated["major"] != 1:
        raise InputError(f"the file is TOSA {version}; lowerdeck reads 0.80 and 1.x")
    regions = reader.read(SCHEMAS["0.80" if version == "0.80" else "1.0"], data)["regions"]
    blocks = [block for region in regions for block in region["blocks"]]
    if not blocks:
        raise reader.DamagedFile("it has no graph")
    block = next((block for block in blocks if block["name"] == "main"), blocks[0])
    tensors = {t["name"]: Tensor(tuple(t["shape"]), t["type"], t["data"] or None) for t in block["tensors"]}
    tensors |= {s["name"]: Tensor((s["rank"],), "SHAPE", s["data"]) for s in block.get("shapes", ())}
    operators = [Operator(o["op"], o["inputs"], o["outputs"], o["attribute"][1]) for o in block["operators"]]
    graph = TosaGraph(tensors, operators, block["inputs"], block["outputs"])
    if not tensors.keys() >= {*graph.inputs, *graph.outputs, *(n for o in operators for n in o.inputs + o.outputs)}:
        raise reader.DamagedFile("an operator names a tensor that is not there")
    return TosaFile(version, graph, _metadata(data))


def _metadata(data: memoryview) -> Metadata | None:
    if data[8:12] != METADATA_MAGIC:
        return None
    _, length = METADATA_HEADER.unpack(reader.span(data, 8, METADATA_HEADER.size))
    return Metadata.decode(reader.span(data, 8 + METADATA_HEADER.size, length))
