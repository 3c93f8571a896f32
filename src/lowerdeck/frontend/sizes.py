"""PyTorch's symbolic sizes as ours."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import torch

from lowerdeck import ops
from lowerdeck.errors import Decline, InputError, require
from lowerdeck.formats.signature import DynamicAxis
from lowerdeck.ir import size
from lowerdeck.ir.node import Node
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

_ON_SIZES: dict[Any, Callable[..., Any]] = {
    torch.sym_min: size.minimum,
    torch.sym_max: size.maximum,
    torch.sym_sum: sum,
    operator.eq: partial(size.decide, operator.eq),
    operator.ne: partial(size.decide, operator.ne),
    operator.pow: _SYMPY["Pow"],
    **{
        getattr(operator, name): getattr(operator, name)
        for name in "add sub mul floordiv mod neg lt le gt ge and_ or_".split()
    },
}

# Once a number is a float, or was read from a tensor, it is a tensor of rank 0.
_ON_TENSORS: dict[Any, Callable[..., Node]] = {
    torch.sym_float: lambda x: ops.cast(x, torch.float32),
    **dict.fromkeys((torch.sym_sqrt, math.sqrt), lambda x: ops.Unary("sqrt", ops.cast(x, torch.float32))),
    operator.truediv: lambda a, b: ops.cast(a, torch.float32) / b,
    operator.neg: partial(ops.Unary, "neg"),
    operator.lt: lambda a, b: ops.binary("gt", b, a),
    operator.le: lambda a, b: ops.binary("ge", b, a),
    operator.ne: lambda a, b: ops.Unary("not", ops.binary("eq", a, b)),
    operator.mod: partial(ops.binary, "remainder"),
    torch.sym_min: partial(ops.binary, "min"),
    torch.sym_max: partial(ops.binary, "max"),
    **{
        getattr(operator, name): partial(ops.binary, name.rstrip("_"))
        for name in "add sub mul floordiv pow eq gt ge and_ or_".split()
    },
}


def python_operator(function: Any, args: Sequence[Any]) -> Any:
    """Python's own arithmetic, on sizes and on numbers that were read from tensors."""
    if function is operator.getitem:
        require(args[1] < len(args[0]), "it reads a result that serves only training")
        return args[0][args[1]]
    if function in _ON_SIZES and not any(isinstance(value, Node | float) for value in args):
        return _ON_SIZES[function](*args)
    require(function in _ON_TENSORS, "lowerdeck has no lowering for it")
    return _ON_TENSORS[function](*args)


class Symbols:
    def __init__(self, ranges: Mapping[Any, Any]) -> None:
        self._ranges = ranges
        self._probes: dict[Any, Any] = {}
        self._known: dict[Any, Dim] = {}

    def declare(self, name: str, shape: torch.Size) -> tuple[Shape, tuple[DynamicAxis, ...]]:
        """The shape of an input, whose dynamic axes are where all other sizes come from."""
        axes: list[DynamicAxis] = []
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
