"""Operators that move elements without changing them."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from lowerdeck.ir.node import Node, TensorType, op
from lowerdeck.ir.size import Dim, Shape, is_static, product, resolve, static, upper
from lowerdeck.ops.leaves import Const, const

Pair = tuple[int, int]

# Past this many pieces, a concatenation of slices costs more than a gather.
MOST_PIECES = 32


def with_axis(values: Sequence[Dim], axis: int, value: Dim) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


def inverse(perm: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


class Movement(Node):
    @property
    def keeps_values(self) -> bool:
        return True

    def __post_init__(self) -> None:
        super().__post_init__()
        grids = {node.quant for node in self.inputs if node.is_float}
        if self.quant is None and len(grids) == 1:
            self.quant = grids.pop()


@op
class Reshape(Movement):
    x: Node
    sizes: Shape

    def infer(self) -> TensorType:
        return self.sizes, self.x.dtype

    def eval(self, x: Tensor) -> Tensor:
        return x.reshape([resolve(size) for size in self.sizes])


@op
class Transpose(Movement):
    x: Node
    perm: tuple[int, ...]

    def infer(self) -> TensorType:
        return tuple(self.x.shape[axis] for axis in self.perm), self.x.dtype

    def eval(self, x: Tensor) -> Tensor:
        return x.permute(self.perm)

    @property
    def is_reshape(self) -> bool:
        moved = [axis for axis in self.perm if self.x.shape[axis] != 1]
        return moved == sorted(moved)


@op
class Slice(Movement):
    """`length` elements along one axis."""

    x: Node
    axis: int
    start: Dim
    length: Dim
    step: int = 1

    def infer(self) -> TensorType:
        return with_axis(self.x.shape, self.axis, self.length), self.x.dtype

    def eval(self, x: Tensor) -> Tensor:
        start = resolve(self.start)
        span = slice(start, start + resolve(self.length) * self.step, self.step)
        return x[(slice(None),) * self.axis + (span,)]

    def expand(self) -> Node | None:
        if self.step == 1:
            return None
        x, axis, (start, length) = self.x, self.axis, static((self.start, self.length))
        reach = length * self.step
        # Each kept element leads or, near the axis's end, lies inside a group of `step`.
        early = min(max(start + reach - upper(x.shape[axis]), 0), start)
        x = pad_axis(x, axis, early - start, start - early + reach - static([x.shape[axis]])[0])
        grouped = reshape(x, (product(x.shape[:axis]), length, self.step, product(x.shape[axis + 1 :])))
        return reshape(Slice(grouped, 2, early, 1), self.shape)


@op
class Concat(Movement):
    parts: tuple[Node, ...]
    axis: int

    def infer(self) -> TensorType:
        length = sum((part.shape[self.axis] for part in self.parts[1:]), self.parts[0].shape[self.axis])
        return with_axis(self.parts[0].shape, self.axis, length), self.parts[0].dtype

    def eval(self, parts: tuple[Tensor, ...]) -> Tensor:
        return torch.cat(parts, self.axis)

    def in_groups(self, most: int) -> Node:
        groups = (self.replace(parts=self.parts[i : i + most]) for i in range(0, len(self.parts), most))
        return self.replace(parts=tuple(groups))


@op
class Pad(Movement):
    x: Node
    pads: tuple[Pair, ...]
    value: float = 0

    def infer(self) -> TensorType:
        return tuple(size + sum(pair) for size, pair in zip(self.x.shape, self.pads)), self.x.dtype

    def eval(self, x: Tensor) -> Tensor:
        return F.pad(x, [amount for pair in reversed(self.pads) for amount in pair], value=self.value)

    def expand(self) -> Node:
        x, filler = self.x, const(self.value, self.dtype).replace(quant=self.quant)
        for axis, pair in enumerate(self.pads):
            before, after = (broadcast(filler, with_axis(x.shape, axis, n)) for n in pair)
            x = Concat((before, x, after), axis)
        return x


@op
class Broadcast(Movement):
    """Repeats axes of size 1; the rank stays."""

    x: Node
    sizes: Shape

    def infer(self) -> TensorType:
        return self.sizes, self.x.dtype

    def eval(self, x: Tensor) -> Tensor:
        return x.expand([resolve(size) for size in self.sizes])

    def expand(self) -> Node:
        x = self.x
        for axis, size in enumerate(static(self.sizes)):
            while (have := upper(x.shape[axis])) < size:
                x = Concat((x, Slice(x, axis, 0, min(have, size - have))), axis)
        return x


@op
class Flip(Movement):
    x: Node
    axis: int

    def eval(self, x: Tensor) -> Tensor:
        return x.flip(self.axis)

    def expand(self) -> Node:
        return Take(self.x, const(list(reversed(range(self.shape[self.axis])))), self.axis)


@op
class Take(Movement):
    """Selects along one axis, which the axes of `indices` replace. Indices are not negative."""

    x: Node
    indices: Node
    axis: int

    def infer(self) -> TensorType:
        shape = self.x.shape
        return (*shape[: self.axis], *self.indices.shape, *shape[self.axis + 1 :]), self.x.dtype

    def eval(self, x: Tensor, indices: Tensor) -> Tensor:
        taken = x.index_select(self.axis, indices.reshape(-1).long())
        return taken.reshape(*x.shape[: self.axis], *indices.shape, *x.shape[self.axis + 1 :])

    def expand(self) -> Node | None:
        if not isinstance(self.indices, Const):
            return None
        flat = self.indices.value.reshape(-1)
        breaks = (flat.diff() != 1).nonzero().reshape(-1) + 1
        if len(breaks) >= MOST_PIECES:
            return None
        runs = flat.tensor_split(breaks)
        pieces = tuple(Slice(self.x, self.axis, int(run[0]), len(run)) for run in runs)
        return reshape(Concat(pieces, self.axis), self.shape)


def reshape(x: Node, sizes: Iterable[Dim]) -> Node:
    """One size may be -1."""
    shape = tuple(sizes)
    if -1 in shape:
        rest = product(size for size in shape if size != -1)
        shape = with_axis(shape, shape.index(-1), product(x.shape) // rest if rest != 0 else 0)
    return x if shape == x.shape else Reshape(x, shape)


def transpose(x: Node, *perm: int) -> Node:
    return Transpose(x, perm)


def move_axis(x: Node, source: int, destination: int) -> Node:
    perm = [axis for axis in range(x.rank) if axis != source % x.rank]
    perm.insert(destination % x.rank, source % x.rank)
    return Transpose(x, tuple(perm))


def with_rank(x: Node, rank: int) -> Node:
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def squeeze(x: Node, *axes: int) -> Node:
    return reshape(x, (size for axis, size in enumerate(x.shape) if axis not in axes))


def unsqueeze(x: Node, axis: int) -> Node:
    axis %= x.rank + 1
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def around(x: Node, axis: int) -> Node:
    """As [everything before the axis, the axis, everything after]."""
    return reshape(x, (product(x.shape[:axis]), x.shape[axis], product(x.shape[axis + 1 :])))


def broadcast(x: Node, sizes: Iterable[Dim]) -> Node:
    shape = tuple(sizes)
    return x if shape == x.shape else Broadcast(with_rank(x, len(shape)), shape)


def broadcast_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes))
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def full(shape: Shape, value: Node | Dim | float, dtype: torch.dtype) -> Node:
    return broadcast(const(value, dtype), shape)


def arange(length: Dim, dtype: torch.dtype = torch.int64) -> Node:
    longest = Const(torch.arange(upper(length), dtype=dtype))
    return longest if is_static([length]) else Slice(longest, 0, 0, length)


def pad_axis(x: Node, axis: int, before: int, after: int, value: float = 0) -> Node:
    """Negative amounts crop."""
    grown = (max(before, 0), max(after, 0))
    if any(grown):
        x = Pad(x, tuple(grown if index == axis else (0, 0) for index in range(x.rank)), value)
    return Slice(x, axis, grown[0] - before, x.shape[axis] + min(before, 0) + min(after, 0))
