"""Which function imports each ATen operator, and how the call's arguments reach it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload

from lowerdeck.errors import Decline
from lowerdeck.ir.node import Node, TensorType
from lowerdeck.ir.size import Shape

F = TypeVar("F", bound=Callable[..., Any])

# These say where or how a tensor is stored, and never what it holds.
_STORAGE_ARGUMENTS = {"layout", "device", "pin_memory", "non_blocking", "memory_format", "requires_grad"}


class KeepWhole(Decline):
    """An importer's refusal that PyTorch's decomposition of the operator must not get around."""


def require_floats(x: Node) -> None:
    if not x.is_float:
        raise KeepWhole("lowerdeck computes it on floats only")


def require_eval_mode(condition: object) -> None:
    if not condition:
        raise KeepWhole("it was exported in training mode; call model.eval() before torch.export")


@dataclass(frozen=True)
class Call:
    """What an importer may ask of the call, by having a parameter named `call`."""

    name: str
    result_types: Callable[[], list[TensorType]]
    examples: dict[str, Any]
    """Each argument as PyTorch traced it: tensors without data, but with their strides and true dtypes."""
    keeps_half_rounding: bool

    @property
    def shape(self) -> Shape:
        return self.result_types()[0][0]

    @property
    def dtype(self) -> torch.dtype:
        return self.result_types()[0][1]


@dataclass(frozen=True)
class Importer:
    function: Callable[..., Any]
    parameters: dict[str, inspect.Parameter]
    unused: frozenset[str]

    def __call__(self, operator: OpOverload, arguments: dict[str, Any], call: Call) -> Any:
        """Declines rather than drop an argument that the function does not take."""
        given = {"call": call} if "call" in self.parameters else {}
        for name, default in schema_defaults(operator).items():
            if name in self.parameters:
                given[name] = arguments[name]
            elif name not in self.unused and arguments[name] != default:
                raise Decline(f"its argument '{name}' is not supported")
        for name, parameter in self.parameters.items():
            if name not in given and parameter.default is parameter.empty:
                raise Decline(f"the overload {operator} is not supported")
        return self.function(**given)


IMPORTERS: dict[str, Importer] = {}
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}


def importer(names: str, unused: str = "") -> Callable[[F], F]:
    """Registers a function for every overload of the named operators (in `aten`, unless qualified).

    It gets the schema's arguments by name, with `self` and `input` called `x`. `unused` lists those that
    cannot change the result. In-place and `_copy` variants use the same function.
    """

    def register(function: F) -> F:
        parameters = dict(inspect.signature(function).parameters)
        for name in names.split():
            entry = Importer(function, parameters, frozenset({*unused.split(), *_STORAGE_ARGUMENTS}))
            IMPORTERS[name if "::" in name else f"aten::{name}"] = entry
        return function

    return register


def pure_name(operator: OpOverload) -> str:
    namespace, name = operator._schema.name.split("::")
    if operator._schema.is_mutable:
        name = "__" + name[3:] if name.startswith("__i") else name.removesuffix("_")
    return f"{namespace}::{name}"


def importer_name(operator: OpOverload) -> str:
    name = pure_name(operator)
    return name if name in IMPORTERS or name == "aten::index_copy" else name.removesuffix("_copy")


@cache
def schema_defaults(operator: OpOverload) -> dict[str, Any]:
    arguments = operator._schema.arguments
    names = [argument.name for argument in arguments]
    renamed = {} if "x" in names else {next((n for n in ("self", "input") if n in names), ""): "x"}
    return {
        renamed.get(argument.name, argument.name): argument.default_value if argument.has_default_value() else ...
        for argument in arguments
    }


def bind(operator: OpOverload, args: Any, kwargs: Any) -> dict[str, Any]:
    """Every argument of the schema, in its order, defaults included."""
    defaults = schema_defaults(operator)
    by_keyword = {"x" if name not in defaults else name: value for name, value in kwargs.items()}
    return defaults | dict(zip(defaults, args)) | by_keyword


def axis_of(dim: int, rank: int) -> int:
    return dim % max(rank, 1)


def per_axis(values: Any, count: int) -> tuple[Any, ...]:
    """PyTorch accepts one number where each spatial axis has its own."""
    listed = tuple(values) if isinstance(values, list | tuple) else (values,)
    return listed * count if len(listed) == 1 else listed
