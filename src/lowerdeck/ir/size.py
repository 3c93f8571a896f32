"""Sizes that depend on an input's shape, within declared bounds."""

import operator
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from lowerdeck.errors import Decline

# A size is known by its values on this many assignments of the symbols. That covers every value of a
# symbol whose range is no longer, so comparing sizes needs no algebra.
_PROBES = 4096

_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "sym_min": np.minimum,
    "sym_max": np.maximum,
}

input_shapes: ContextVar[Mapping[str, tuple[int, ...]]] = ContextVar("input_shapes")
"""The shapes of the inputs now being evaluated, by name."""


def probes(lower: int, upper: int, seed: int) -> np.ndarray:
    """Values for one symbol. All symbols reach their upper bound together, then their lower."""
    spread = np.linspace(lower, upper, _PROBES - 2).round().astype(np.int64)
    return np.concatenate([[upper, lower], np.random.default_rng(seed).permutation(spread)])


class Size:
    """`kind` is "axis", with an input's name and axis as `args`, or an arithmetic operator on two sizes."""

    def __init__(self, kind: str, args: tuple[Any, Any], values: np.ndarray) -> None:
        self.kind = kind
        self.args = args
        self.values = values
        self._identity = values.tobytes()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return f"{lower(self)}..{upper(self)}"

    def __add__(self, other: "Dim") -> "Dim":
        return combine("add", self, other)

    def __sub__(self, other: "Dim") -> "Dim":
        return combine("sub", self, other)

    def __rsub__(self, other: "Dim") -> "Dim":
        return combine("sub", other, self)

    def __mul__(self, other: "Dim") -> "Dim":
        return combine("mul", self, other)

    def __floordiv__(self, other: "Dim") -> "Dim":
        return combine("floordiv", self, other)

    def __rfloordiv__(self, other: "Dim") -> "Dim":
        return combine("floordiv", other, self)

    def __mod__(self, other: "Dim") -> "Dim":
        return combine("mod", self, other)

    def __rmod__(self, other: "Dim") -> "Dim":
        return combine("mod", other, self)

    def __neg__(self) -> "Dim":
        return combine("sub", 0, self)

    def __lt__(self, other: "Dim") -> bool:
        return decide(operator.lt, self, other)

    def __le__(self, other: "Dim") -> bool:
        return decide(operator.le, self, other)

    def __gt__(self, other: "Dim") -> bool:
        return decide(operator.gt, self, other)

    def __ge__(self, other: "Dim") -> bool:
        return decide(operator.ge, self, other)

    def __index__(self) -> int:
        raise Decline("it needs a fixed size where the model's size is dynamic")

    __radd__ = __add__
    __rmul__ = __mul__


Dim: TypeAlias = int | Size
Shape: TypeAlias = tuple[Dim, ...]


def _values(dim: Dim) -> Any:
    return dim.values if isinstance(dim, Size) else dim


def combine(kind: str, a: Dim, b: Dim) -> Dim:
    values = np.asarray(_ARITHMETIC[kind](_values(a), _values(b)))
    if values.min() == values.max():
        return int(values.max())
    size = Size(kind, (a, b), values)
    return a if size == a else b if size == b else size


def decide(compare: Callable[[Any, Any], Any], a: Dim, b: Dim) -> bool:
    outcomes = np.asarray(compare(_values(a), _values(b)))
    if outcomes.any() != outcomes.all():
        raise Decline("it behaves differently across the range of a dynamic size")
    return bool(outcomes.all())


def minimum(a: Dim, b: Dim) -> Dim:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else combine("sym_min", a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else combine("sym_max", a, b)


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = reduce(operator.mul, dims, 1)
    return result


def upper(dim: Dim) -> int:
    return dim if isinstance(dim, int) else int(dim.values.max())


def lower(dim: Dim) -> int:
    return dim if isinstance(dim, int) else int(dim.values.min())


def is_static(dims: Iterable[Dim]) -> bool:
    return all(isinstance(dim, int) for dim in dims)


def static(dims: Iterable[Dim]) -> tuple[int, ...]:
    """The sizes as integers; declines if one is dynamic."""
    return tuple(map(operator.index, dims))


def resolve(dim: Dim) -> int:
    """The size's value for the inputs now being evaluated."""
    if isinstance(dim, int):
        return dim
    if dim.kind == "axis":
        return input_shapes.get()[dim.args[0]][dim.args[1]]
    return int(_ARITHMETIC[dim.kind](*map(resolve, dim.args)))
