"""Importers of convolutions, matrix products, norms and attention."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch

from lowerdeck import ops
from lowerdeck.errors import require
from lowerdeck.frontend.aten_shapes import repeat_axis
from lowerdeck.frontend.registry import Call, importer, per_axis, require_eval_mode, require_floats
from lowerdeck.ir.node import Node
from lowerdeck.ir.size import product, static
from lowerdeck.ops import Unary, move_axis, reshape, unsqueeze


@importer("convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
def convolution(
    x: Node,
    weight: Node,
    bias: Node | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    call: Call,
    transposed: bool = False,
    output_padding: Any = 0,
) -> Node:
    require_floats(x)
    count = weight.rank - 2
    stride, dilation, extra = (per_axis(values, count) for values in (stride, dilation, output_padding))
    if isinstance(padding, str):
        totals = [(k - 1) * d * (padding == "same") for k, d in zip(static(weight.shape[2:]), dilation)]
        pads = [(total // 2, total - total // 2) for total in totals]
    else:
        pads = [(p, p - more) for p, more in zip(per_axis(padding, count), extra)]
    transposed = transposed or "transpose" in call.name
    if transposed and groups == 1:
        weight = move_axis(weight, 0, 1)
    elif transposed:  # from [inputs, outputs per group, ...]
        by_group = move_axis(reshape(weight, (groups, -1, *weight.shape[1:])), 1, 2)
        weight = reshape(by_group, (-1, *by_group.shape[2:]))
    x, weight = move_axis(ops.with_rank(x, count + 2), 1, -1), move_axis(weight, 1, -1)
    if count == 3:
        x, weight = _stack_depth(x, weight, stride[0], pads[0], dilation[0], groups, transposed)
    elif count == 1:
        x, weight = unsqueeze(x, 1), unsqueeze(weight, 1)
    layer: Callable[..., Node] = ops.ConvTranspose if transposed else ops.Conv
    planar: list[Any] = [(1, *stride)[-2:], ((0, 0), *pads)[-2:], (1, *dilation)[-2:]]
    result = layer(x, weight, bias, *planar, groups)
    batch, channels, *spatial = (1, *call.shape)[-count - 2 :]
    return reshape(move_axis(reshape(result, (batch, *spatial, channels)), -1, 1), call.shape)


def _stack_depth(
    x: Node, weight: Node, stride: int, pad: tuple[int, int], dilation: int, groups: int, transposed: bool
) -> tuple[Node, Node]:
    """Makes a 3D convolution planar: depth joins the batch, and the kernel's depth joins the channels."""
    taps = static(weight.shape)[1]
    reach = (taps - 1) * dilation
    if transposed:
        spread = ops.pad_axis(reshape(x, (*x.shape[:2], 1, -1)), 2, 0, stride - 1)
        x = reshape(spread, (x.shape[0], -1, *x.shape[2:]))
        weight, pad, stride = ops.Flip(weight, 1), (reach - pad[0], reach - pad[1] - (stride - 1)), 1
    x = ops.pad_axis(x, 1, *pad)
    depth = (x.shape[1] - reach - 1) // stride + 1
    slabs = [ops.Slice(x, 1, tap * dilation, depth, stride) for tap in range(taps)]
    grouped = tuple(reshape(slab, (x.shape[0] * depth, *x.shape[2:4], groups, -1)) for slab in slabs)
    stacked = reshape(ops.Concat(grouped, 4), (*grouped[0].shape[:3], -1))
    return stacked, reshape(move_axis(weight, 1, 3), (weight.shape[0], *weight.shape[2:4], -1))


@importer("linear")
def linear(x: Node, weight: Node, bias: Node | None) -> Node:
    if weight.rank == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return ops.Linear(x, weight, bias)
    product = ops.matmul(x, move_axis(weight, 0, -1))
    return product if bias is None else product + bias


@importer("matmul mm bmm mv dot")
def matmul(x: Node, other: Any = None, mat2: Any = None, vec: Any = None, tensor: Any = None) -> Node:
    return ops.matmul(x, other or mat2 or vec or tensor)


@importer("addmm baddbmm")
def addmm(
    x: Node, beta: float, alpha: float, mat1: Any = None, mat2: Any = None, batch1: Any = None, batch2: Any = None
) -> Node:
    product = ops.matmul(mat1 or batch1, mat2 or batch2) * ops.cast(alpha, x.dtype)
    return product + x * ops.cast(beta, x.dtype) if beta else product


