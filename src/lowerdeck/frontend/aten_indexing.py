"""Importers of lookups and scatters. Each becomes one `Take` or `Put` along a flattened axis."""

from typing import Any

import torch

from lowerdeck import ops
from lowerdeck.errors import require
from lowerdeck.frontend.registry import Call, axis_of, importer
from lowerdeck.ir.node import Node, Operand
from lowerdeck.ir.size import Dim, product, static
from lowerdeck.ops import Put, Take, cast, reshape


@importer("embedding", unused="padding_idx scale_grad_by_freq sparse")
def embedding(weight: Node, indices: Node) -> Node:
    return Take(weight, indices, 0)


@importer("index_select")
def index_select(x: Node, dim: int, index: Node, call: Call) -> Node:
    return reshape(Take(ops.with_rank(x, max(x.rank, 1)), reshape(index, (-1,)), axis_of(dim, x.rank)), call.shape)


def from_start(index: Node, length: Dim) -> Node:
    """Negative indices count from the end."""
    index = root = cast(index, torch.int64)
    while isinstance(root, ops.Movement) and len(root.inputs) == 1:
        root = root.inputs[0]
    if isinstance(root, ops.Const) and bool((root.value >= 0).all()):
        return index
    return index + cast(ops.binary("gt", 0, index), torch.int64) * length


def _flat_index(indices: list[Node], lengths: Any) -> Node:
    flat = indices[0]
    for index, length in zip(indices[1:], lengths[1:]):
        flat = flat * length + index
    return flat


def _advanced(x: Node, indices: list[Node | None]) -> tuple[Node, Node, int, tuple[int, ...]]:
    """NumPy-style indexing as (x with the indexed axes merged, index, merged axis, the permutation used)."""
    spelled: list[Node | None] = []
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            require(isinstance(index, ops.Const), "the size of its result depends on the data")
            spelled += [ops.Const(column) for column in index.eval().nonzero(as_tuple=True)]
        else:
            spelled.append(index)
    given = {axis: index for axis, index in enumerate(spelled) if index is not None}
    axes, others = list(given), [axis for axis in range(x.rank) if axis not in given]
    at = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    perm = (*others[:at], *axes, *others[at:])
    lengths = [x.shape[axis] for axis in axes]
    flat = _flat_index([from_start(index, x.shape[axis]) for axis, index in given.items()], lengths)
    shape = [x.shape[axis] for axis in others]
    return reshape(ops.Transpose(x, perm), (*shape[:at], product(lengths), *shape[at:])), flat, at, perm


@importer("index _unsafe_index")
def index(x: Node, indices: list[Node | None]) -> Node:
    return Take(*_advanced(x, indices)[:3])


@importer("take")
def take(x: Node, index: Node) -> Node:
    return Take(reshape(x, (-1,)), from_start(index, product(x.shape)), 0)


@importer("masked_scatter")
def masked_scatter(x: Node, mask: Node, source: Node, call: Call) -> Node:
    mask = ops.broadcast(mask, call.shape)
    kept = cast(reshape(mask, (-1,)), torch.int64)
    # Where the mask is off, the position is 0 and what is read there is dropped.
    positions = reshape((ops.Scan("sum", kept, 0) - 1) * kept, call.shape)
    return ops.where(mask, Take(reshape(source, (-1,)), positions, 0), x)


@importer("index_put _unsafe_index_put")
def index_put(x: Node, indices: list[Node | None], values: Node, accumulate: bool) -> Node:
    values = cast(values, x.dtype)
    *skipped, mask = indices
    if mask is not None and mask.dtype == torch.bool and not any(skipped) and values.numel == 1:
        mask, value = reshape(mask, mask.shape + (1,) * (x.rank - len(skipped) - mask.rank)), reshape(values, ())
        return ops.where(mask, x + value if accumulate else value, x)
    merged, flat, axis, perm = _advanced(x, indices)
    taken = Take(merged, flat, axis).shape
    values = ops.broadcast(reshape(values, values.shape[max(values.rank - len(taken), 0) :]), taken)
    values = reshape(values, ops.with_axis(merged.shape, axis, product(flat.shape)))
    written = Put(merged, reshape(flat, (-1,)), values, axis, accumulate)
    return ops.Transpose(reshape(written, (x.shape[axis] for axis in perm)), ops.inverse(perm))


@importer("index_copy index_add")
def index_copy(x: Node, dim: int, index: Node, source: Node, call: Call, alpha: Operand = 1) -> Node:
    x, source = (ops.with_rank(node, max(x.rank, 1)) for node in (x, source * cast(alpha, x.dtype)))
    written = Put(x, reshape(index, (-1,)), source, axis_of(dim, x.rank), call.name == "index_add")
    return reshape(written, call.shape)


