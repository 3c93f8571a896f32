"""Importers of reductions, scans and softmax."""

from typing import Any

import torch

from lowerdeck import ops
from lowerdeck.frontend.registry import Call, axis_of, importer
from lowerdeck.ir.node import Node
from lowerdeck.ir.size import Shape, maximum, product
from lowerdeck.ops import Reduce, Unary, cast, reshape

_KINDS = {"amax": "max", "amin": "min", "any": "max", "all": "min"}


def _axes(x: Node, dim: Any) -> tuple[int, ...]:
    dims = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return tuple(sorted(axis_of(d, x.rank) for d in dims)) if x.rank else ()


@importer("sum mean prod amax amin any all", unused="keepdim dtype")
def reduce(x: Node, call: Call, dim: Any = None) -> Node:
    logical = call.name in ("any", "all")
    axes = () if logical and dim == [] else _axes(x, dim)
    return reshape(
        Reduce(_KINDS.get(call.name, call.name), cast(x, torch.bool if logical else call.dtype), axes), call.shape
    )


def _reversed_order(x: Node) -> Node:
    return Unary("neg" if x.is_float else "not", x)


def _arg_extreme(kind: str, x: Node, dim: int | None, shape: Shape) -> Node:
    if dim is None or x.rank == 0:
        x, dim = reshape(x, (-1,)), 0
    if kind == "min":
        x = _reversed_order(x)
    return ops.ArgMax(cast(x, torch.int32) if x.dtype == torch.bool else x, axis_of(dim, x.rank), shape)


@importer("max min", unused="keepdim")
def extreme(x: Node, call: Call, dim: int | None = None, other: Node | None = None) -> Node | list[Node]:
    if other is not None:
        return ops.binary(call.name, x, other)
    values = reshape(Reduce(call.name, x, _axes(x, dim)), call.shape)
    return values if dim is None else [values, _arg_extreme(call.name, x, dim, call.shape)]


@importer("aminmax", unused="keepdim")
def both_extremes(x: Node, dim: int | None, call: Call) -> list[Node]:
    return [reshape(Reduce(kind, x, _axes(x, dim)), call.shape) for kind in ("min", "max")]


@importer("argmax argmin", unused="keepdim")
def arg_extreme(x: Node, dim: int | None, call: Call) -> Node:
    return _arg_extreme(call.name[3:], x, dim, call.shape)


@importer("var std var_mean std_mean", unused="keepdim")
def variance(x: Node, call: Call, dim: Any = None, unbiased: bool = True, correction: float | None = None) -> Any:
    axes = _axes(x, dim)
    count = product(x.shape[axis] for axis in axes)
    mean = Reduce("mean", x, axes)
    freedom = ops.relu(cast(count, x.dtype) - (float(unbiased) if correction is None else correction))
    spread = Reduce("mean", Unary("square", x - mean), axes) * (cast(maximum(count, 1), x.dtype) / freedom)
    spread = reshape(Unary("sqrt", spread) if call.name.startswith("std") else spread, call.shape)
    return [spread, reshape(mean, call.shape)] if call.name.endswith("mean") else spread


@importer("linalg_vector_norm", unused="keepdim dtype")
def vector_norm(x: Node, ord: float, dim: Any, call: Call) -> Node:
    axes, size = _axes(x, dim), Unary("abs", x)
    if ord == 2:
        norm: Node = Unary("sqrt", Reduce("sum", Unary("square", x), axes))
    elif abs(ord) == torch.inf:
        norm = Reduce("max" if ord > 0 else "min", size, axes)
    elif ord == 0:
        norm = Reduce("sum", Unary("sign", size), axes)
    else:
        norm = ops.binary("pow", Reduce("sum", ops.binary("pow", size, ord), axes), 1 / ord)
    return reshape(norm, call.shape)


@importer("cumsum cumprod", unused="dtype")
def scan(x: Node, dim: int, call: Call) -> Node:
    x = cast(x, call.dtype)
    return ops.Scan(call.name[3:], x, axis_of(dim, x.rank)) if x.rank else x


@importer("cummax cummin")
def running_extreme(x: Node, dim: int, call: Call) -> list[Node]:
    if not x.rank:
        return [x, ops.const(0)]
    axis = axis_of(dim, x.rank)
    signed = x if call.name == "cummax" else _reversed_order(x)
    best = ops.Scan("max", signed, axis)
    positions = reshape(ops.arange(x.shape[axis]), ops.with_axis((1,) * x.rank, axis, x.shape[axis]))
    indices = ops.Scan("max", cast(ops.binary("eq", signed, best), torch.int64) * positions, axis)
    return [best if call.name == "cummax" else _reversed_order(best), indices]


@importer("softmax _softmax", unused="dtype half_to_float")
def softmax(x: Node, dim: int, call: Call) -> Node:
    rows = ops.move_axis(ops.with_rank(cast(x, call.dtype), max(x.rank, 1)), dim, -1)
    return reshape(ops.move_axis(ops.Softmax(rows), -1, dim), x.shape)


@importer("log_softmax _log_softmax", unused="dtype half_to_float")
def log_softmax(x: Node, dim: int, call: Call) -> Node:
    x = cast(x, call.dtype)
    shifted = x - Reduce("max", x, _axes(x, dim))
    return shifted - Unary("log", Reduce("sum", Unary("exp", shifted), _axes(x, dim)))
