"""Writing into a tensor by index."""

import torch
from torch import Tensor

from lowerdeck.ir.node import Node, op
from lowerdeck.ops.elementwise import binary, cast, where
from lowerdeck.ops.matrix import MatMul
from lowerdeck.ops.movement import Concat, Take, arange, around, reshape, unsqueeze
from lowerdeck.ops.reduction import Reduce


@op
class Put(Node):
    """`x` with `values` written, or added, at `indices` (rank 1, not negative) along one axis."""

    x: Node
    indices: Node
    values: Node
    axis: int
    accumulate: bool = False

    def eval(self, x: Tensor, indices: Tensor, values: Tensor) -> Tensor:
        return (x.index_add if self.accumulate else x.index_copy)(self.axis, indices.long(), values)

    def expand(self) -> Node:
        """Compares every position with every index, so that repeated indices are well defined."""
        length, count = self.shape[self.axis], self.indices.shape[0]
        hits = binary("eq", unsqueeze(arange(length), 1), unsqueeze(self.indices, 0))
        if self.accumulate:
            added = MatMul(unsqueeze(cast(hits, self.dtype), 0), around(self.values, self.axis))
            return self.x + reshape(added, self.shape)
        sources = where(hits, arange(count) + length, unsqueeze(arange(length), 1))
        last_writer = reshape(Reduce("max", cast(sources, torch.int64), (1,)), (length,))
        return Take(Concat((self.x, self.values), self.axis), last_writer, self.axis)
