"""Convolution, pooling and resizing, all on NHWC tensors."""

import math
from collections.abc import Iterator
from functools import partial, reduce

import torch
from torch import Tensor
from torch.nn import functional as F

from lowerdeck.ir.node import Node, TensorType, op
from lowerdeck.ir.size import Dim, resolve, static
from lowerdeck.ops.elementwise import UNBOUNDED, Bounds, binary, bounded
from lowerdeck.ops.leaves import Const
from lowerdeck.ops.matrix import MatMul, Weighted
from lowerdeck.ops.movement import (
    Concat,
    Flip,
    Pad,
    Pair,
    Slice,
    around,
    full,
    pad_axis,
    reshape,
    transpose,
    unsqueeze,
    with_axis,
)

Padding = tuple[Pair, Pair]
NO_PADDING: Padding = ((0, 0), (0, 0))


class Windowed(Node):
    """Slides a window over height and width. A last window that does not fit is dropped."""

    x: Node
    kernel: Pair
    stride: Pair
    pad: Padding
    dilation: Pair

    @property
    def extent(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation)]

    def positions(self) -> list[Dim]:
        geometry = zip(self.x.shape[1:3], self.pad, self.extent, self.stride)
        return [(size + sum(pad) - extent) // stride + 1 for size, pad, extent, stride in geometry]

    def infer(self) -> TensorType:
        return (self.x.shape[0], *self.positions(), self.x.shape[3]), self.x.dtype

    def padded(self, x: Tensor, value: float = 0) -> Tensor:
        """As NCHW, for PyTorch's kernels."""
        x = x.permute(0, 3, 1, 2)
        return x if self.pad == NO_PADDING else F.pad(x, (*self.pad[1], *self.pad[0]), value=value)

    def taps(self, padding_value: float = 0) -> Iterator[Node]:
        """For each place in the window, what lies there at every position."""
        x = Pad(self.x, ((0, 0), *self.pad, (0, 0)), padding_value)
        for row in range(self.kernel[0]):
            rows = Slice(x, 1, row * self.dilation[0], self.shape[1], self.stride[0])
            for column in range(self.kernel[1]):
                yield Slice(rows, 2, column * self.dilation[1], self.shape[2], self.stride[1])


@op
class Conv(Windowed, Weighted):
    """`weight` is [outputs, height, width, inputs per group]."""

    x: Node
    weight: Node
    bias: Node | None = None
    stride: Pair = (1, 1)
    pad: Padding = NO_PADDING
    dilation: Pair = (1, 1)
    groups: int = 1
    bounds: Bounds = UNBOUNDED

    def infer(self) -> TensorType:
        _, height, width, _ = static(self.weight.shape)
        self.kernel = height, width
        return (self.x.shape[0], *self.positions(), self.weight.shape[0]), self.x.dtype

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.weight.shape[3] == 1

    def eval(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # oneDNN can write out of bounds when it pads a narrow channels-last image for a dilated kernel.
        even = all(before == after for before, after in self.pad) and self.dilation == (1, 1)
        x, pad = (x.permute(0, 3, 1, 2), [pair[0] for pair in self.pad]) if even else (self.padded(x), [0, 0])
        result = F.conv2d(x, weight.permute(0, 3, 1, 2), bias, self.stride, pad, self.dilation, self.groups)
        return bounded(result.permute(0, 2, 3, 1), self.bounds)

    def expand(self) -> Node:
        """As a matrix product over patches, which also takes weights that are computed at run time."""
        groups, depth = self.groups, self.weight.shape[3]
        patches = Concat(tuple(reshape(tap, (-1, groups, depth)) for tap in self.taps()), 2)
        filters = transpose(reshape(self.weight, (groups, -1, patches.shape[2])), 0, 2, 1)
        return self.finish(reshape(transpose(MatMul(transpose(patches, 1, 0, 2), filters), 1, 0, 2), self.shape))


@op
class ConvTranspose(Weighted):
    """`weight` is laid out as for `Conv`. `crop` trims the full result; a negative amount extends it."""

    x: Node
    weight: Node
    bias: Node | None
    stride: Pair
    crop: Padding
    dilation: Pair = (1, 1)
    groups: int = 1
    bounds: Bounds = UNBOUNDED

    def infer(self) -> TensorType:
        geometry = zip(self.x.shape[1:3], self.weight.shape[1:3], self.stride, self.dilation, self.crop)
        sizes = [(size - 1) * s + (k - 1) * d + 1 - sum(crop) for size, k, s, d, crop in geometry]
        return (self.x.shape[0], *sizes, self.weight.shape[0]), self.x.dtype

    def eval(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        filters = weight.unflatten(0, (self.groups, -1)).permute(0, 4, 1, 2, 3).flatten(0, 1)
        whole = F.conv_transpose2d(x.permute(0, 3, 1, 2), filters, None, self.stride, 0, 0, self.groups, self.dilation)
        result = F.pad(whole, [-amount for amount in (*self.crop[1], *self.crop[0])]).permute(0, 2, 3, 1)
        return bounded(result if bias is None else result + bias, self.bounds)

    def expand(self) -> Node:
        """As a plain convolution of the input with zeros between its elements."""
        x = self.x
        for axis, stride, dilation, (before, after) in zip((1, 2), self.stride, self.dilation, self.crop):
            spread = pad_axis(unsqueeze(x, axis + 1), axis + 1, 0, stride - 1)
            reach = (static(self.weight.shape)[axis] - 1) * dilation
            x = reshape(spread, with_axis(x.shape, axis, x.shape[axis] * stride))
            x = pad_axis(x, axis, reach - before, reach - after - (stride - 1))
        mirrored = Flip(Flip(self.weight, 1), 2)
        return Conv(
            x, mirrored, self.bias, (1, 1), NO_PADDING, self.dilation, self.groups, self.bounds, quant=self.quant
        )


@op
class MaxPool(Windowed):
    x: Node
    kernel: Pair
    stride: Pair
    pad: Padding = NO_PADDING
    dilation: Pair = (1, 1)

    @property
    def keeps_values(self) -> bool:
        return True

    def eval(self, x: Tensor) -> Tensor:
        floor = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
        return F.max_pool2d(self.padded(x, floor), self.kernel, self.stride, 0, self.dilation).permute(0, 2, 3, 1)

    def expand(self) -> Node:
        floor = -math.inf if self.is_float else max(torch.iinfo(self.dtype).min, -(2**31))
        return reduce(lambda a, b: binary("max", a, b).replace(quant=self.quant), self.taps(floor))


@op
class AvgPool(Windowed):
    """The mean of each window. Padding is not counted; the importer expresses PyTorch's other divisors."""

    x: Node
    kernel: Pair
    stride: Pair
    pad: Padding = NO_PADDING
    dilation = (1, 1)

    def eval(self, x: Tensor) -> Tensor:
        pool = partial(F.avg_pool2d, kernel_size=self.kernel, stride=self.stride)
        means = pool(self.padded(x))
        if self.pad != NO_PADDING:
            means = means / pool(self.padded(torch.ones_like(x[:1, :, :, :1])))
        return means.permute(0, 2, 3, 1)

    def as_convolution(self) -> Node:
        """Counting the padding."""
        (channels,) = static(self.shape[3:])
        weight = full((channels, *self.kernel, 1), 1 / math.prod(self.kernel), self.dtype)
        return Conv(self.x, weight, None, self.stride, self.pad, groups=channels)

    def expand(self) -> Node:
        if self.pad == NO_PADDING:
            return self.as_convolution()
        ones = torch.ones(1, *static(self.x.shape[1:3]), 1, dtype=self.dtype)
        return self.as_convolution() / Const(
            F.avg_pool2d(self.padded(ones), self.kernel, self.stride).permute(0, 2, 3, 1)
        )


@op
class Resize(Node):
    """Bilinear, with source positions given by the ratio of the sizes."""

    x: Node
    size: tuple[Dim, Dim]
    align_corners: bool

    def infer(self) -> TensorType:
        return (self.x.shape[0], *self.size, self.x.shape[3]), self.x.dtype

    def eval(self, x: Tensor) -> Tensor:
        size = [resolve(dim) for dim in self.size]
        resized = F.interpolate(x.permute(0, 3, 1, 2), size, mode="bilinear", align_corners=self.align_corners)
        return resized.permute(0, 2, 3, 1)

    def expand(self) -> Node:
        x = self.x
        for axis, before, after in zip((1, 2), static(x.shape[1:3]), static(self.size)):
            impulses = torch.eye(before)[None]
            x = resample(x, axis, F.interpolate(impulses, after, mode="linear", align_corners=self.align_corners)[0].T)
        return x


def resample(x: Node, axis: int, matrix: Tensor) -> Node:
    """Mixes the elements along one axis by a constant [after, before] matrix."""
    if matrix.shape[0] == matrix.shape[1] and torch.equal(matrix, torch.eye(len(matrix))):
        return x
    mixed = MatMul(Const(matrix.to(x.dtype)[None]), around(x, axis))
    return reshape(mixed, with_axis(x.shape, axis, len(matrix)))
