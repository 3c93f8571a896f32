"""The base of every operator."""

import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self, TypeAlias, TypeVar, dataclass_transform

import torch
from torch import Tensor

from lowerdeck.ir.quant import Quant
from lowerdeck.ir.size import Dim, Shape, product, upper


@dataclass(frozen=True)
class Source:
    """The PyTorch call that a node came from."""

    operator: str
    module: str = ""
    stack: str = field(default="", repr=False)

    @property
    def line(self) -> str:
        """The innermost line of the model's own code; PyTorch's layers are the same for everyone."""
        frames = re.findall(r'File "(.*)", line (\d+).*\n?(?: {4}(.*))?', self.stack)
        own = [frame for frame in frames if not re.search(r"[/\\]torch[/\\]", frame[0])] or frames
        return "{}:{}  {}".format(*own[-1]).strip() if own else ""

    def __str__(self) -> str:
        return f"{self.module} ({self.operator})" if self.module else self.operator


TensorType: TypeAlias = tuple[Shape, torch.dtype]


@dataclass(eq=False, repr=False)
class Node:
    """One tensor and how it is computed. Only `source` is ever assigned after construction.

    A node with `quant` has a float `dtype` all the same: it means real values, rounded to that grid.
    """

    quant: Quant | None = field(default=None, kw_only=True)
    source: Source | None = field(default=None, kw_only=True)
    shape: Shape = field(init=False)
    dtype: torch.dtype = field(init=False)
    inputs: tuple["Node", ...] = field(init=False)

    operand_fields: ClassVar[tuple[str, ...]] = ()
    own_fields: ClassVar[tuple[str, ...]] = ()
    arithmetic: ClassVar[Callable[[str, "Operand", "Operand"], "Node"]]

    def __post_init__(self) -> None:
        inputs: list[Node] = []
        for name in self.operand_fields:
            operand = getattr(self, name)
            inputs += operand if isinstance(operand, tuple) else () if operand is None else (operand,)
        self.inputs = tuple(inputs)
        self.shape, self.dtype = self.infer()

    def infer(self) -> TensorType:
        return self.inputs[0].shape, self.inputs[0].dtype

    def eval(self, *operands: Any, **_: Any) -> Tensor:
        """Computes the node from the values of its operand fields, in order."""
        raise NotImplementedError(f"{self.label} of {len(operands)} operands")

    def expand(self) -> "Node | None":
        """The same value from simpler operators, for targets that lack this one."""
        return None

    @property
    def keeps_values(self) -> bool:
        """Whether each element is one of the float operands' elements, so that all can share one grid."""
        return False

    @property
    def stored_dtype(self) -> torch.dtype:
        return self.quant.dtype if self.quant else self.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        """The most elements that the node can have."""
        return upper(product(self.shape))

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    @property
    def label(self) -> str:
        return str(getattr(self, "kind", type(self).__name__))

    def key(self) -> Hashable:
        """Equal for nodes that compute the same thing."""
        key: tuple[Any, ...] = type(self), self.quant, *[getattr(self, name) for name in self.own_fields]
        return key

    def replace(self, **changes: Any) -> Self:
        kept = {name: getattr(self, name) for name in self.own_fields}
        return type(self)(**{**kept, "quant": self.quant, "source": self.source, **changes})

    def operands(self, values: Mapping["Node", Any]) -> dict[str, Any]:
        """Each operand field, with its nodes looked up in `values`."""
        found: dict[str, Any] = {}
        for name in self.operand_fields:
            operand = getattr(self, name)
            if isinstance(operand, tuple):
                found[name] = tuple(values[node] for node in operand)
            else:
                found[name] = None if operand is None else values[operand]
        return found

    def map_inputs(self, change: Callable[["Node"], "Node"], **changes: Any) -> Self:
        return self.replace(**self.operands({node: change(node) for node in self.inputs}) | changes)

    def __repr__(self) -> str:
        return f"{self.label}{list(self.shape)}"

    def __add__(self, other: "Operand") -> "Node":
        return Node.arithmetic("add", self, other)

    def __sub__(self, other: "Operand") -> "Node":
        return Node.arithmetic("sub", self, other)

    def __rsub__(self, other: "Operand") -> "Node":
        return Node.arithmetic("sub", other, self)

    def __mul__(self, other: "Operand") -> "Node":
        return Node.arithmetic("mul", self, other)

    def __truediv__(self, other: "Operand") -> "Node":
        return Node.arithmetic("div", self, other)

    def __rtruediv__(self, other: "Operand") -> "Node":
        return Node.arithmetic("div", other, self)

    def __and__(self, other: "Operand") -> "Node":
        return Node.arithmetic("and", self, other)

    def __or__(self, other: "Operand") -> "Node":
        return Node.arithmetic("or", self, other)

    __radd__ = __add__
    __rmul__ = __mul__


Operand: TypeAlias = Node | Dim | float
N = TypeVar("N", bound=Node)


@dataclass_transform(eq_default=False, field_specifiers=(field,))
def op(cls: type[N]) -> type[N]:
    """Declares an operator. Fields annotated with `Node` are its operands; the rest are attributes."""
    cls = dataclass(eq=False, repr=False)(cls)
    own = [declared for declared in fields(cls) if declared.init and not declared.kw_only]
    cls.own_fields = tuple(declared.name for declared in own)
    cls.operand_fields = tuple(declared.name for declared in own if "node.Node" in str(declared.type))
    return cls


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