def _affine(x: Node, weight: Node | None, bias: Node | None, trailing_axes: int = 0) -> Node:
    def placed(values: Node) -> Node:
        return reshape(values, values.shape + (1,) * trailing_axes)

    x = x if weight is None else x * placed(weight)
    return x if bias is None else x + placed(bias)


def _standardized(x: Node, axes: tuple[int, ...], eps: float) -> Node:
    centered = x - ops.Reduce("mean", x, axes)
    return centered * Unary("rsqrt", ops.Reduce("mean", Unary("square", centered), axes) + eps)


@importer("batch_norm", unused="momentum cudnn_enabled")
def batch_norm(
    x: Node, weight: Node | None, bias: Node | None, running_mean: Any, running_var: Any, training: bool, eps: float
) -> Node:
    if running_mean is None:
        return _affine(_standardized(x, (0, *range(2, x.rank)), eps), weight, bias, x.rank - 2)
    require_eval_mode(not training)
    gain = _affine(Unary("rsqrt", running_var + eps), weight, None)
    return _affine(x, gain, (0 if bias is None else bias) - running_mean * gain, x.rank - 2)


@importer("_native_batch_norm_legit_no_training", unused="momentum")
def frozen_batch_norm(
    x: Node, weight: Any, bias: Any, running_mean: Node, running_var: Node, eps: float, call: Call
) -> list[Node]:
    unused_statistics = [ops.full(shape, 0, dtype) for shape, dtype in call.result_types()[1:]]
    return [batch_norm(x, weight, bias, running_mean, running_var, False, eps), *unused_statistics]


@importer("instance_norm", unused="momentum cudnn_enabled")
def instance_norm(
    x: Node, weight: Any, bias: Any, running_mean: Any, running_var: Any, use_input_stats: bool, eps: float
) -> Node:
    if running_mean is not None:
        return batch_norm(x, weight, bias, running_mean, running_var, use_input_stats, eps)
    return _affine(_standardized(x, tuple(range(2, x.rank)), eps), weight, bias, x.rank - 2)


@importer("group_norm", unused="cudnn_enabled")
def group_norm(x: Node, num_groups: int, weight: Node | None, bias: Node | None, eps: float) -> Node:
    spatial = tuple(range(2, x.rank))

    def group_mean(values: Node) -> Node:
        # Through per-channel means, so that the large tensor keeps its layout.
        per_channel = ops.Reduce("mean", values, spatial)
        groups = reshape(per_channel, (x.shape[0], num_groups, x.shape[1] // num_groups))
        return reshape(ops.broadcast(ops.Reduce("mean", groups, (2,)), groups.shape), per_channel.shape)

    centered = x - group_mean(x)
    gain = _affine(Unary("rsqrt", group_mean(Unary("square", centered)) + eps), weight, None, len(spatial))
    return _affine(centered * gain, None, bias, len(spatial))


@importer("layer_norm rms_norm", unused="cudnn_enable")
def layer_norm(
    x: Node, normalized_shape: list[int], weight: Node | None, eps: float | None, call: Call, bias: Node | None = None
) -> Node:
    rows = reshape(x, (*x.shape[: x.rank - len(normalized_shape)], product(normalized_shape)))
    epsilon = torch.finfo(torch.float32).eps if eps is None else eps
    return _affine(reshape(ops.Normalize(rows, epsilon, call.name == "layer_norm"), x.shape), weight, bias)


@importer("scaled_dot_product_attention")
def attention(
    query: Node,
    key: Node,
    value: Node,
    attn_mask: Node | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Node:
    require_eval_mode(dropout_p == 0)
    if enable_gqa:
        key, value = (repeat_axis(x, x.rank - 3, query.shape[-3] // x.shape[-3], True) for x in (key, value))
    masks = [] if attn_mask is None else [attn_mask]
    if is_causal:
        require(not masks, "it has both a mask and is_causal")
        masks.append(ops.binary("ge", ops.unsqueeze(ops.arange(query.shape[-2]), 1), ops.arange(key.shape[-2])))
    scaled = query * (Unary("rsqrt", ops.cast(query.shape[-1], query.dtype)) if scale is None else scale)
    operands = [scaled, key, value, *masks]
    rank = reduce(max, (operand.rank for operand in operands))
    return ops.Attention(*(ops.with_rank(operand, rank) for operand in operands))
