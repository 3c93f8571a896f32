"""XNNPACK lowerings of elementwise and movement operators, and the choice between int8 and float."""

import math
from collections.abc import Callable

import torch

from lowerdeck import ops
from lowerdeck.errors import Decline, require
from lowerdeck.ir.node import Node
from lowerdeck.ir.quant import Quant
from lowerdeck.ir.size import is_static, static
from lowerdeck.lowering.placement import REFERENCE, F, Value, as_float_island, touches_grid
from lowerdeck.targets.xnnpack.layers import floating, int8
from lowerdeck.targets.xnnpack.values import (
    constant,
    datatype,
    emit,
    or_zero,
    per_tensor,
    reshaped,
    transposed,
    value_of,
)

_UNARY = {
    "abs": "Abs", "neg": "Negate", "square": "Square", "sqrt": "SquareRoot", "exp": "Exp", "log": "Log",
    "sin": "Sin", "cos": "Cos", "tanh": "Tanh", "sigmoid": "Sigmoid", "gelu": "Gelu", "hardswish": "Hardswish",
    "floor": "Floor", "ceil": "Ceiling",
}  # fmt: skip
_BINARY = {
    "add": "Add", "sub": "Subtract", "mul": "Multiply", "div": "Div", "min": "Minimum", "max": "Maximum",
    "prelu": "PReLU",
}  # fmt: skip
# Their formulas need no comparison, so they stay in the delegate. XNNPACK's own rsqrt is NaN at zero.
_NARROW = 4
_TILE = 32
_BY_FORMULA = "silu hardsigmoid gelu_tanh reciprocal rsqrt trunc sign round atan acos asin cosh acosh".split()
_MOST_CONCATENATED = 5


def lower(node: Node) -> Value | Node:
    if isinstance(node, ops.Requantize) or not touches_grid(node):
        return floating.lower(node)
    try:
        activations = [node.x] if isinstance(node, ops.Weighted) else [n for n in node.inputs if n.is_float]
        require(node.quant and all(operand.quant for operand in activations), "it mixes int8 and float")
        return int8.lower(node)
    except Decline:
        if isinstance(node, ops.Movement):
            raise  # the kernels move int8 as it is
        return as_float_island(node)


@floating.on(ops.Unary)
def unary(node: ops.Unary) -> Value | Node | None:
    datatype(node.x)
    if node.kind in _UNARY:
        return emit(_UNARY[node.kind], node, node.x)
    return node.expand() if node.kind in _BY_FORMULA else None


@floating.on(ops.Binary)
def binary(node: ops.Binary) -> Value | None:
    if (slope := ops.scalar_of(node.b)) is not None and node.kind == "prelu":
        return emit("LeakyReLU", node, node.a, negative_slope=slope)
    if node.kind == "prelu":
        require(isinstance(node.b, ops.Const), "its slopes are computed at run time")
    return emit(_BINARY[node.kind], node, node.a, node.b) if node.kind in _BINARY else None


@int8.on(ops.Binary)
def int8_binary(node: ops.Binary) -> Value | None:
    assert node.quant and node.a.quant and node.b.quant
    a, b = node.a.quant.scale, node.b.quant.scale
    if node.kind == "mul":
        require(2**-16 <= a * b / node.quant.scale < 2**8, "XNNPACK cannot rescale a product that far")
    else:
        require(all(2**-10 <= s / node.quant.scale < 2**8 for s in (a, b)), "XNNPACK cannot rescale a sum that far")
    return emit(_BINARY[node.kind], node, node.a, node.b) if node.kind in ("add", "sub", "mul") else None


@floating.on(ops.Clamp)
def clamp(node: ops.Clamp) -> Value:
    return emit("Clamp", node, node.x, bounds=node.bounds)


@floating.on(ops.Elu)
def elu(node: ops.Elu) -> Value:
    require(node.alpha > 0, "XNNPACK's ELU needs a positive alpha")
    return emit("ELU", node, node.x, alpha=node.alpha)


