"""Importers of views, copies, joins, padding and tensor factories."""

from itertools import accumulate, pairwise
from typing import Any

import torch

from lowerdeck import ops
from lowerdeck.errors import require
from lowerdeck.frontend.aten_indexing import from_start
from lowerdeck.frontend.registry import Call, axis_of, importer
from lowerdeck.ir.node import Node, Operand
from lowerdeck.ir.size import Dim, is_static, maximum, minimum, product, static
from lowerdeck.ops import Concat, Slice, Take, cast, const, reshape


@importer("clone contiguous detach alias lift_fresh positive resolve_conj resolve_neg")
def identity(x: Node) -> Node:
    return x


@importer(
    "view reshape _unsafe_view flatten unflatten squeeze unsqueeze view_as reshape_as ravel",
    unused="size shape sizes dim start_dim end_dim other",
)
def view(x: Node, call: Call) -> Node:
    return reshape(x, call.shape)


@importer("expand expand_as broadcast_to", unused="size other implicit")
def expand(x: Node, call: Call) -> Node:
    return ops.broadcast(x, call.shape)


@importer("copy", unused="x")
def copy(src: Node, call: Call) -> Node:
    return ops.broadcast(reshape(src, src.shape[max(src.rank - len(call.shape), 0) :]), call.shape)


@importer("permute")
def permute(x: Node, dims: list[int]) -> Node:
    return ops.Transpose(x, tuple(axis_of(dim, x.rank) for dim in dims))


@importer("transpose t")
def transpose(x: Node, dim0: int = 0, dim1: int = -1) -> Node:
    a, b = axis_of(dim0, x.rank), axis_of(dim1, x.rank)
    return ops.Transpose(x, tuple({a: b, b: a}.get(axis, axis) for axis in range(x.rank)))


@importer("sym_size")
def size(x: Node, dim: int) -> Dim:
    return x.shape[dim]


@importer("sym_numel")
def numel(x: Node) -> Dim:
    return product(x.shape)


def _position(index: Dim, length: Dim) -> Dim:
    require(not isinstance(index, Node), "its position is read from a tensor")
    return index + length if index < 0 else index


def _clipped(index: Dim | None, length: Dim, default: Dim) -> Dim:
    if index is None or (isinstance(index, int) and index >= 2**62):
        return default if index is None else length
    return minimum(maximum(_position(index, length), 0), length)


@importer("slice", unused="end")
def slice_axis(x: Node, dim: int, start: Dim | None, step: int, call: Call) -> Node:
    axis = axis_of(dim, x.rank)
    return Slice(x, axis, _clipped(start, x.shape[axis], 0), call.shape[axis], step)


@importer("narrow")
def narrow(x: Node, dim: int, start: Dim | Node, length: Dim) -> Node:
    axis = axis_of(dim, x.rank)
    if isinstance(start, Node):
        return Take(x, ops.arange(length) + from_start(start, x.shape[axis]), axis)
    return Slice(x, axis, _position(start, x.shape[axis]), length)


@importer("select")
def select(x: Node, dim: int, index: Dim | Node) -> Node:
    axis = axis_of(dim, x.rank)
    if isinstance(index, Node):
        return Take(x, from_start(index, x.shape[axis]), axis)
    return ops.squeeze(Slice(x, axis, _position(index, x.shape[axis]), 1), axis)


@importer("slice_scatter", unused="end")
def slice_scatter(x: Node, src: Node, dim: int, start: Dim | None, step: int) -> Node:
    axis = axis_of(dim, x.rank)
    first, count, src = _clipped(start, x.shape[axis], 0), src.shape[axis], cast(src, x.dtype)
    if step != 1:
        return ops.Put(x, ops.arange(count) * step + first, src, axis)
    after = Slice(x, axis, first + count, x.shape[axis] - first - count)
    return Concat((Slice(x, axis, 0, first), src, after), axis)


@importer("select_scatter")
def select_scatter(x: Node, src: Node, dim: int, index: Dim) -> Node:
    return slice_scatter(x, ops.unsqueeze(src, axis_of(dim, x.rank)), dim, index, 1)


