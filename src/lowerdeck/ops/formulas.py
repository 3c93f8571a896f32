"""Elementwise functions in terms of simpler ones, for targets that lack them."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from lowerdeck.ir.node import Node
from lowerdeck.ops.elementwise import EXPANSIONS, Clamp, Unary, binary, cast, relu, where
from lowerdeck.ops.leaves import const

Formula = Callable[..., Node | None]
_GELU_GAIN = 2 * math.sqrt(2 / math.pi)


def formula(kind: str) -> Callable[[Formula], Formula]:
    return partial(EXPANSIONS.setdefault, kind)


absolute, exp, log, sqrt, floor = (partial(Unary, kind) for kind in ("abs", "exp", "log", "sqrt", "floor"))
less = lambda a, b: binary("gt", b, a)  # noqa: E731


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """Coefficients run from the constant term up."""
    result = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        result = (result + coefficient) * x
    return result + coefficients[0]


def _odd_series(x: Node, function: Callable[[np.ndarray], np.ndarray], reach: float, terms: int) -> Node:
    """A least-squares fit of an odd function on [-reach, reach]."""
    points = reach * np.cos(np.linspace(0, math.pi / 2, 200, endpoint=False))
    fit = np.polynomial.Polynomial.fit(points**2, function(points) / points, terms - 1).convert()
    return x * _polynomial(x * x, fit.coef.tolist())


def _step(x: Node) -> Node:
    """1 where x > 0, else 0, without a comparison."""
    return Unary("ceil", Clamp(x, (0, 1)))


def _near_zero(x: Node, series: Node, elsewhere: Node) -> Node:
    """For formulas that cancel to nothing around zero."""
    return where(less(absolute(x), 0.03), series, elsewhere)


EXPANSIONS.update({
    "silu": lambda x: x * Unary("sigmoid", x),
    "hardsigmoid": lambda x: Clamp(x * (1 / 6) + 0.5, (0, 1)),
    "hardswish": lambda x: x * Unary("hardsigmoid", x),
    "gelu": lambda x: x * (Unary("erf", x * math.sqrt(0.5)) * 0.5 + 0.5),
    "gelu_tanh": lambda x: x * Unary("sigmoid", x * (x * x * (0.044715 * _GELU_GAIN) + _GELU_GAIN)),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "sqrt": lambda x: Unary("reciprocal", Unary("rsqrt", x)),
    "neg": lambda x: 0 - x,
    "abs": lambda x: binary("max", x, Unary("neg", x)) if x.dtype.is_signed else x,
    "trunc": lambda x: floor(relu(x)) - floor(relu(Unary("neg", x))),
    "isnan": lambda x: Unary("not", binary("eq", x, x)),
    "tan": lambda x: Unary("sin", x) / Unary("cos", x),
    "asin": lambda x: Unary("atan", x * Unary("rsqrt", (1 - x) * (1 + x))),
    "acos": lambda x: 2 * Unary("atan", sqrt((1 - x) / (1 + x))),
    "sinh": lambda x: _near_zero(x, x + x * x * x * (1 / 6), (exp(x) - exp(Unary("neg", x))) * 0.5),
    "cosh": lambda x: (exp(x) + exp(Unary("neg", x))) * 0.5,
    "asinh": lambda x: _near_zero(
        x, x - x * x * x * (1 / 6), Unary("sign", x) * log(absolute(x) + sqrt(x * x + 1))
    ),
    "acosh": lambda x: log(x + sqrt(x - 1) * sqrt(x + 1)),
    "atanh": lambda x: (Unary("log1p", x) - Unary("log1p", Unary("neg", x))) * 0.5,
    "expm1": lambda x: _near_zero(x, x * _polynomial(x, [1, 1 / 2, 1 / 6, 1 / 24]), exp(x) - 1),
    "log1p": lambda x: _near_zero(x, x * _polynomial(x, [1, -1 / 2, 1 / 3, -1 / 4]), log(x + 1)),
    "prelu": lambda x, slope: relu(x) + Clamp(x, (-math.inf, 0)) * slope,
    "not": lambda x: None if x.dtype == torch.bool else -1 - x,
})  # fmt: skip


@formula("sign")
def _sign(x: Node) -> Node:
    if x.is_float:
        return _step(x) - _step(Unary("neg", x))
    return cast(less(0, x), x.dtype) - cast(less(x, 0), x.dtype)


@formula("round")
def _round_half_to_even(x: Node) -> Node:
    below = floor(x)
    excess = x - below - 0.5
    is_odd = below - floor(below * 0.5) * 2
    return below + _step(excess) + is_odd * (1 - _step(absolute(excess)))


def _sine(x: Node, quarter_turns: int) -> Node:
    half_turns = floor(x * (1 / math.pi) + (0.5 + quarter_turns / 2))
    whole = half_turns - quarter_turns / 2
    # Pi is subtracted in two parts, the first short enough for its product to be exact.
    reduced = x - whole * 3.140625 - whole * (math.pi - 3.140625)
    sign = 1 - (half_turns - floor(half_turns * 0.5) * 2) * 2
    return sign * _odd_series(reduced, np.sin, 1.6, 6)


EXPANSIONS.update(sin=partial(_sine, quarter_turns=0), cos=partial(_sine, quarter_turns=1))


@formula("atan")
def _atan(x: Node) -> Node:
    size = absolute(x)
    folded = _odd_series(binary("min", size, Unary("reciprocal", size)), np.arctan, 1.0, 9)
    return Unary("sign", x) * (folded + _step(size - 1) * (math.pi / 2 - 2 * folded))


@formula("atan2")
def _atan2(y: Node, x: Node) -> Node:
    slope = Unary("atan", where(binary("eq", y, 0), 0, y / x))
    return slope + where(less(x, 0), where(less(y, 0), -math.pi, math.pi), 0.0)


@formula("pow")
def _pow(x: Node, exponent: Node) -> Node | None:
    if not x.is_float:
        return None
    size = exp(where(binary("eq", exponent, 0), 0.0, exponent * log(absolute(x))))
    parity = exponent - floor(exponent * 0.5) * 2
    sign = where(binary("eq", parity, floor(parity)), 1 - parity * 2, math.nan)
    return size * where(less(x, 0), sign, 1.0)


def power_by_products(x: Node, power: float) -> Node | None:
    """For whole and half exponents."""
    if not math.isfinite(power) or 2 * power != int(2 * power) or abs(power) > 64:
        return None
    if power < 0:
        return Unary("reciprocal", binary("pow", x, -power)) if x.is_float else None
    if power <= 1:
        return {0: None, 0.5: sqrt(x), 1: x}[power]
    if power % 2 == 0:
        return Unary("square", binary("pow", x, int(power) // 2))
    return x * binary("pow", x, power - 1)


@formula("truncdiv")
def _truncdiv(a: Node, b: Node) -> Node | None:
    if not a.is_float:
        return None
    size, divisor = absolute(a), absolute(b)
    # A quotient from a reciprocal can miss a whole number by one; the remainder tells.
    guess = floor(size / divisor)
    exact = guess + 1 - _step((guess + 1) * divisor - size) - _step(guess * divisor - size)
    return exact * Unary("sign", a) * Unary("sign", b)


def _wraps(a: Node, b: Node) -> Node:
    """1 where flooring division and truncating division differ."""
    if not a.dtype.is_signed:
        return const(0, a.dtype)
    return binary("max", Unary("neg", Unary("sign", binary("fmod", a, b)) * Unary("sign", b)), 0)


EXPANSIONS.update(
    fmod=lambda a, b: a - binary("truncdiv", a, b) * b,
    remainder=lambda a, b: binary("fmod", a, b) + _wraps(a, b) * b,
    floordiv=lambda a, b: binary("truncdiv", a, b) - _wraps(a, b),
    min=lambda a, b: where(less(a, b), a, b),
    max=lambda a, b: where(less(a, b), b, a),
)
