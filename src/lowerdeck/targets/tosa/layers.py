"""TOSA lowerings of convolutions, matrix products, pooling and resizing: float and integer together."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowerdeck import ops
from lowerdeck.errors import require
from lowerdeck.ir.node import Node
from lowerdeck.ir.size import static
from lowerdeck.lowering.placement import Value
from lowerdeck.targets.tosa.emitter import INT32_MAX, Emitter, grid, zero_point
from lowerdeck.targets.tosa.lower import clamped, common


def fitted(t: Emitter, node: ops.Windowed) -> tuple[Value, tuple[int, ...]]:
    """The input and padding, adjusted so that the last window ends exactly at the padded edge."""
    x, pad = t[node.x], []
    for axis, extent, stride, (before, _) in zip((1, 2), node.extent, node.stride, node.pad):
        size, positions = static((x.shape[axis], node.shape[axis]))
        reach = (positions - 1) * stride + extent - before
        require(reach > 0, "its windows lie wholly in the padding")
        pad += [before, max(reach - size, 0)]
        x = t.slice(x, axis, 0, min(reach, size))
    return x, tuple(pad)


def weighted(
    t: Emitter,
    node: ops.Weighted,
    name: str,
    x: Value,
    arrange: Callable[[Tensor], Tensor],
    shape: Any,
    **attributes: Any,
) -> Value:
    """A convolution with its bias, rescaling and bounds. `arrange` puts the weights in TOSA's order."""
    weight, channels = node.weight, static(node.weight.shape)[0]
    require(
        isinstance(weight, ops.Const | ops.Weights) and isinstance(node.bias, ops.Const | None),
        "its weights are not constant",
    )
    bias = torch.zeros(channels) if node.bias is None else node.bias.eval()
    if not node.quant:
        filters = t.const(weight.eval() if weight.rank == 2 else arrange(weight.eval()), x.dtype)
        if weight.rank == 2:  # as stored, so that a weight tied to an embedding is shared with it
            filters = t.reshape(filters, arrange(weight.eval()).shape)
        return clamped(t, t.op(name, x, filters, t.const(bias, x.dtype), shape=shape, **attributes), node.bounds, node)

    require(isinstance(weight, ops.Weights) and weight.scales.shape[1] == 1, "its weights are not quantized by channel")
    assert isinstance(weight, ops.Weights)
    filters = t.const(arrange(weight.codes), "INT8")
    gains = weight.codes.reshape(channels, -1).abs().sum(1, dtype=torch.int64)
    units = weight.scales.reshape(-1).double() * grid(node.x).scale

    def convolve(x: Value, input_zp: int, bias: Tensor, dtype: str = "INT32") -> Value:
        codes = bias.round()
        bound = int((gains * x.bound + codes.abs()).max())
        require(bound <= (INT32_MAX if dtype == "INT32" else 2**47 - 1), "its sums could overflow the accumulator")
        offsets = t.const(codes.long(), dtype)
        return t.op(name, x, filters, offsets, shape=shape, dtype=dtype, bound=bound, input_zp=input_zp, **attributes)

    if x.dtype == "INT8":
        total = convolve(x, zero_point(node.x), bias / units)
    elif t.profile.allows(name, x.dtype):
        total = convolve(x, 0, bias / units, "INT48")
    else:  # without the int16 extension, the high and low bytes are convolved apart
        wide, units = t.cast(x, "INT32"), units * 256
        high = t.op("ARITHMETIC_RIGHT_SHIFT", wide, 8, bound=128)
        low = t.op("SUB", t.op("BITWISE_AND", wide, 255), 128, bound=255)
        coarse = convolve(t.cast(high, "INT8"), 0, bias / units)
        fine = convolve(t.cast(low, "INT8"), -128, bias * 0)
        carried = t.op("ARITHMETIC_RIGHT_SHIFT", fine, 8, round=True)
        total = t.op("ADD", coarse, carried, bound=coarse.bound + fine.bound // 256 + 1)
    return clamped(t, t.to_grid(total, units.tolist(), node), node.bounds, node)


def _as_stored(w: Tensor) -> Tensor:
    return w


@common.on(ops.Linear)
def linear(t: Emitter, node: ops.Linear) -> Value:
    outputs, inputs = static(node.weight.shape)
    x = t.reshape(t[node.x], (1, 1, node.x.numel // inputs, inputs))
    geometry = {"pad": (0, 0, 0, 0), "stride": (1, 1), "dilation": (1, 1)}
    result = weighted(t, node, "CONV2D", x, lambda w: w[:, None, None], (*x.shape[:3], outputs), **geometry)
    return t.reshape(result, node.shape)


def by_groups(node: ops.Conv | ops.ConvTranspose) -> Node:
    outputs, inputs = node.weight.shape[0] // node.groups, node.weight.shape[3]
    parts = []
    for group in range(node.groups):
        weight, bias = (part and ops.Slice(part, 0, group * outputs, outputs) for part in (node.weight, node.bias))
        parts.append(node.replace(x=ops.Slice(node.x, 3, group * inputs, inputs), weight=weight, bias=bias, groups=1))
    return ops.Concat(tuple(parts), 3)


@common.on(ops.Conv)
def conv(t: Emitter, node: ops.Conv) -> Value | Node:
    if node.groups > 1 and not node.is_depthwise:
        return by_groups(node)
    x, pad = fitted(t, node)
    name, arrange = "CONV2D", _as_stored
    if node.is_depthwise:
        name, arrange = "DEPTHWISE_CONV2D", lambda w: w.reshape(node.groups, -1, *node.kernel).permute(2, 3, 0, 1)
    return weighted(t, node, name, x, arrange, node.shape, pad=pad, stride=node.stride, dilation=node.dilation)


@common.on(ops.ConvTranspose)
def conv_transpose(t: Emitter, node: ops.ConvTranspose) -> Value:
    require(node.groups == 1 and node.dilation == (1, 1), "TOSA's transposed convolution has no groups or dilation")
    require(all(max(crop) < k for crop, k in zip(node.crop, node.weight.shape[1:3])), "it crops a whole kernel")
    out_pad = tuple(-amount for pair in node.crop for amount in pair)
    return weighted(t, node, "TRANSPOSE_CONV2D", t[node.x], _as_stored, node.shape, out_pad=out_pad, stride=node.stride)


@common.on(ops.MatMul)
def matmul(t: Emitter, node: ops.MatMul) -> Value:
    *batch, rows, columns = static(node.shape)
    depth = static(node.a.shape)[-1]
    # Batch axes along which `b` only repeats are more rows of `a`.
    shared = len(batch)
    while shared and node.b.shape[shared - 1] == 1:
        shared -= 1
    count = math.prod(batch[:shared])
    a = t.reshape(t.broadcast(t[node.a], (*batch, rows, depth)), (count, math.prod(batch[shared:]) * rows, depth))
    b = t.reshape(t.broadcast(t[node.b], (*batch[:shared], *node.b.shape[shared:])), (count, depth, columns))
    shape = (count, a.shape[1], columns)
    if not node.quant:
        return t.reshape(t.op("MATMUL", a, b, shape=shape), node.shape)
    unit, zero_points = grid(node.a).scale * grid(node.b).scale, [zero_point(node.a), zero_point(node.b)]
    if a.dtype != b.dtype:
        a, b = (t.rescale(x, 1.0, "INT16", zp) if x.dtype == "INT8" else x for x, zp in zip((a, b), zero_points))
        zero_points = [0, 0]
    dtype, bound = "INT32" if a.dtype == "INT8" else "INT48", a.bound * b.bound * depth
    require(bound <= (INT32_MAX if dtype == "INT32" else 2**47 - 1), "its sums could overflow the accumulator")
    product = t.op("MATMUL", a, b, shape=shape, dtype=dtype, bound=bound, a_zp=zero_points[0], b_zp=zero_points[1])
    return t.reshape(t.to_grid(product, unit, node), node.shape)


@common.on(ops.MaxPool)
def max_pool(t: Emitter, node: ops.MaxPool) -> Value:
    require(node.dilation == (1, 1), "TOSA's pooling has no dilation")
    x, pad = fitted(t, node)
    return t.op("MAX_POOL2D", x, shape=node.shape, kernel=node.kernel, stride=node.stride, pad=pad)


@common.on(ops.AvgPool)
def avg_pool(t: Emitter, node: ops.AvgPool) -> Value:
    x, pad = fitted(t, node)
    zero = zero_point(node.x)
    geometry: dict[str, Any] = {"kernel": node.kernel, "stride": node.stride, "pad": pad}
    means = t.op("AVG_POOL2D", x, shape=node.shape, bound=x.bound, input_zp=zero, output_zp=zero, **geometry)
    return means if node.quant == node.x.quant else t.to_grid(means, grid(node.x).scale, node, zero)


@common.on(ops.Resize)
def resize(t: Emitter, node: ops.Resize) -> Value:
    scale: list[int] = []
    offset: list[int] = []
    border: list[int] = []
    for before, after in zip(static(node.x.shape[1:3]), static(node.size)):
        require(max(before, after) < 16384, "TOSA resizes images below 16384 pixels")
        # Output pixel i reads the input at (i * denominator + start) / numerator.
        aligned = node.align_corners and min(before, after) > 1
        require(aligned or not node.align_corners or before == 1, "it aligns the corners of one pixel")
        terms = (after - 1, before - 1, 0) if aligned else (2 * after, 2 * before, before - after)
        numerator, denominator, start = (term // math.gcd(*terms) for term in terms)
        end = (after - 1) * denominator + start - (before - 1) * numerator
        fits = numerator <= min(2048, 256 * denominator) and denominator < 16 * numerator
        require(fits and -16 * numerator <= end < numerator and start < 16 * numerator, "its ratio is beyond TOSA's")
        scale, offset, border = [*scale, numerator, denominator], [*offset, start], [*border, end]
    geometry: dict[str, Any] = {
        "scale": tuple(scale),
        "offset": tuple(offset),
        "border": tuple(border),
        "mode": "BILINEAR",
    }
    if not node.quant:
        return t.op("RESIZE", t[node.x], shape=node.shape, **geometry)
    gain, x = scale[0] * scale[2], t[node.x]
    total = t.op(
        "RESIZE", x, shape=node.shape, dtype="INT32" if x.dtype == "INT8" else "INT48", bound=x.bound * gain, **geometry
    )
    if zero_point(node.x):
        total = t.op("SUB", total, zero_point(node.x) * gain, bound=total.bound)
    return t.to_grid(total, grid(node.x).scale / gain, node)
