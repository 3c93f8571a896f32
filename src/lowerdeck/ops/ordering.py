"""Sorting."""

import math

import torch
from torch import Tensor

from lowerdeck.ir.node import Node, TensorType, op
from lowerdeck.ir.size import Dim, resolve
from lowerdeck.ops.elementwise import Unary, binary, cast, where
from lowerdeck.ops.movement import arange, reshape, unsqueeze
from lowerdeck.ops.reduction import Reduce

_MOST_COMPARISONS = 2**26


@op
class Order(Node):
    """Where the first `count` elements of the sorted last axis came from. If `stable`, ties keep their order."""

    x: Node
    count: Dim
    descending: bool
    stable: bool

    def infer(self) -> TensorType:
        return (*self.x.shape[:-1], self.count), torch.int64

    def eval(self, x: Tensor) -> Tensor:
        return x.argsort(dim=-1, descending=self.descending, stable=True)[..., : resolve(self.count)]

    def expand(self) -> Node | None:
        """An element's place is the number of others that precede it."""
        x, positions = self.x, arange(self.x.shape[-1])
        if x.numel * positions.numel > _MOST_COMPARISONS:
            return None
        counter = torch.float32 if x.is_float and not x.quant else torch.int64
        if not x.quant:
            x = where(Unary("isnan", x), math.inf, x) if x.is_float else cast(x, counter)
        own, other = unsqueeze(x, -1), unsqueeze(x, -2)
        ahead = binary("gt", other, own) if self.descending else binary("gt", own, other)
        precedes = ahead | (binary("eq", own, other) & binary("gt", unsqueeze(positions, 1), positions))
        places = reshape(Reduce("sum", cast(precedes, counter), (x.rank,)), other.shape)
        is_here = binary("eq", places, unsqueeze(arange(self.count, counter), 1))
        found = Reduce("sum", cast(is_here, counter) * cast(positions, counter), (x.rank,))
        return cast(reshape(found, self.shape), torch.int64)
