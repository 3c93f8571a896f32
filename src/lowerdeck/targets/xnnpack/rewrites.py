"""Rewrites for XNNPACK's costs. They run before quantization, so their new tensors get grids."""

from functools import reduce
from operator import add

from lowerdeck import ops
from lowerdeck.ir.node import Node
from lowerdeck.ir.rewrite import Builder, Rules
from lowerdeck.ir.size import lower
from lowerdeck.transforms.simplify import simplify

_MOST_DEPTHWISE_TAPS = 25  # on every architecture

rewrites = Rules(simplify, on_grids=False)


@rewrites.on(ops.Conv)
def split_large_depthwise(_: Builder, node: ops.Conv) -> Node | None:
    """XNNPACK runs a larger depthwise kernel as one matrix product for each channel, ten times slower.

    Each part takes every n-th row or column, as a dilated kernel, so that it fits the same padded input.
    """
    height, width = node.kernel
    if node.groups != node.shape[3] or not node.is_depthwise or not isinstance(node.weight, ops.Const):
        return None
    if height * width <= _MOST_DEPTHWISE_TAPS:
        return None
    side = int(width > height)
    taps, step = node.kernel[side], node.dilation[side]
    count = -(-taps // max(_MOST_DEPTHWISE_TAPS // node.kernel[1 - side], 1))
    parts = []
    for first in range(count):
        length = len(range(first, taps, count))
        before, after = node.pad[side]
        before, after = before - first * step, after - (taps - 1 - first - (length - 1) * count) * step
        pad, dilation = list(node.pad), list(node.dilation)
        pad[side], dilation[side] = (max(before, 0), max(after, 0)), step * count
        part = node.replace(
            x=ops.pad_axis(node.x, side + 1, min(before, 0), min(after, 0)),
            weight=ops.Slice(node.weight, side + 1, first, length, count),
            bias=None if first else node.bias,
            pad=tuple(pad),
            dilation=tuple(dilation),
            bounds=ops.UNBOUNDED,
        )
        if part.shape != node.shape or min(map(lower, part.x.shape)) < 1:
            return None
        parts.append(part)
    return ops.Clamp(reduce(add, parts), node.bounds)
