"""Nodes that read no other node, and operators that no importer understood."""

from collections.abc import Hashable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from lowerdeck.errors import Decline
from lowerdeck.ir.node import Node, Operand, TensorType, op
from lowerdeck.ir.size import Dim, Shape, Size, resolve


@op
class Input(Node):
    name: str
    sizes: Shape
    element: torch.dtype

    def infer(self) -> TensorType:
        return self.sizes, self.element

    @property
    def label(self) -> str:
        return self.name


@op
class State(Node):
    """What a mutable buffer holds when the method starts."""

    name: str
    initial: Tensor

    def infer(self) -> TensorType:
        return tuple(self.initial.shape), self.initial.dtype

    def eval(self) -> Tensor:
        return self.initial

    def key(self) -> Hashable:
        return State, self.name


@op
class Const(Node):
    """`value` may be any view of the model's own storage; it is copied only into the file."""

    value: Tensor

    def infer(self) -> TensorType:
        return tuple(self.value.shape), self.value.dtype

    def eval(self) -> Tensor:
        return self.value

    def key(self) -> Hashable:
        value = self.value
        if value.numel() <= 8:
            return self.shape, self.dtype, self.quant, repr(value.tolist())
        return self.shape, self.dtype, self.quant, value.data_ptr(), value.stride()


@op
class Weights(Node):
    """A quantized constant without zero points. `scales` is [rows, blocks]; blocks split each row evenly."""

    codes: Tensor
    scales: Tensor
    bits: int = 8

    def infer(self) -> TensorType:
        return tuple(self.codes.shape), torch.float32

    @cached_property
    def value(self) -> Tensor:
        return (self.codes.reshape(*self.scales.shape, -1) * self.scales[..., None]).reshape(self.codes.shape)

    def eval(self) -> Tensor:
        return self.value

    def key(self) -> Hashable:
        return Weights, self.shape, self.codes.data_ptr(), self.codes.stride(), self.scales.data_ptr()


@op
class SizeValue(Node):
    """A dynamic size as a rank-0 tensor."""

    size: Dim
    element: torch.dtype

    def infer(self) -> TensorType:
        return (), self.element

    def eval(self) -> Tensor:
        return torch.tensor(resolve(self.size), dtype=self.element)


@op
class Foreign(Node):
    """One result of an ATen call that has no form in our operators. Only a CPU kernel can run it."""

    operands_: tuple[Node, ...]
    function: Any
    arguments: tuple[Any, ...]
    """The schema's arguments, with `Ellipsis` for each operand and tuples for lists."""
    results: tuple[TensorType, ...]
    index: int
    reason: str

    def infer(self) -> TensorType:
        return self.results[self.index]

    def bound(self, operands: tuple[Any, ...]) -> tuple[Any, ...]:
        remaining = iter(operands)
        return tuple(pytree.tree_map(lambda leaf: next(remaining) if leaf is ... else leaf, self.arguments))

    def eval(self, operands: tuple[Tensor, ...]) -> Tensor:
        if not isinstance(self.function, torch._ops.OpOverload):
            raise Decline(self.reason)
        values = pytree.tree_map_only(Size, resolve, self.bound(operands))
        arguments = list(zip(self.function._schema.arguments, values))
        result = self.function(
            *(value for argument, value in arguments if not argument.kwarg_only),
            **{argument.name: value for argument, value in arguments if argument.kwarg_only},
        )
        chosen: Tensor = pytree.tree_leaves(result)[self.index]
        return chosen

    @property
    def label(self) -> str:
        return str(self.function)


def const(value: Operand | Tensor | list[Any], dtype: torch.dtype | None = None) -> Node:
    if isinstance(value, Node):
        return value
    if isinstance(value, Size):
        return SizeValue(value, dtype or torch.int64)
    tensor = value if isinstance(value, Tensor) else torch.tensor(value, dtype=_holding(value))
    return Const(tensor.to(dtype or (torch.float32 if tensor.is_floating_point() else tensor.dtype)))


def _holding(value: Any) -> torch.dtype | None:
    return torch.float64 if isinstance(value, float) else None


def scalar_of(node: Node) -> float | None:
    """The value of a one-element constant."""
    return node.value.item() if isinstance(node, Const) and node.value.numel() == 1 else None
