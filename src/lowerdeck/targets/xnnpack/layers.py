"""XNNPACK lowerings of convolutions, matrix products, pooling and reductions."""

import math
from typing import Any

import torch
from torch import Tensor

from lowerdeck import ops
from lowerdeck.errors import require
from lowerdeck.ir.data import TensorData
from lowerdeck.ir.node import Node
from lowerdeck.ir.size import is_static, product, static
from lowerdeck.lowering.placement import Lowerings, Value
from lowerdeck.ops.windows import Padding
from lowerdeck.targets.xnnpack.values import constant, datatype, emit, reshaped, transposed, value_of

floating = Lowerings("XNNPACK")
int8 = Lowerings("XNNPACK's int8")

_TRANSPOSE_B = 0x01
_KEEP_DIMS = 0x40
_MOST_CACHED_SCORES = 600_000
_FEWEST_QUERIES = 96  # each block packs all keys and values again
_LONGEST_DOT_MEAN = 8192


def _padding(pad: Padding) -> dict[str, Any]:
    (top, bottom), (left, right) = pad
    return {"padding_top": top, "padding_bottom": bottom, "padding_left": left, "padding_right": right}


def _pairs(**pairs: Any) -> dict[str, Any]:
    return {f"{name}_{side}": n for name, pair in pairs.items() for side, n in zip(("height", "width"), pair)}


def _per_channel(scales: Tensor, axis: int) -> Any:
    fields = ("scale", ()), ("channel_dim", axis), ("scale_buffer_idx", TensorData(scales)), ("num_scales", len(scales))
    return "PerChannelQuant", fields


def _float_bias(node: ops.Weighted) -> Value | None:
    return None if node.bias is None else constant(node.bias.eval(), packed=True)


def _parameters(node: ops.Weighted, channels_last: bool = False) -> tuple[Value, Value | None]:
    """The filter and bias. A depthwise filter has its output channels last."""
    datatype(node)
    weight, bias = node.weight, node.bias
    require(isinstance(weight, ops.Const | ops.Weights), "XNNPACK packs weights when it loads")
    require(isinstance(bias, ops.Const | None), "XNNPACK packs biases when it loads")

    def arranged(filters: Tensor) -> Tensor:
        return filters.permute(3, 1, 2, 0) if channels_last else filters

    if not node.quant:
        return constant(arranged(weight.eval()), packed=True), _float_bias(node)
    assert node.x.quant
    require(isinstance(weight, ops.Weights) and weight.bits == 8, "its weights are not int8")
    assert isinstance(weight, ops.Weights)
    scales = weight.scales.reshape(-1)
    sum_scales = scales * node.x.quant.scale
    ratios = sum_scales / node.quant.scale
    require(bool(ratios.max() < 256), "XNNPACK cannot rescale by 256 or more")
    filters = constant(arranged(weight.codes), "qcint8", _per_channel(scales, 3 * channels_last), packed=True)
    if bias is None:
        return filters, None
    codes = (bias.eval().double() / sum_scales).round()
    require(bool(codes.abs().max() < 2**30), "its bias does not fit 32 bits")
    return filters, constant(codes.int(), "qcint32", _per_channel(sum_scales, 0), packed=True)


def _bounds(node: ops.Weighted) -> Any:
    grid = node.quant
    require(not grid or grid.code(node.bounds[0]) < grid.code(node.bounds[1]), "its bounds leave one value")
    return node.bounds


