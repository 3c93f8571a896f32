"""Reductions and the operators built around one. All keep reduced axes, at size 1."""

from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional as F

from lowerdeck.ir.node import Node, TensorType, op
from lowerdeck.ir.size import Shape, product, resolve, static
from lowerdeck.ops.elementwise import Unary, binary, cast
from lowerdeck.ops.movement import Concat, Slice, arange, pad_axis, reshape, with_axis

_REDUCERS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}
_COMBINERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}


@op
class Reduce(Node):
    """`kind` is sum, mean, prod, max or min. On booleans, max is "any" and min is "all"."""

    kind: str
    x: Node
    axes: tuple[int, ...]

    def infer(self) -> TensorType:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(self.x.shape)), self.x.dtype

    @property
    def keeps_values(self) -> bool:
        return self.kind in ("max", "min")

    def eval(self, x: Tensor) -> Tensor:
        if self.kind == "prod":
            return reduce(lambda partial, axis: partial.prod(axis, keepdim=True), self.axes, x)
        return _REDUCERS[self.kind](x, self.axes, keepdim=True) if self.axes else x  # type: ignore[operator]

    def expand(self) -> Node:
        if self.kind == "mean":
            return Reduce("sum", self.x, self.axes) / product(self.x.shape[axis] for axis in self.axes)
        x = self.x
        for axis in self.axes:
            while (length := static([x.shape[axis]])[0]) > 1:
                half = length // 2
                if self.kind in ("max", "min"):  # the halves may overlap
                    x = self._combine(Slice(x, axis, 0, length - half), Slice(x, axis, half, length - half))
                else:
                    paired = self._combine(Slice(x, axis, 0, half), Slice(x, axis, half, half))
                    x = Concat((paired, Slice(x, axis, 2 * half, length % 2)), axis)
        return x

    def _combine(self, a: Node, b: Node) -> Node:
        return binary(_COMBINERS[self.kind], a, b).replace(quant=self.quant)


@op
class ArgMax(Node):
    """The first position of the maximum along one axis, arranged as `sizes`."""

    x: Node
    axis: int
    sizes: Shape

    def infer(self) -> TensorType:
        return self.sizes, torch.int64

    def eval(self, x: Tensor) -> Tensor:
        return x.argmax(self.axis).reshape([resolve(size) for size in self.sizes])

    def expand(self) -> Node:
        x, length = self.x, self.x.shape[self.axis]
        countdown = reshape(length - arange(length), with_axis((1,) * x.rank, self.axis, length))
        at_maximum = cast(binary("eq", x, Reduce("max", x, (self.axis,))), torch.int64)
        return reshape(length - Reduce("max", at_maximum * countdown, (self.axis,)), self.sizes)


@op
class Scan(Node):
    """The running "sum", "prod" or "max" along one axis."""

    kind: str
    x: Node
    axis: int

    def eval(self, x: Tensor) -> Tensor:
        if self.kind == "max":
            return x.cummax(self.axis).values
        return x.cumsum(self.axis) if self.kind == "sum" else x.cumprod(self.axis)

    def expand(self) -> Node:
        x, distance = self.x, 1
        (length,) = static([x.shape[self.axis]])
        while distance < length:
            later = Slice(x, self.axis, distance, length - distance)
            combined = binary(_COMBINERS[self.kind], later, pad_axis(x, self.axis, 0, -distance))
            x = Concat((Slice(x, self.axis, 0, distance), combined), self.axis)
            distance *= 2
        return x


@op
class Softmax(Node):
    """Over the last axis."""

    x: Node

    def eval(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def weights(self) -> tuple[Node, Node]:
        """The exponentials, of which the largest in each row is 1, and their sums."""
        last = (self.rank - 1,)
        exponentials = Unary("exp", self.x - Reduce("max", self.x, last))
        return exponentials, Reduce("sum", exponentials, last)

    def expand(self) -> Node:
        exponentials, total = self.weights()
        return exponentials / total


@op
class Normalize(Node):
    """Unit variance over the last axis: layer norm if `centered`, else RMS norm; no scale or shift."""

    x: Node
    epsilon: float
    centered: bool = True
    has_faint_rows: bool = False
    """Whether some rows span so few of the input's codes that integer arithmetic must amplify them."""

    def eval(self, x: Tensor) -> Tensor:
        return (F.layer_norm if self.centered else F.rms_norm)(x, x.shape[-1:], eps=self.epsilon)

    def expand(self) -> Node:
        last = (self.rank - 1,)
        x = self.x - Reduce("mean", self.x, last) if self.centered else self.x
        return x * Unary("rsqrt", Reduce("mean", Unary("square", x), last) + self.epsilon)
