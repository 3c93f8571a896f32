"""PyTorch's symbolic sizes as ours."""

import operator
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any

import torch

from lowerdeck.errors import Decline, InputError
from lowerdeck.formats.signature import DynamicAxis
from lowerdeck.ir import size
from lowerdeck.ir.size import Dim, Shape, Size

_SYMPY: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": lambda base, exponent: size.product([base] * exponent),
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": size.minimum,
    "Max": size.maximum,
}

PYTHON_OPERATORS: dict[Any, Callable[..., Any]] = {
    torch.sym_min: size.minimum,
    torch.sym_max: size.maximum,
    torch.sym_sum: sum,
    operator.eq: partial(size.decide, operator.eq),
    operator.ne: partial(size.decide, operator.ne),
    operator.pow: _SYMPY["Pow"],
    **{
        getattr(operator, name): getattr(operator, name)
        for name in "add sub mul floordiv mod neg lt le gt ge and_ or_ getitem".split()
    },
}


class Symbols:
    def __init__(self, ranges: Mapping[Any, Any]) -> None:
        self._ranges = ranges
        self._probes: dict[Any, Any] = {}
        self._known: dict[Any, Dim] = {}

    def declare(self, name: str, shape: torch.Size) -> tuple[Shape, tuple[DynamicAxis, ...]]:
        """The shape of an input, whose dynamic axes are where all other sizes come from."""
        axes = []
        for axis, dim in enumerate(shape):
            if isinstance(dim, int) or dim.node.expr.is_Integer:
                continue
            expression = dim.node.expr
            symbol, *others = expression.free_symbols
            factor, offset = expression.coeff(symbol), expression.subs(symbol, 0)
            bounds = self._ranges.get(symbol) or dim.node.shape_env.var_to_range[symbol]
            if others or expression != factor * symbol + offset or factor <= 0:
                raise InputError(f"axis {axis} of input '{name}' must be a * size + b, not {expression}")
            if bounds.upper > 2**31:
                raise InputError(
                    f"axis {axis} of input '{name}' has no upper bound. Memory is planned when compiling, "
                    "so declare one: torch.export.Dim('length', max=256)"
                )
            if symbol not in self._probes:
                self._probes[symbol] = size.probes(max(int(bounds.lower), 1), int(bounds.upper), len(self._probes))
            measured = Size("axis", (name, axis), self._probes[symbol] * int(factor) + int(offset))
            self._known.setdefault(expression, measured)
            self._known.setdefault(symbol, (measured - int(offset)) // int(factor))
            label = f"n{list(self._probes).index(symbol)}"
            axes.append(DynamicAxis(axis, label, size.lower(measured), int(factor), int(offset)))
        return self.shape(shape), tuple(axes)

    def shape(self, shape: torch.Size) -> Shape:
        return tuple(dim if isinstance(dim, int) else self._convert(dim.node.expr) for dim in shape)

    def _convert(self, expression: Any) -> Dim:
        if expression.is_Integer:
            return int(expression)
        if expression not in self._known:
            if type(expression).__name__ not in _SYMPY:
                raise Decline("the size of its result depends on the data, or on arithmetic other than integer")
            operands = [self._convert(operand) for operand in expression.args]
            self._known[expression] = reduce(_SYMPY[type(expression).__name__], operands)
        return self._known[expression]
