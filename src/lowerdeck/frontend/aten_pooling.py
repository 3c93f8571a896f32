"""Importers of pooling and resizing, in one to three dimensions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lowerdeck import ops
from lowerdeck.frontend.aten_indexing import gather
from lowerdeck.frontend.aten_shapes import repeat_axis
from lowerdeck.frontend.registry import Call, KeepWhole, importer, per_axis, require_floats
from lowerdeck.ir.node import Node
from lowerdeck.ir.size import is_static, product, static
from lowerdeck.ops import move_axis, reshape


def _each_dimension(*patterns: str) -> str:
    return " ".join(pattern.format(count) for pattern in patterns for count in (1, 2, 3))


def _dimensions(call: Call) -> int:
    return int(next(character for character in call.name if character.isdigit()))


def _slide(x: Node, count: int, layer: Callable[..., Node], *settings: tuple[Sequence[Any], Any]) -> Node:
    """Applies a planar NHWC `layer` over the last `count` axes. Each setting has a neutral value."""
    rank = x.rank
    x = move_axis(ops.with_rank(x, count + 2), 1, -1)
    batch, channels = x.shape[0], x.shape[-1]
    planes = reshape(x, (product(x.shape[: max(count - 1, 1)]), *(1, *x.shape[1:-1])[-2:], channels))
    pooled = layer(planes, *((neutral, *values)[-2:] for values, neutral in settings))
    spatial = pooled.shape[3 - min(count, 2) : 3]
    if count == 3:
        columns = reshape(pooled, (batch, x.shape[1], product(spatial), channels))
        pooled = layer(columns, *((values[0], neutral) for values, neutral in settings))
        spatial = (pooled.shape[1], *spatial)
    result = move_axis(reshape(pooled, (batch, *spatial, channels)), -1, 1)
    return reshape(result, result.shape[-rank:])


def _overhangs(extents: Sequence[int], stride: Sequence[int], padding: Sequence[int], ceil_mode: bool) -> list[int]:
    """How far past the padding `ceil_mode` lets a window reach; none may start beyond the input."""
    return [min(s - 1, extent - 1 - p) if ceil_mode else 0 for extent, s, p in zip(extents, stride, padding)]


@importer(_each_dimension("avg_pool{}d"))
def avg_pool(
    x: Node,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    count_include_pad: bool,
    call: Call,
    divisor_override: int | None = None,
) -> Node:
    require_floats(x)
    count = _dimensions(call)
    kernel, stride, padding = (per_axis(values, count) for values in (kernel_size, stride or kernel_size, padding))
    overhangs = _overhangs(kernel, stride, padding, ceil_mode)

    def layer(planes: Node, kernel: Any, stride: Any, counted: Any, uncounted: Any) -> Node:
        return ops.AvgPool(ops.Pad(planes, ((0, 0), *counted, (0, 0))), kernel, stride, uncounted)

    whole = [(p, p + overhang) for p, overhang in zip(padding, overhangs)]
    counted, uncounted = [(0, 0)] * count, whole
    if divisor_override:
        counted, uncounted = uncounted, counted
    elif count_include_pad:
        counted, uncounted = [(p, p) for p in padding], [(0, overhang) for overhang in overhangs]
    means = _slide(x, count, layer, (kernel, 1), (stride, 1), (counted, (0, 0)), (uncounted, (0, 0)))
    return means * (math.prod(kernel) / divisor_override) if divisor_override else means


@importer(_each_dimension("max_pool{}d", "max_pool{}d_with_indices"))
def max_pool(x: Node, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool, call: Call) -> Any:
    count = _dimensions(call)
    given = (kernel_size, stride or kernel_size, padding, dilation)
    kernel, stride, padding, dilation = (per_axis(values, count) for values in given)
    overhangs = _overhangs([(k - 1) * d + 1 for k, d in zip(kernel, dilation)], stride, padding, ceil_mode)
    pads = [(p, p + overhang) for p, overhang in zip(padding, overhangs)]
    values = _slide(x, count, ops.MaxPool, (kernel, 1), (stride, 1), (pads, (0, 0)), (dilation, 1))
    if not call.name.endswith("indices"):
        return values
    windows = []
    for size, positions, k, s, p, d in zip(
        *map(static, (x.shape[-count:], call.shape[-count:])), kernel, stride, padding, dilation
    ):
        taps = torch.arange(positions)[:, None] * s - p + torch.arange(k) * d
        inside = (taps >= 0) & (taps < size)
        first_inside = taps.gather(1, inside.int().argmax(1, keepdim=True)).clamp(0, size - 1)
        windows.append(taps.where(inside, first_inside))
    return [values, _window_maxima(x, windows)[1]]


def _window_maxima(x: Node, windows: list[Tensor]) -> list[Node]:
    """Values and flat positions of the maxima, given each axis's [position, tap] indices."""
    count = len(windows)
    leading, spatial = x.shape[:-count], static(x.shape[-count:])
    table = torch.zeros((1, 1), dtype=torch.int64)
    for size, taps in zip(spatial, windows):
        table = (table[:, None, :, None] * size + taps[None, :, None, :]).flatten(2).flatten(0, 1)
    patches = ops.Take(reshape(x, (product(leading), product(spatial))), ops.Const(table), 1)
    winner = ops.ArgMax(patches, 2, patches.shape[:2])
    positions = gather(ops.Const(table.T), 0, winner)
    shape = (*leading, *(len(taps) for taps in windows))
    return [reshape(ops.Reduce("max", patches, (2,)), shape), reshape(positions, shape)]


