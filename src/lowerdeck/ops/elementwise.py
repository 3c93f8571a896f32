"""Elementwise operators. Operands have one rank, and broadcast along axes of size 1."""

import math
from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional as F

from lowerdeck.ir.node import Node, Operand, TensorType, op
from lowerdeck.ops.leaves import const
from lowerdeck.ops.movement import broadcast_shape, with_rank

Bounds = tuple[float, float]
UNBOUNDED: Bounds = (-math.inf, math.inf)

_TORCH_UNARY = "abs neg exp log sqrt rsqrt reciprocal sin cos tanh sigmoid erf floor ceil square"
_EXPANDED_UNARY = "round trunc sign tan asin acos atan sinh cosh asinh acosh atanh expm1 log1p isnan"

UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: getattr(torch, name) for name in f"{_TORCH_UNARY} {_EXPANDED_UNARY}".split()},
    **{name: getattr(F, name) for name in ("gelu", "silu", "hardswish", "hardsigmoid")},
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "not": torch.bitwise_not,
}

BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    **{name: getattr(torch, name) for name in "add sub mul div pow remainder fmod atan2 eq gt ge".split()},
    "min": torch.minimum,
    "max": torch.maximum,
    "floordiv": torch.floor_divide,
    "truncdiv": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "lshift": torch.bitwise_left_shift,
    "rshift": torch.bitwise_right_shift,
    "prelu": lambda x, slope: torch.where(x > 0, x, x * slope),
}
COMPARISONS = ("eq", "gt", "ge")
COMMUTATIVE = ("add", "mul", "min", "max", "and", "or", "xor", "eq")

EXPANSIONS: dict[str, Callable[..., Node | None]] = {}
"""By kind of `Unary` or `Binary`; filled by `ops.formulas`."""


def bounded(x: Tensor, bounds: Bounds) -> Tensor:
    return x if bounds == UNBOUNDED else x.clamp(*bounds)


class Elementwise(Node):
    def infer(self) -> TensorType:
        return broadcast_shape(*(node.shape for node in self.inputs)), self.inputs[-1].dtype


@op
class Unary(Elementwise):
    kind: str
    x: Node

    def infer(self) -> TensorType:
        return self.x.shape, torch.bool if self.kind == "isnan" else self.x.dtype

    def eval(self, x: Tensor) -> Tensor:
        return UNARY[self.kind](x)

    def expand(self) -> Node | None:
        return EXPANSIONS[self.kind](self.x) if self.kind in EXPANSIONS else None


@op
class Binary(Elementwise):
    kind: str
    a: Node
    b: Node

    def infer(self) -> TensorType:
        shape, dtype = super().infer()
        return shape, torch.bool if self.kind in COMPARISONS else dtype

    def eval(self, a: Tensor, b: Tensor) -> Tensor:
        return BINARY[self.kind](a, b)

    def expand(self) -> Node | None:
        return EXPANSIONS[self.kind](self.a, self.b) if self.kind in EXPANSIONS else None


@op
class Clamp(Elementwise):
    x: Node
    bounds: Bounds

    def eval(self, x: Tensor) -> Tensor:
        return bounded(x, self.bounds)


@op
class Elu(Elementwise):
    x: Node
    alpha: float

    def eval(self, x: Tensor) -> Tensor:
        return F.elu(x, self.alpha)

    def expand(self) -> Node:
        return relu(self.x) + (Unary("exp", Clamp(self.x, (-math.inf, 0))) - 1) * self.alpha


@op
class Where(Elementwise):
    condition: Node
    a: Node
    b: Node

    def eval(self, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return torch.where(condition, a, b)

    def expand(self) -> Node | None:
        if self.is_float:
            return None  # arithmetic would turn an unselected infinity into NaN
        if self.dtype == torch.bool:
            return (self.condition & self.a) | (Unary("not", self.condition) & self.b)
        chosen = cast(self.condition, self.dtype)
        return chosen * self.a + (1 - chosen) * self.b


@op
class Cast(Elementwise):
    x: Node
    element: torch.dtype

    def infer(self) -> TensorType:
        return self.x.shape, self.element

    def eval(self, x: Tensor) -> Tensor:
        return x.to(self.element)


@op
class Requantize(Elementwise):
    """The same real values on another grid, or on none."""

    x: Node

    def eval(self, x: Tensor) -> Tensor:
        return x


@op
class Codes(Node):
    """Integer codes, as floats, together with the real values that they were rounded from."""

    codes: Node
    real: Node

    def eval(self, codes: Tensor, _real: Tensor) -> Tensor:
        return codes

    def expand(self) -> Node:
        return self.codes


def cast(x: Operand, dtype: torch.dtype) -> Node:
    node = const(x, dtype)
    return node if node.dtype == dtype else Cast(node, dtype)


def _aligned(*operands: Node) -> list[Node]:
    rank = max(operand.rank for operand in operands)
    return [with_rank(operand, rank) for operand in operands]


def common_dtype(*operands: Operand) -> torch.dtype:
    """The widest operand's dtype; a Python number counts only if it is of a higher kind."""
    dtype = reduce(torch.promote_types, (x.dtype for x in operands if isinstance(x, Node)), torch.bool)
    if not dtype.is_floating_point and any(isinstance(x, float) for x in operands):
        return torch.float32
    if dtype == torch.bool and any(not isinstance(x, Node | bool) for x in operands):
        return torch.int64
    return dtype


def binary(kind: str, a: Operand, b: Operand) -> Node:
    dtype = common_dtype(a, b)
    if dtype == torch.bool:
        kind = {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(kind, kind)
    return Binary(kind, *_aligned(cast(a, dtype), cast(b, dtype)))


def where(condition: Node, a: Operand, b: Operand) -> Node:
    dtype = common_dtype(a, b)
    return Where(*_aligned(condition, cast(a, dtype), cast(b, dtype)))


def relu(x: Node) -> Node:
    return Clamp(x, (0, math.inf))


Node.arithmetic = staticmethod(binary)
