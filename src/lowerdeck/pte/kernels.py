"""Lowerings to ExecuTorch's CPU kernels, for what a delegate cannot take.

Each names a kernel that the stock runtime registers, with arguments that it accepts.
"""

import math
from typing import Any

import torch

from lowerdeck import ops
from lowerdeck.errors import require
from lowerdeck.formats.pte import SCALAR_TYPES
from lowerdeck.ir.node import Node, dtype_name
from lowerdeck.lowering.placement import KernelCall, Lowerings

kernels = Lowerings("ExecuTorch")

_UNARY = (
    "abs neg exp log sqrt rsqrt reciprocal sin cos tanh sigmoid erf floor ceil round trunc sign tan asin acos"
    " atan sinh cosh asinh acosh atanh expm1 log1p isnan"
).split()

_BINARY: dict[str, tuple[Any, ...]] = {
    "add": ("add.out", 1),
    "sub": ("sub.out", 1),
    "mul": ("mul.out",),
    "div": ("div.out",),
    "floordiv": ("div.out_mode", "floor"),
    "truncdiv": ("div.out_mode", "trunc"),
    "min": ("minimum.out",),
    "max": ("maximum.out",),
    "atan2": ("atan2.out",),
    "pow": ("pow.Tensor_Tensor_out",),
    "lshift": ("bitwise_left_shift.Tensor_out",),
    "rshift": ("bitwise_right_shift.Tensor_out",),
    **{kind: (f"{kind}.Tensor_out",) for kind in ("eq", "gt", "ge", "fmod")},
    **{kind: (f"bitwise_{kind}.Tensor_out",) for kind in ("and", "or", "xor")},
}

_ADAPTING = {
    "aten.upsample_bilinear2d.vec": "upsample_bilinear2d.vec_out",
    "aten.upsample_nearest2d.vec": "upsample_nearest2d.vec_out",
    "aten.adaptive_avg_pool2d.default": "_adaptive_avg_pool2d.out",
    "aten._adaptive_avg_pool2d.default": "_adaptive_avg_pool2d.out",
}


def call(node: Node, name: str, *arguments: Any) -> KernelCall:
    return KernelCall(name if "::" in name else f"aten::{name}", arguments, (node,))


def _number(value: float, node: Node) -> float | int | bool:
    if node.quant:
        return node.quant.code(value)
    return float(value) if node.is_float else bool(value) if node.dtype == torch.bool else int(value)


@kernels.on(ops.Unary)
def unary(node: ops.Unary) -> KernelCall | None:
    if node.kind == "square":
        return call(node, "mul.out", node.x, node.x)
    if node.kind in ("gelu", "gelu_tanh"):
        return call(node, "gelu.out", node.x, "none" if node.kind == "gelu" else "tanh")
    if node.kind == "not":
        return call(node, "bitwise_not.out", node.x)
    return call(node, f"{node.kind}.out", node.x) if node.kind in _UNARY else None


@kernels.on(ops.Binary)
def binary(node: ops.Binary) -> KernelCall | None:
    # The kernel for integer remainders keeps C's sign, not Python's.
    name, *rest = (
        ("remainder.Tensor_out",) if node.kind == "remainder" and node.is_float else _BINARY.get(node.kind, (None,))
    )
    return call(node, name, node.a, node.b, *rest) if name else None


@kernels.on(ops.Clamp)
def clamp(node: ops.Clamp) -> KernelCall:
    return call(node, "clamp.out", node.x, *(None if math.isinf(b) else _number(b, node) for b in node.bounds))


@kernels.on(ops.Where)
def where(node: ops.Where) -> KernelCall:
    return call(node, "where.self_out", *node.inputs)


@kernels.on(ops.Cast)
def cast(node: ops.Cast) -> KernelCall:
    return call(node, "_to_copy.out", node.x, False, None)


@kernels.on(ops.Requantize)
def requantize(node: ops.Requantize) -> KernelCall:
    grid = node.quant or node.x.quant
    assert grid
    require(not (node.quant and node.x.quant), "no kernel moves values from one grid to another")
    arguments = (node.x, grid.scale, grid.zero_point, grid.lowest, grid.highest, SCALAR_TYPES[dtype_name(grid.dtype)])
    if node.quant:
        return call(node, "quantized_decomposed::quantize_per_tensor.out", *arguments)
    return call(node, "quantized_decomposed::dequantize_per_tensor.out", *arguments, None)


@kernels.on(ops.SizeValue)
def size_value(node: ops.SizeValue) -> KernelCall:
    return call(node, "scalar_tensor.out", node.size)


@kernels.on(ops.Reshape)
def reshape(node: ops.Reshape) -> KernelCall:
    return call(node, "view_copy.out", node.x, node.shape)


@kernels.on(ops.Transpose)
def transpose(node: ops.Transpose) -> KernelCall:
    return call(node, "permute_copy.out", node.x, node.perm)