@int8.on(ops.Chain)
def gated_table(node: ops.Chain) -> Value | None:
    """XNNPACK makes one table of a line of steps from int8 to int8, which SiLU's fork would break."""
    if node.label != "silu":
        return None
    gate = emit("Sigmoid", node.replace(quant=Quant.covering(0, 1)), node.x)
    assert node.quant and node.x.quant
    require(2**-8 <= node.x.quant.scale / node.quant.scale < 2**15, "XNNPACK cannot rescale a product that far")
    return emit("Multiply", node, node.x, gate)


@floating.on(ops.Requantize, ops.Cast)
def convert(node: ops.Requantize | ops.Cast) -> Value:
    x = node.x
    if x.quant and node.quant:  # XNNPACK's direct conversion keeps only eight bits of the ratio
        return emit("Convert", node, emit("Convert", ops.Requantize(x), x))
    if x.dtype in (torch.int8, torch.uint8) and node.dtype == torch.float32:
        dtype = "qint8" if x.dtype == torch.int8 else "quint8"
        return emit("Convert", node, Value(REFERENCE, (), x.shape, dtype, {"quant": per_tensor(Quant(1.0))}, x))
    return emit("Convert", node, x)


def movement(*operators: type[Node]) -> Callable[[F], F]:
    return lambda lowering: floating.on(*operators)(int8.on(*operators)(lowering))


@movement(ops.Reshape)
def reshape(node: ops.Reshape) -> Value:
    datatype(node)
    return reshaped(value_of(node.x), node.shape)


@int8.on(ops.Transpose)
def shuffle_channels(node: ops.Transpose) -> Value | None:
    """Each tiny matrix of bytes would cost a whole tile, so channels trade places as long rows."""
    last = node.rank - 1
    if node.perm != (*range(last - 1), last, last - 1) or not is_static(node.shape):
        return None
    *leading, rows, columns = static(node.x.shape)
    if not 1 < min(rows, columns) <= _NARROW or rows * columns > _TILE**2 or (count := math.prod(leading)) < _TILE:
        return None
    planes = transposed(reshaped(value_of(node.x), (count, rows * columns)), 1, 0)
    planes = transposed(reshaped(planes, (rows, columns, count)), 1, 0, 2)
    return reshaped(transposed(reshaped(planes, (rows * columns, count)), 1, 0), node.shape)


@movement(ops.Transpose)
def transpose(node: ops.Transpose) -> Value:
    return transposed(value_of(node.x), *node.perm)


@movement(ops.Slice)
def slice_axis(node: ops.Slice) -> Value | Node | None:
    x = value_of(node.x)
    offsets = ops.with_axis((0,) * node.rank, node.axis, *static([node.start]))
    sizes = ops.with_axis([or_zero(size) for size in node.shape], node.axis, *static([node.length]))
    if node.step != 1:
        return node.expand()
    return emit("StaticSlice", node, x, num_dims=node.rank, offsets=offsets, sizes=sizes)


@movement(ops.Concat)
def concat(node: ops.Concat) -> Value | Node:
    datatype(node)
    if len(node.parts) > _MOST_CONCATENATED:
        return node.in_groups(_MOST_CONCATENATED)
    return emit(f"Concatenate{len(node.parts)}", node, *node.parts, axis=node.axis)


@movement(ops.Pad)
def pad(node: ops.Pad) -> Value:
    before, after = zip(*node.pads)
    value = node.quant.snap(torch.tensor(float(node.value))).item() if node.quant else node.value
    return emit("StaticConstantPad", node, node.x, pre_paddings=before, post_paddings=after, padding_value=value)


@movement(ops.Broadcast)
def broadcast(node: ops.Broadcast) -> Value | Node:
    x = value_of(node.x)
    repeats = static(after if before != after else 1 for before, after in zip(x.shape, node.shape))
    if node.quant:
        return node.expand()
    for axis, count in enumerate(repeats):
        if count != 1:
            ones = torch.ones(static(ops.with_axis((1,) * node.rank, axis, count)), dtype=node.dtype)
            x = emit("Multiply", node, x, constant(ones), shape=ops.with_axis(x.shape, axis, count))
    return x


@movement(ops.Flip, ops.Take)
@floating.on(ops.Scan)
def as_slices(node: ops.Flip | ops.Take | ops.Scan) -> Node | None:
    datatype(node)
    if isinstance(node, ops.Flip):
        require(is_static([node.shape[node.axis]]) and node.expand().expand(), "its axis is long")
    return node.expand()
