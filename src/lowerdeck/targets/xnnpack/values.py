"""Builds XNNPACK's values and nodes."""

from typing import Any

import torch
from torch import Tensor

from lowerdeck import ops
from lowerdeck.errors import Decline, require
from lowerdeck.ir.data import TensorData
from lowerdeck.ir.node import Node, dtype_name
from lowerdeck.ir.quant import Quant
from lowerdeck.ir.size import Dim, Shape, Size
from lowerdeck.lowering.placement import CONSTANT, MOST_AXES, REFERENCE, Value

_FLOATS = {torch.float32: "fp32", torch.float16: "fp16"}


def datatype(node: Node) -> str:
    require(node.rank <= MOST_AXES, "XNNPACK takes at most six axes")
    if node.quant:
        require(node.quant.bits == 8, "XNNPACK has no 16-bit integers")
        return "qint8"
    if node.dtype not in _FLOATS:
        raise Decline(f"XNNPACK does not compute on {dtype_name(node.dtype)} tensors")
    return _FLOATS[node.dtype]


def per_tensor(grid: Quant | None) -> Any:
    return grid and ("PerTensorQuant", (("scale", grid.scale), ("zero_point", grid.zero_point)))


def constant(
    tensor: Tensor, dtype: str = "", quant: Any = None, shape: Shape | None = None, packed: bool = False
) -> Value:
    """`packed` keeps a filter or bias apart from other uses: the runtime frees it once it is packed."""
    attributes = {"data": TensorData(tensor), "quant": quant, "packed": packed}
    return Value(CONSTANT, (), shape or tuple(tensor.shape), dtype or _FLOATS[tensor.dtype], attributes)


def value_of(node: Node) -> Value:
    dtype, quant = datatype(node), per_tensor(node.quant)
    if isinstance(node, ops.Const | ops.Weights):
        return constant(node.quant.quantize(node.value) if node.quant else node.value, dtype, quant)
    return Value(REFERENCE, (), node.shape, dtype, {"quant": quant}, node)


def emit(kind: str, like: Node, *inputs: Node | Value | None, shape: Shape | None = None, **fields: Any) -> Value:
    """An XNNPACK node whose result has the type of `like`."""
    operands = tuple(value_of(operand) if isinstance(operand, Node) else operand for operand in inputs)
    attributes = {"quant": per_tensor(like.quant), **fields}
    return Value(f"XNN{kind}", operands, like.shape if shape is None else shape, datatype(like), attributes)


def or_zero(dim: Dim) -> int:
    """XNNPACK reads a size of 0 as "whatever it is at run time"."""
    return 0 if isinstance(dim, Size) else dim


def reshaped(value: Value, shape: Shape) -> Value:
    if shape == value.shape:
        return value
    require(sum(isinstance(size, Size) for size in shape) <= 1, "XNNPACK infers one dynamic size in a reshape")
    attributes = {"quant": value.attributes["quant"], "num_dims": len(shape), "new_shape": tuple(map(or_zero, shape))}
    return Value("XNNStaticReshape", (value,), shape, value.dtype, attributes)


def transposed(value: Value, *perm: int) -> Value:
    attributes = {"quant": value.attributes["quant"], "num_dims": len(perm), "perm": perm}
    return Value("XNNStaticTranspose", (value,), tuple(value.shape[axis] for axis in perm), value.dtype, attributes)
