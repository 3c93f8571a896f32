"""The small languages of the options: shapes, byte counts and lists of numbers."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import click

from lowerdeck.errors import InputError
from lowerdeck.formats.signature import ITEM_BYTES
from lowerdeck.options import PRECISIONS, unknown

_DTYPE_ALIASES = {"float": "float32", "fp32": "float32", "fp16": "float16", "half": "float16", "long": "int64"}


@dataclass(frozen=True)
class InputShape:
    sizes: tuple[tuple[int, int], ...]
    """The least and the greatest size of each axis."""
    dtype: str | None = None

    @classmethod
    def fixed(cls, *sizes: int) -> "InputShape":
        return cls(tuple((size, size) for size in sizes))

    @property
    def largest(self) -> tuple[int, ...]:
        return tuple(most for _, most in self.sizes)


def input_shape(text: str) -> InputShape:
    shape, _, dtype = text.lower().partition(":")
    axes = re.split(r"\s*[x\u00d7,]\s*|\s+", shape.strip("[](), "))
    sizes = []
    for axis in filter(None, axes):
        match = re.fullmatch(r"(\d+)(?:\.\.(\d+))?", axis)
        if not match or not 0 < int(match[1]) <= int(match[2] or match[1]):
            raise InputError(f"'{text}' is not a shape; write 1x3x224x224, 1,128:int64 or, for a range, 1x1..128")
        sizes.append((int(match[1]), int(match[2] or match[1])))
    dtype = _DTYPE_ALIASES.get(dtype.strip(), dtype.strip().removeprefix("torch."))
    if dtype and dtype not in ITEM_BYTES:
        raise unknown("dtype", dtype, ITEM_BYTES)
    return InputShape(tuple(sizes), dtype or None)


def module_precision(text: str) -> tuple[str, str]:
    module, separator, precision = text.rpartition("=")
    if not separator:
        raise InputError(f"'{text}' is not MODULE=PRECISION, such as classifier=int16")
    if precision.lower() not in PRECISIONS:
        raise unknown("precision", precision, PRECISIONS)
    return module, precision.lower()


def byte_size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([km]?)i?b?", text.strip().lower())):
        raise InputError(f"'{text}' is not a size; write 393216, 384K or 2M")
    return int(float(match[1]) * {"": 1, "k": 1024, "m": 1024**2}[match[2]])


def channel_values(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise InputError(f"'{text}' is not one number, or one for each channel, such as 0.485,0.456,0.406") from None


class Parsed(click.ParamType):
    """An option's type, from a function that raises InputError; a bad value is wrong usage."""

    def __init__(self, parse: Callable[[str], Any]) -> None:
        self.name = parse.__name__
        self.parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self.parse(value) if isinstance(value, str) else value
        except InputError as error:
            self.fail(str(error), param, ctx)
