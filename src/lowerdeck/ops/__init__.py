"""Each operator once: its fields, its type, its evaluation and its expansion.

These names are also what a user's own lowering builds with (see docs/adding-an-operator.md).
"""

from lowerdeck.ir.node import Node
from lowerdeck.ops import formulas
from lowerdeck.ops.chain import Chain
from lowerdeck.ops.elementwise import (
    UNBOUNDED,
    Binary,
    Cast,
    Clamp,
    Codes,
    Elementwise,
    Elu,
    Requantize,
    Unary,
    Where,
    binary,
    cast,
    relu,
    where,
)
from lowerdeck.ops.leaves import Const, Foreign, Input, SizeValue, State, Weights, const, scalar_of
from lowerdeck.ops.matrix import Attention, Linear, MatMul, Weighted, matmul
from lowerdeck.ops.movement import (
    Broadcast,
    Concat,
    Flip,
    Movement,
    Pad,
    Reshape,
    Slice,
    Take,
    Transpose,
    arange,
    around,
    broadcast,
    broadcast_shape,
    full,
    inverse,
    move_axis,
    pad_axis,
    reshape,
    squeeze,
    transpose,
    unsqueeze,
    with_axis,
    with_rank,
)
from lowerdeck.ops.ordering import Order
from lowerdeck.ops.reduction import ArgMax, Normalize, Reduce, Scan, Softmax
from lowerdeck.ops.scatter import Put
from lowerdeck.ops.windows import NO_PADDING, AvgPool, Conv, ConvTranspose, MaxPool, Resize, Windowed, resample
