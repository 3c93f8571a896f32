"""Matrix products and attention."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from lowerdeck.ir.node import Node, TensorType, op
from lowerdeck.ops.elementwise import UNBOUNDED, Bounds, Clamp, Unary, binary, bounded, cast
from lowerdeck.ops.leaves import Const
from lowerdeck.ops.movement import broadcast_shape, move_axis, squeeze, unsqueeze, with_rank
from lowerdeck.ops.reduction import Reduce, Softmax


class Weighted(Node):
    """A layer with one row of weights, and one bias, for each channel of its last axis."""

    x: Node
    weight: Node
    bias: Node | None
    bounds: Bounds

    def finish(self, product: Node) -> Node:
        """Applies the bias and the bounds, for expansions."""
        return Clamp(product if self.bias is None else product + self.bias, self.bounds)


@op
class Linear(Weighted):
    """`x @ weight.T + bias`. If `dynamic`, each row of `x` is first rounded to its own int8 grid."""

    x: Node
    weight: Node
    bias: Node | None = None
    bounds: Bounds = UNBOUNDED
    dynamic: bool = False

    def infer(self) -> TensorType:
        return (*self.x.shape[:-1], self.weight.shape[0]), self.x.dtype

    def eval(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.dynamic:
            low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
            step = ((high - low) / 255).clamp(min=1e-30)
            x = (x / step).round() * step
        return bounded(F.linear(x, weight, bias), self.bounds)

    def expand(self) -> Node:
        return self.finish(matmul(self.x, move_axis(self.weight, 0, 1)))


@op
class MatMul(Node):
    """Operands have one rank, at least 2; batch axes broadcast."""

    a: Node
    b: Node

    def infer(self) -> TensorType:
        a, b = self.a.shape, self.b.shape
        return (*broadcast_shape(a[:-2], b[:-2]), a[-2], b[-1]), self.a.dtype

    def eval(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b

    def expand(self) -> Node:
        products = unsqueeze(self.a, -2) * unsqueeze(move_axis(self.b, -1, -2), -3)
        return squeeze(Reduce("sum", products, (self.rank,)), self.rank)


def matmul(a: Node, b: Node) -> Node:
    """As `torch.matmul`."""
    if b.rank == 1:
        product = matmul(a, unsqueeze(b, 1))
        return squeeze(product, product.rank - 1)
    if a.rank == 1:
        product = matmul(unsqueeze(a, 0), b)
        return squeeze(product, product.rank - 2)
    rank = max(a.rank, b.rank)
    return MatMul(with_rank(a, rank), with_rank(b, rank))


@op
class Attention(Node):
    """`softmax(query @ key.T + mask) @ value`, with any scale already in `query`.

    The mask is additive, or boolean with True to keep. As in PyTorch, a row with nothing kept gives zeros.
    """

    query: Node
    key_: Node
    value: Node
    mask: Node | None = None

    def infer(self) -> TensorType:
        batch = broadcast_shape(*(node.shape[:-2] for node in self.inputs))
        return (*batch, self.query.shape[-2], self.value.shape[-1]), self.query.dtype

    def eval(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        batch = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2], () if mask is None else mask.shape[:-2])
        query = query.expand(*batch, -1, -1)
        return F.scaled_dot_product_attention(query, key, value, mask, scale=1.0)

    def expand(self) -> Node:
        scores = MatMul(self.query, move_axis(self.key_, -1, -2))
        if self.mask is None:
            return MatMul(Softmax(scores), self.value)
        bias, row_is_live = _safe_mask(self.mask, self.dtype)
        attended = MatMul(Softmax(scores + bias), self.value)
        return attended if row_is_live is None else attended * row_is_live


def _safe_mask(mask: Node, dtype: torch.dtype) -> tuple[Node, Node | None]:
    """An additive mask that leaves no row all minus infinity, and 0 for each row that was.

    It is all arithmetic, since XNNPACK can neither compare nor select.
    """
    largest = torch.finfo(dtype).max
    if isinstance(mask, Const):
        bias = mask.value if mask.is_float else torch.where(mask.value, 0.0, -math.inf).to(dtype)
        live = bias.amax(-1, keepdim=True) > -math.inf
        return (Const(bias), None) if live.all() else (Const(bias.where(live, 0)), Const(live.to(dtype)))
    kept = Clamp(mask - Clamp(mask, (-largest, math.inf)), (-1, 0)) + 1 if mask.is_float else cast(mask, dtype)
    is_live = Unary("ceil", Clamp(Reduce("mean", kept, (mask.rank - 1,)), (0, 1)))
    if not mask.is_float:
        return (kept - 1) * (largest / 2), is_live
    return binary("max", mask, (0 - is_live) / (1 - is_live)), is_live
