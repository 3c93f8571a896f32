"""The payload of ExecuTorch's Ethos-U delegate: named blocks around Vela's output."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from lowerdeck.formats.reader import DamagedFile, span

BACKEND_ID = "EthosUBackend"
_BLOCK = struct.Struct("<16sIB11x")  # name, unpadded length, whether the data is a named-data key
_PORT = struct.Struct("<9i")


class Port(NamedTuple):
    """Where the runtime copies one input to, or one output from."""

    shape: tuple[int, ...]
    element_size: int
    offset: int
    region: int


def _ports(ports: Sequence[Port]) -> bytes:
    rows = (_PORT.pack(*(1,) * (6 - len(p.shape)), *p.shape, p.element_size, p.offset, p.region) for p in ports)
    return struct.pack("<i", len(ports)) + b"".join(rows)


def encode(
    commands: bytes, weights: bytes, scratch_size: int, inputs: Sequence[Port], outputs: Sequence[Port]
) -> bytes:
    blocks = {
        b"vela_bin_stream": b"",
        b"cmd_data": commands,
        b"weight_data": weights,
        b"scratch_size": struct.pack("<I", scratch_size),
        b"inputs": _ports(inputs),
        b"outputs": _ports(outputs),
        b"vela_end_stream": b"",
    }
    return b"".join(_BLOCK.pack(name, len(data), 0) + data + bytes(-len(data) % 16) for name, data in blocks.items())


def decode(payload: memoryview) -> dict[str, memoryview]:
    blocks: dict[str, memoryview] = {}
    at = 0
    while "vela_end_stream" not in blocks:
        padded_name, length, _ = _BLOCK.unpack(span(payload, at, _BLOCK.size))
        name = padded_name.rstrip(b"\0").decode("latin-1")
        if name in blocks or len(blocks) > 16:
            raise DamagedFile("the Ethos-U payload has no end")
        blocks[name] = span(payload, at + _BLOCK.size, length)
        at += _BLOCK.size + length + -length % 16
    return blocks