def _adaptive_spans(size: int, positions: int) -> tuple[Tensor, Tensor]:
    index = torch.arange(positions)[:, None]
    return index * size // positions, -(-(index + 1) * size // positions)


def _evenly(x: Node, call: Call, layer: Callable[..., Node], kind: str) -> Node | None:
    """An adaptive pool whose windows are all alike."""
    count = _dimensions(call)
    sizes, wanted = x.shape[-count:], call.shape[-count:]
    if all(after in (1, before) for before, after in zip(sizes, wanted)):
        return ops.Reduce(kind, x, tuple(axis for axis in range(x.rank) if x.shape[axis] != call.shape[axis]))
    if not is_static(sizes):
        raise KeepWhole("over a dynamic size, only ExecuTorch's 2D average kernel adapts its windows")
    if 0 in wanted or any(before % after for before, after in zip(static(sizes), static(wanted))):
        return None
    kernel = [before // after for before, after in zip(sizes, wanted)]
    return _slide(x, count, layer, (kernel, 1), (kernel, 1))


@importer(_each_dimension("adaptive_avg_pool{}d", "_adaptive_avg_pool{}d"), unused="output_size")
def adaptive_avg_pool(x: Node, call: Call) -> Node:
    require_floats(x)
    if even := _evenly(x, call, ops.AvgPool, "mean"):
        return even
    for axis in range(x.rank - _dimensions(call), x.rank):
        size, positions = static((x.shape[axis], call.shape[axis]))
        start, end = _adaptive_spans(size, positions)
        x = ops.resample(x, axis, ((torch.arange(size) >= start) & (torch.arange(size) < end)) / (end - start))
    return x


@importer(_each_dimension("adaptive_max_pool{}d"), unused="output_size")
def adaptive_max_pool(x: Node, call: Call) -> list[Node]:
    count = _dimensions(call)
    windows = []
    for size, positions in zip(static(x.shape[-count:]), static(call.shape[-count:])):
        start, end = _adaptive_spans(size, positions)
        windows.append(torch.minimum(start + torch.arange(int((end - start).max())), end - 1))
    values, positions_of_maxima = _window_maxima(x, windows)
    return [_evenly(x, call, ops.MaxPool, "max") or values, positions_of_maxima]


@importer(
    _each_dimension("upsample_nearest{}d", "_upsample_nearest_exact{}d")
    + " upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d"
    " _upsample_bilinear2d_aa _upsample_bicubic2d_aa",
    unused="output_size",
)
def upsample(
    x: Node,
    call: Call,
    align_corners: bool | None = None,
    scale_factors: list[float] | None = None,
    scales: float | None = None,
    scales_d: float | None = None,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Node:
    if "nearest" not in call.name:
        require_floats(x)
    count = x.rank - 2
    factors = scale_factors or [scales_d, scales_h, scales_w or scales][-count:]
    sizes, wanted = x.shape[2:], call.shape[2:]
    by_size = all(
        factor is None or align_corners or after * factor.as_integer_ratio()[1] == before * factor.as_integer_ratio()[0]
        for factor, before, after in zip((None if f is None else float(f) for f in factors), sizes, wanted)
        if not is_static([before]) or before
    )
    repeats = "nearest" in call.name and by_size and all(after % before == 0 for before, after in zip(sizes, wanted))
    if not (repeats or is_static(wanted)):
        raise KeepWhole("only ExecuTorch's CPU kernels resize to a dynamic size: in 2D, by a size or a whole factor")
    if call.name == "upsample_bilinear2d" and by_size:
        return move_axis(ops.Resize(move_axis(x, 1, -1), (wanted[0], wanted[1]), bool(align_corners)), -1, 1)
    for axis, factor in enumerate(factors, 2):
        before, after = x.shape[axis], call.shape[axis]
        if "nearest" in call.name and by_size and after % before == 0:
            x = repeat_axis(x, axis, after // before, each_element=True)
            continue
        # PyTorch's own kernel, run on impulses, gives its exact weights for this axis.
        before, after = static((before, after))
        impulses = torch.eye(before).reshape(1, before, *[1] * (count - 1), before)
        options = [] if align_corners is None else [align_corners]
        kernel = getattr(torch.ops.aten, call.name).default
        size, ratios = [1] * (count - 1) + [after], [None] * (count - 1) + [factor]
        matrix = kernel(impulses, size, *options, *ratios).reshape(before, after).T
        x = ops.Take(x, ops.Const(matrix.argmax(1)), axis) if "nearest" in call.name else ops.resample(x, axis, matrix)
    return x