@kernels.on(ops.Slice)
def slice_axis(node: ops.Slice) -> KernelCall:
    end = node.start + (node.length - 1) * node.step + 1
    return call(node, "slice_copy.Tensor_out", node.x, node.axis, node.start, end, node.step)


@kernels.on(ops.Concat)
def concat(node: ops.Concat) -> KernelCall:
    return call(node, "cat.out", node.parts, node.axis)


@kernels.on(ops.Pad)
def pad(node: ops.Pad) -> KernelCall:
    amounts = tuple(amount for pair in reversed(node.pads) for amount in pair)
    return call(node, "constant_pad_nd.out", node.x, amounts, _number(node.value, node))


@kernels.on(ops.Broadcast)
def broadcast(node: ops.Broadcast) -> KernelCall:
    return call(node, "expand_copy.out", node.x, node.shape, False)


@kernels.on(ops.Flip)
def flip(node: ops.Flip) -> KernelCall:
    return call(node, "flip.out", node.x, (node.axis,))


@kernels.on(ops.Take)
def take(node: ops.Take) -> KernelCall | Node:
    if node.indices.dtype not in (torch.int32, torch.int64):
        return node.replace(indices=ops.cast(node.indices, torch.int64))
    if node.axis == 0 and node.x.rank == 2 and node.indices.dtype == torch.int64:
        return call(node, "embedding.out", node.x, node.indices, -1, False, False)
    if node.indices.rank != 1:
        return ops.reshape(node.replace(indices=ops.reshape(node.indices, (-1,))), node.shape)
    return call(node, "index_select.out", node.x, node.axis, node.indices)


def put_arguments(node: ops.Put) -> tuple[Any, ...]:
    return node.x, (*[None] * node.axis, node.indices), node.values, node.accumulate


@kernels.on(ops.Put)
def put(node: ops.Put) -> KernelCall:
    return call(node, "index_put.out", *put_arguments(node))


@kernels.on(ops.Reduce)
def reduce(node: ops.Reduce) -> KernelCall | Node:
    if node.kind == "prod":
        if len(node.axes) > 1:
            return node.replace(x=node.replace(axes=node.axes[1:]), axes=node.axes[:1])
        return call(node, "prod.int_out", node.x, node.axes[0], True, SCALAR_TYPES[dtype_name(node.dtype)])
    if node.kind in ("max", "min"):
        return call(node, f"a{node.kind}.out", node.x, node.axes, True)
    if node.kind == "mean":  # given a dtype, this kernel logs on every call
        return call(node, "mean.out", node.x, node.axes, True, None)
    return call(node, "sum.IntList_out", node.x, node.axes, True, SCALAR_TYPES[dtype_name(node.dtype)])


@kernels.on(ops.ArgMax)
def argmax(node: ops.ArgMax) -> KernelCall | None:
    kept = ops.with_axis(node.x.shape, node.axis, 1)
    if node.shape in (kept, kept[: node.axis] + kept[node.axis + 1 :]):
        return call(node, "argmax.out", node.x, node.axis, node.shape == kept)
    return None


@kernels.on(ops.Scan)
def scan(node: ops.Scan) -> KernelCall | None:
    dtype = SCALAR_TYPES[dtype_name(node.dtype)]
    return call(node, "cumsum.out", node.x, node.axis, dtype) if node.kind == "sum" else None


@kernels.on(ops.Softmax)
def softmax(node: ops.Softmax) -> KernelCall:
    return call(node, "_softmax.out", node.x, node.rank - 1, False)


@kernels.on(ops.MatMul)
def matmul(node: ops.MatMul) -> KernelCall | Node:
    if node.rank == 3 and node.a.shape[0] == node.b.shape[0]:
        return call(node, "bmm.out", node.a, node.b)
    stacks = (ops.reshape(ops.broadcast(n, node.shape[:-2] + n.shape[-2:]), (-1, *n.shape[-2:])) for n in node.inputs)
    return ops.reshape(ops.MatMul(*stacks), node.shape)


@kernels.on(ops.Order)
def top_k(node: ops.Order) -> KernelCall:
    require(not node.stable, "ExecuTorch has no stable sort, and comparing all pairs would take too much memory")
    unread_values = ops.Input("", node.shape, node.x.dtype)
    arguments = (node.x, node.count, node.rank - 1, node.descending, True)
    return KernelCall("aten::topk.values", arguments, (unread_values, node))


@kernels.on(ops.Foreign)
def to_dynamic_size(node: ops.Foreign) -> KernelCall:
    """Resizing and adaptive pooling, whose windows depend on a size that is known only at run time."""
    require(node.is_float and node.label in _ADAPTING, node.reason)
    x, _, *options = node.bound(node.operands_)
    if options:
        require(all(float(factor).is_integer() for factor in options[-1] or ()), node.reason)
        options[-1] = None
    return call(node, _ADAPTING[node.label], x, node.shape[-2:], *options)