@importer("split split_with_sizes chunk unsafe_split unsafe_chunk", unused="split_size split_sizes chunks")
def split(x: Node, dim: int, call: Call) -> list[Node]:
    axis = axis_of(dim, x.rank)
    ends = accumulate((shape[axis] for shape, _ in call.result_types()), initial=0)
    return [Slice(x, axis, start, end - start) for start, end in pairwise(ends)]


@importer("unbind")
def unbind(x: Node, dim: int) -> list[Node]:
    return [select(x, dim, index) for index in range(x.shape[dim])]


@importer("cat concat concatenate")
def cat(tensors: list[Node], dim: int, call: Call) -> Node:
    # An empty rank-1 tensor may be joined with anything.
    parts = tuple(cast(part, call.dtype) for part in tensors if part.rank == len(call.shape))
    return Concat(parts, axis_of(dim, len(call.shape)))


@importer("stack")
def stack(tensors: list[Node], dim: int, call: Call) -> Node:
    return cat([ops.unsqueeze(part, dim) for part in tensors], dim, call)


@importer("flip")
def flip(x: Node, dims: list[int]) -> Node:
    for dim in dims if x.rank else ():
        x = ops.Flip(x, axis_of(dim, x.rank))
    return x


@importer("roll")
def roll(x: Node, shifts: list[int], dims: list[int]) -> Node:
    if not dims:
        return reshape(roll(reshape(x, (-1,)), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims) if x.numel and x.rank else ():
        axis = axis_of(dim, x.rank)
        cut = -shift % x.shape[axis]
        x = Concat((Slice(x, axis, cut, x.shape[axis] - cut), Slice(x, axis, 0, cut)), axis)
    return x


def repeat_axis(x: Node, axis: int, times: Dim, each_element: bool) -> Node:
    if times == 1:
        return x
    spread = ops.unsqueeze(x, axis + each_element)
    repeated = ops.broadcast(spread, ops.with_axis(spread.shape, axis + each_element, times))
    return reshape(repeated, ops.with_axis(x.shape, axis, x.shape[axis] * times))


@importer("repeat")
def repeat(x: Node, repeats: list[Dim]) -> Node:
    x = ops.with_rank(x, len(repeats))
    for axis, times in enumerate(repeats):
        x = repeat_axis(x, axis, times, each_element=False)
    return x


@importer("repeat_interleave", unused="output_size")
def repeat_interleave(x: Node, repeats: Dim | Node, dim: int | None) -> Node:
    x, axis = (reshape(x, (-1,)), 0) if dim is None else (x, axis_of(dim, x.rank))
    if isinstance(repeats, ops.Const):
        return Take(x, const(torch.arange(*static([x.shape[axis]])).repeat_interleave(repeats.value)), axis)
    require(not isinstance(repeats, Node), "its repeat counts are read from a tensor")
    return repeat_axis(x, axis, repeats, each_element=True)  # type: ignore[arg-type]


@importer("pad constant_pad_nd")
def pad(x: Node, pad: list[int], mode: str = "constant", value: float | None = 0) -> Node:
    for index, (before, after) in enumerate(zip(pad[::2], pad[1::2])):
        axis = x.rank - 1 - index
        if mode != "constant":
            x = _pad_from_edges(x, axis, before, after, mode)
        elif is_static((before, after)):
            x = ops.pad_axis(x, axis, before, after, value or 0)
        else:
            first, last = (ops.full(ops.with_axis(x.shape, axis, n), value or 0, x.dtype) for n in (before, after))
            require(before >= 0 and after >= 0, "it crops by a dynamic amount")
            x = Concat((first, x, last), axis)
    return x


@importer(" ".join(f"{mode}_pad{n}d" for mode in ("reflection", "replication") for n in (1, 2, 3)))
def edge_pad(x: Node, padding: list[int], call: Call) -> Node:
    return pad(x, padding, "reflect" if call.name.startswith("reflection") else "replicate")


def _pad_from_edges(x: Node, axis: int, before: int, after: int, mode: str) -> Node:
    if mode == "circular":  # PyTorch crops before it wraps
        x = ops.pad_axis(x, axis, min(before, 0), min(after, 0))
        before, after = max(before, 0), max(after, 0)
    length, left, right = x.shape[axis], max(before, 0), max(after, 0)
    first: Node
    last: Node
    if mode == "reflect":
        first, last = (ops.Flip(Slice(x, axis, at, n), axis) for at, n in ((1, left), (length - 1 - right, right)))
    elif mode == "circular":
        first, last = Slice(x, axis, length - left, left), Slice(x, axis, 0, right)
    else:
        edges = ((Slice(x, axis, 0, 1), left), (Slice(x, axis, length - 1, 1), right))
        first, last = (ops.broadcast(edge, ops.with_axis(x.shape, axis, n)) for edge, n in edges)
    return ops.pad_axis(Concat((first, x, last), axis), axis, min(before, 0), min(after, 0))


@importer("pixel_shuffle")
def pixel_shuffle(x: Node, upscale_factor: int, call: Call) -> Node:
    blocks = reshape(x, (product(x.shape[:-3]), call.shape[-3], upscale_factor, upscale_factor, *x.shape[-2:]))
    return reshape(ops.transpose(blocks, 0, 1, 4, 2, 5, 3), call.shape)


@importer("pixel_unshuffle")
def pixel_unshuffle(x: Node, downscale_factor: int, call: Call) -> Node:
    height, width = call.shape[-2:]
    blocks = reshape(x, (product(x.shape[:-3]), x.shape[-3], height, downscale_factor, width, downscale_factor))
    return reshape(ops.transpose(blocks, 0, 1, 3, 5, 2, 4), call.shape)


@importer("unfold")
def unfold(x: Node, dimension: int, size: int, step: int, call: Call) -> Node:
    if x.rank == 0:
        return ops.broadcast(x, call.shape)
    axis = axis_of(dimension, x.rank)
    windows = ops.unsqueeze(ops.arange(call.shape[axis]) * step, 1) + ops.arange(size)
    return ops.move_axis(Take(x, windows, axis), axis + 1, -1)


@importer("diagonal")
def diagonal(x: Node, offset: int, dim1: int, dim2: int, call: Call) -> Node:
    axes = axis_of(dim1, x.rank), axis_of(dim2, x.rank)
    x = ops.transpose(x, *(axis for axis in range(x.rank) if axis not in axes), *axes)
    rows, columns = static(x.shape[-2:])
    start = offset if offset >= 0 else -offset * columns
    return Slice(reshape(x, (*x.shape[:-2], rows * columns)), x.rank - 2, start, call.shape[-1], columns + 1)


@importer("as_strided")
def as_strided(x: Node, size: list[int], stride: list[int], storage_offset: int | None, call: Call) -> Node:
    example = call.examples["x"]
    reach = (storage_offset or 0) + sum((n - 1) * step for n, step in zip(static(size), static(stride)))
    require(example.is_contiguous() and not example.storage_offset(), "it reads a view's underlying memory")
    require(reach < x.numel or 0 in size, "it reads past the tensor")
    positions = torch.arange(x.numel).as_strided(size, stride, storage_offset or 0)
    return Take(reshape(x, (-1,)), const(positions), 0)


@importer("tril triu")
def triangle(x: Node, diagonal: Dim, call: Call) -> Node:
    distance = ops.arange(x.shape[-1]) - ops.unsqueeze(ops.arange(x.shape[-2]), 1)
    kept = ops.binary("ge", *((diagonal, distance) if call.name == "tril" else (distance, diagonal)))
    return ops.where(kept, x, const(0, x.dtype))


@importer(
    "zeros ones empty full zeros_like ones_like empty_like full_like new_zeros new_ones new_empty new_full"
    " empty_strided new_empty_strided empty_permuted scalar_tensor fill zero",
    unused="x size stride dtype physical_layout",
)
def filled(call: Call, fill_value: Any = None, value: Any = None, s: Any = None) -> Node:
    given = next((number for number in (fill_value, value, s) if number is not None), int("ones" in call.name))
    return ops.broadcast(cast(given, call.dtype), call.shape)


@importer("arange", unused="dtype end")
def arange(call: Call, start: Operand = 0, step: Operand = 1) -> Node:
    fixed = is_static(call.shape) and all(isinstance(number, int | float) for number in (start, step))
    require(not fixed, "PyTorch computes a fixed range")
    return ops.arange(call.shape[0], call.dtype) * cast(step, call.dtype) + cast(start, call.dtype)