def element_positions(x: Node, dim: int, index: Node) -> Node:
    """Where `gather` and `scatter` find each element in the flattened `x`."""
    index = cast(ops.with_rank(index, max(x.rank, 1)), torch.int64)
    along = axis_of(dim, x.rank)
    positions = index * product(x.shape[along + 1 :])
    offsets = ops.const(0)
    for axis, length in enumerate(index.shape):
        if axis != along and length != 1:
            steps = reshape(ops.arange(length), ops.with_axis((1,) * index.rank, axis, length))
            offsets = offsets + steps * product(x.shape[axis + 1 :])
    return positions + offsets


@importer("gather", unused="sparse_grad")
def gather(x: Node, dim: int, index: Node) -> Node:
    if index.numel == 0:
        return ops.full(index.shape, 0, x.dtype)
    return reshape(Take(reshape(x, (-1,)), element_positions(x, dim, index), 0), index.shape)


@importer("scatter scatter_add")
def scatter(
    x: Node, dim: int, index: Node, call: Call, src: Node | None = None, value: Any = 0, reduce: str | None = None
) -> Node:
    kind = "sum" if call.name == "scatter_add" else {"add": "sum", "multiply": "prod", None: None}[reduce]
    return _scattered(x, dim, index, ops.full(index.shape, value, x.dtype) if src is None else src, kind)


def _scattered(x: Node, dim: int, index: Node, values: Node, kind: str | None) -> Node:
    """`values` are written if `kind` is None, and else reduced into what is there."""
    if index.numel == 0:
        return x
    whole, index, values = (ops.with_rank(node, max(x.rank, 1)) for node in (x, index, values))
    for axis, length in enumerate(index.shape):
        values = ops.Slice(values, axis, 0, length)
    if kind in (None, "sum"):
        positions = reshape(element_positions(x, dim, index), (-1,))
        return reshape(Put(reshape(x, (-1,)), positions, reshape(values, (-1,)), 0, kind == "sum"), x.shape)
    # No kernel scatters a product or an extreme, so each position along the axis meets each index.
    along = axis_of(dim, x.rank)
    for axis in set(range(x.rank)) - {along}:
        (missing,) = static([x.shape[axis] - index.shape[axis]])
        index, values = (ops.pad_axis(node, axis, 0, missing, fill) for node, fill in ((index, -1), (values, 0)))
    slots = reshape(ops.arange(whole.shape[along]), (-1,) + (1,) * (whole.rank - along))
    hits = ops.binary("eq", ops.unsqueeze(index, along), slots)
    unchanged = ops.const(1, x.dtype) if kind == "prod" else ops.unsqueeze(whole, along + 1)
    arrived = ops.Reduce(kind, ops.where(hits, ops.unsqueeze(values, along), unchanged), (along + 1,))
    return ops.binary("mul" if kind == "prod" else kind, x, reshape(arrived, x.shape))


@importer("scatter_reduce")
def scatter_reduce(x: Node, dim: int, index: Node, src: Node, reduce: str, include_self: bool) -> Node:
    require(x.dtype != torch.bool, "it reduces booleans")
    kind = {"mean": "sum", "amax": "max", "amin": "min"}.get(reduce, reduce)
    start = x
    if not include_self:  # any of the arrivals is a neutral start for an extreme
        neutral = src if kind in ("max", "min") else ops.full(index.shape, kind == "prod", x.dtype)
        start = _scattered(x, dim, index, neutral, None)
    result = _scattered(start, dim, index, src, kind)
    if reduce != "mean":
        return result
    ones = ops.full(index.shape, 1, x.dtype)
    counts = _scattered(ops.full(x.shape, include_self, x.dtype), dim, index, ones, "sum")
    return ops.binary("div" if x.is_float else "floordiv", result, ops.binary("max", counts, 1))


@importer("index_reduce")
def index_reduce(x: Node, dim: int, index: Node, source: Node, reduce: str, include_self: bool) -> Node:
    spread = reshape(index, (-1,) + (1,) * (x.rank - 1 - axis_of(dim, x.rank)) if x.rank else ())
    return scatter_reduce(x, dim, ops.broadcast(spread, source.shape), source, reduce, include_self)


@importer("one_hot", unused="num_classes")
def one_hot(x: Node, call: Call) -> Node:
    return ops.binary("eq", ops.unsqueeze(x, -1), ops.arange(call.shape[-1]))