@floating.on(ops.Linear)
def linear_with_integer_weights(node: ops.Linear) -> Value | None:
    weight, x = node.weight, value_of(node.x)
    if not isinstance(weight, ops.Weights) or not isinstance(node.bias, ops.Const | None):
        return None
    if node.dynamic:
        x = Value(
            "XNNConvert", (x,), x.shape, "qdint8", {"quant": ("PerTokenDynamicQuant", (("num_nonbatch_dims", 1),))}
        )
    if weight.bits == 8:
        filters = constant(weight.codes, "qcint8", _per_channel(weight.scales.reshape(-1), 0), packed=True)
    else:
        nibbles = (weight.codes + 8).to(torch.uint8)
        fields = (
            ("scale", ()),
            ("group_size", weight.codes.shape[1] // weight.scales.shape[1]),
            ("scale_buffer_idx", TensorData(weight.scales.bfloat16())),
            ("num_scales", weight.scales.numel()),
        )
        packed = nibbles[:, ::2] | nibbles[:, 1::2] << 4
        filters = constant(packed, "qbint4", ("PerChannelGroupQuant", fields), weight.shape, packed=True)
    return emit("FullyConnected", node, x, filters, _float_bias(node), bounds=node.bounds)


@floating.on(ops.Linear)
@int8.on(ops.Linear)
def linear(node: ops.Linear) -> Value | Node:
    if not isinstance(node.weight, ops.Const | ops.Weights):
        return node.expand()
    return emit("FullyConnected", node, node.x, *_parameters(node), bounds=_bounds(node))


def _convolution(kind: str, node: ops.Conv | ops.ConvTranspose, pad: Padding, **fields: Any) -> Value:
    outputs, *kernel, inputs = static(node.weight.shape)
    fields |= _padding(pad) | _pairs(kernel=kernel, subsampling=node.stride, dilation=node.dilation)
    fields |= {"groups": node.groups, "group_input_channels": inputs, "group_output_channels": outputs // node.groups}
    return emit(kind, node, node.x, *_parameters(node, kind == "DepthwiseConv2d"), bounds=_bounds(node), **fields)


@floating.on(ops.Conv)
@int8.on(ops.Conv)
def conv(node: ops.Conv) -> Value:
    return _convolution("DepthwiseConv2d" if node.is_depthwise else "Conv2d", node, node.pad)


@floating.on(ops.ConvTranspose)
@int8.on(ops.ConvTranspose)
def conv_transpose(node: ops.ConvTranspose) -> Value:
    require(node.dtype == torch.float32, "XNNPACK's half-precision transposed convolution takes float32 weights")
    extra = [max(-after, 0) for _, after in node.crop]
    require(all(e < s for e, s in zip(extra, node.stride)), "XNNPACK extends a result by less than its stride")
    (top, bottom), (left, right) = node.crop
    pad = (top, max(bottom, 0)), (left, max(right, 0))
    return _convolution("ConvTranspose2d", node, pad, **_pairs(adjustment=extra))


@floating.on(ops.MatMul)
def matmul(node: ops.MatMul) -> Value:
    b = node.b
    if not (isinstance(b, ops.Transpose) and b.perm[-2] == b.rank - 1):
        return emit("BatchMatrixMultiply", node, node.a, b)
    # The summed axis is already innermost, which is the cheaper order to pack from.
    perm = (*b.perm[:-2], b.perm[-1], b.perm[-2])
    rows = ops.Transpose(b.x, perm)
    stored = reshaped(value_of(b.x), rows.shape) if rows.is_reshape else transposed(value_of(b.x), *perm)
    return emit("BatchMatrixMultiply", node, node.a, stored, flags=_TRANSPOSE_B)


@floating.on(ops.MaxPool, ops.AvgPool)
@int8.on(ops.MaxPool)
def pool(node: ops.MaxPool | ops.AvgPool) -> Value | Node:
    datatype(node)
    if node.dilation != (1, 1) and node.pad != ops.NO_PADDING:
        return node.replace(x=ops.Pad(node.x, ((0, 0), *node.pad, (0, 0)), -math.inf), pad=ops.NO_PADDING)
    geometry = _pairs(pooling=node.kernel, stride=node.stride, dilation=node.dilation)
    kind = "MaxPooling2d" if isinstance(node, ops.MaxPool) else "AvgPooling2d"
    return emit(kind, node, node.x, **_padding(node.pad), **geometry)


@floating.on(ops.Resize)
def resize(node: ops.Resize) -> Value:
    return emit(
        "StaticResizeBilinear2D", node, node.x, **_pairs(new=static(node.size)), flags=0x08 * node.align_corners
    )


def _columns(x: Node, axis: int) -> Value:
    """As an NHWC tensor, one pixel wide, whose height is the axis. Pooling is fast along channels only."""
    before, length, after = ops.around(x, axis).shape
    if after == 1 and before != 1:
        return reshaped(transposed(reshaped(value_of(x), (before, length)), 1, 0), (1, length, 1, before))
    return reshaped(value_of(x), (before, length, 1, after))


@floating.on(ops.Reduce)
@int8.on(ops.Reduce)
def reduce(node: ops.Reduce) -> Value | Node | None:
    x, axes = node.x, node.axes
    datatype(x)
    if node.quant and x.quant:
        require(node.kind in ("mean", "max"), f"XNNPACK has no int8 {node.kind}")
        require(2**-8 <= x.quant.scale / node.quant.scale < 2**8, "XNNPACK cannot rescale a mean that far")
    if node.kind == "mean" and x.rank == 4 and node.shape == (x.shape[0], 1, 1, x.shape[3]) and x.shape[3] != 1:
        return emit("GlobalAvgPooling2d", node, x, flags=_KEEP_DIMS)
    if node.kind in ("min", "prod"):
        return node.expand() if node.kind == "prod" else ops.Unary("neg", ops.Reduce("max", ops.Unary("neg", x), axes))
    if len(axes) > 1:
        if axes[-1] - axes[0] >= len(axes):
            require(not node.quant or node.keeps_values, "its axes are not adjacent")
            return node.replace(x=node.replace(axes=axes[-1:]), axes=axes[:-1])
        merged = (product(x.shape[: axes[0]]), product(x.shape[a] for a in axes), product(x.shape[axes[-1] + 1 :]))
        return ops.reshape(node.replace(x=ops.reshape(x, merged), axes=(1,)), node.shape)
    (axis,) = axes
    length, is_last = x.shape[axis], product(x.shape[axis + 1 :]) == 1
    if node.kind == "mean" and x.rank == 4 and 1 in x.shape and not is_static([length]):
        # By transposes, since a reshape can infer only one dynamic size.
        first, last = (other for other in range(4) if other not in (axis, x.shape.index(1)))
        perm = (first, axis, x.shape.index(1), last)
        rows = transposed(value_of(x), *perm)
        means = emit("GlobalAvgPooling2d", node, rows, shape=ops.with_axis(rows.shape, 1, 1), flags=_KEEP_DIMS)
        return transposed(means, *ops.inverse(perm))
    if node.kind == "max":
        columns = _columns(x, axis)
        window = _pairs(pooling=(*static([length]), 1), stride=(1, 1), dilation=(1, 1))
        return reshaped(
            emit("MaxPooling2d", node, columns, shape=ops.with_axis(columns.shape, 1, 1), **window), node.shape
        )
    if node.kind == "mean" and (node.quant or not (is_last and is_static([length]) and length <= _LONGEST_DOT_MEAN)):
        rows = reshaped(value_of(x), (product(x.shape[:axis]), length, 1, product(x.shape[axis + 1 :])))
        return reshaped(
            emit("GlobalAvgPooling2d", node, rows, shape=ops.with_axis(rows.shape, 1, 1), flags=_KEEP_DIMS), node.shape
        )
    # A product with ones is several times faster than pooling along the last axis, and sums exactly.
    (count,) = static([length])
    ones = ops.Const(torch.full((1, count), 1 / count if node.kind == "mean" else 1, dtype=x.dtype))
    if is_last:
        return ops.reshape(ops.Linear(ops.reshape(x, x.shape[: axis + 1]), ones), node.shape)
    return ops.reshape(ops.matmul(ones, ops.around(x, axis)), node.shape)


@floating.on(ops.ArgMax)
def argmax(node: ops.ArgMax) -> Value:
    require(node.x.dtype == torch.float32, "XNNPACK finds maxima in float32 only")
    columns = _columns(node.x, node.axis)
    window = _pairs(pooling=static(columns.shape[1:3]))
    # The indices are 32-bit, and move as if they were floats; the runtime widens an int64 output.
    indices = emit("ArgMaxPooling2d", node.x, columns, shape=ops.with_axis(columns.shape, 1, 1), **window)
    return reshaped(indices, node.shape)


@floating.on(ops.Softmax)
def softmax(node: ops.Softmax) -> Value:
    return emit("Softmax", node, node.x)


@floating.on(ops.Attention)
def attention_in_blocks(node: ops.Attention) -> Node | None:
    """Splits by head, then by query, until each block's scores stay in the cache between its three steps."""
    if not all(is_static(operand.shape) for operand in node.inputs):
        return None
    *rows, _ = static(node.shape)
    keys = static(node.key_.shape)[-2]
    blocks = -(-math.prod(rows) * keys // _MOST_CACHED_SCORES)
    axis = next((axis for axis, size in enumerate(rows) if size > 1), None)
    if blocks < 3 or axis is None or (axis == node.rank - 2 and rows[axis] < 2 * _FEWEST_QUERIES):
        return None
    length = max(-(-rows[axis] // blocks), _FEWEST_QUERIES if axis == node.rank - 2 else 1)
    parts = []
    for start in range(0, rows[axis], length):
        cut = {
            name: ops.Slice(x, axis, start, min(length, rows[axis] - start))
            for name in (node.operand_fields if axis < node.rank - 2 else ("query", "mask"))
            if (x := getattr(node, name)) and x.shape[axis] != 1
        }
        parts.append(node.replace(**cut))
    return ops.Concat(tuple(parts), axis)
