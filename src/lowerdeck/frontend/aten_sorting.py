"""Importers of sorting, and of what is read from a sorted axis."""

from lowerdeck import ops
from lowerdeck.errors import require
from lowerdeck.frontend.aten_indexing import gather
from lowerdeck.frontend.registry import Call, axis_of, importer
from lowerdeck.ir.node import Node
from lowerdeck.ir.size import Dim, static


def _ordered(x: Node, dim: int, count: Dim | None, descending: bool) -> list[Node]:
    """The first `count` values and their indices; without a count, all of them in a stable order."""
    rows = ops.move_axis(ops.with_rank(x, max(x.rank, 1)), dim, -1)
    order = ops.Order(rows, rows.shape[-1] if count is None else count, descending, stable=count is None)
    results = (ops.move_axis(result, -1, dim) for result in (gather(rows, -1, order), order))
    return [result if x.rank else ops.reshape(result, ()) for result in results]


@importer("sort argsort", unused="stable")
def sort(x: Node, dim: int, descending: bool, call: Call) -> Node | list[Node]:
    results = _ordered(x, dim, None, descending)
    return results if call.name == "sort" else results[1]


@importer("topk", unused="sorted")
def topk(x: Node, k: Dim, dim: int, largest: bool) -> list[Node]:
    return _ordered(x, dim, k if x.rank else None, largest)


@importer("kthvalue", unused="keepdim")
def kthvalue(x: Node, k: int, dim: int, call: Call) -> list[Node]:
    ordered = _ordered(ops.with_rank(x, max(x.rank, 1)), dim, None, False)
    return [ops.reshape(ops.Slice(result, axis_of(dim, x.rank), k - 1, 1), call.shape) for result in ordered]


@importer("median", unused="keepdim")
def median(x: Node, call: Call, dim: int | None = None) -> Node | list[Node]:
    """The lower of the middle two."""
    rows = ops.reshape(x, (-1,)) if dim is None or not x.rank else x
    (length,) = static([rows.shape[dim or 0]])
    require(length, "its input is empty")
    results = kthvalue(rows, (length + 1) // 2, dim or 0, call)
    return results[0] if dim is None else results
