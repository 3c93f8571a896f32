"""Builds TOSA operators, checking each against the profile as it is made."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowerdeck import ops
from lowerdeck.errors import require
from lowerdeck.formats.tosa_writer import pack
from lowerdeck.ir.data import TensorData
from lowerdeck.ir.node import Node
from lowerdeck.ir.quant import Quant
from lowerdeck.ir.size import Shape, static
from lowerdeck.lowering.placement import CONSTANT, REFERENCE, Value
from lowerdeck.targets.tosa.fixed_point import FixedPoint
from lowerdeck.targets.tosa.profile import Profile

TORCH_DTYPES = {
    "BOOL": torch.bool, "INT8": torch.int8, "INT16": torch.int16, "INT32": torch.int32,
    "FP16": torch.float16, "FP32": torch.float32,
}  # fmt: skip
INT32_MAX = 2**31 - 1
_EXACT_IN_FLOAT = 2**24


def dtype_of(node: Node) -> str:
    """Integers of every width are computed in int32, and floats other than float16 in float32."""
    if node.quant:
        return f"INT{node.quant.bits}"
    if node.is_float:
        return "FP16" if node.dtype == torch.float16 else "FP32"
    return "BOOL" if node.dtype == torch.bool else "INT32"


def zero_point(node: Node) -> int:
    return node.quant.zero_point if node.quant else 0


def grid(node: Node) -> Quant:
    require(node.quant, "it mixes quantized and float tensors")
    assert node.quant
    return node.quant


def _bound(node: Node) -> int:
    if node.quant:
        return node.quant.reach
    while isinstance(node, ops.Movement) and not isinstance(node, ops.Concat | ops.Pad):
        node = node.inputs[0]
    if isinstance(node, ops.ArgMax):
        return node.x.numel
    narrowest = min(
        n.dtype.itemsize for n in (node, *node.inputs[: isinstance(node, ops.Cast)]) if not n.is_float or n is node
    )
    return min(256**narrowest, INT32_MAX)


class Emitter:
    def __init__(self, profile: Profile) -> None:
        self.profile = profile

    def check(self, value: Value) -> None:
        self.profile.check(value)

    def __getitem__(self, node: Node) -> Value:
        dtype = dtype_of(node)
        if not isinstance(node, ops.Const | ops.Weights):
            return Value(REFERENCE, (), node.shape, dtype, node=node, bound=_bound(node))
        if node.quant:
            return self.const(node.quant.quantize(node.value), dtype, bound=node.quant.reach)
        values = node.value
        if dtype == "INT32":
            # The extremes of int64 are only ever sentinels, and keep their meaning as those of int32.
            sentinel = (
                (values == torch.iinfo(torch.int64).min) | (values == torch.iinfo(torch.int64).max)
                if values.dtype == torch.int64
                else False
            )
            narrowed = values.long().clamp(-INT32_MAX - 1, INT32_MAX)
            require(bool(((narrowed == values) | sentinel).all()), "a constant does not fit TOSA's 32-bit integers")
            values = narrowed
        return self.const(values, dtype)

    def const(self, values: Tensor, dtype: str, bound: int | None = None) -> Value:
        data = pack(values.numpy(), dtype) if dtype == "INT48" else TensorData(values.to(TORCH_DTYPES[dtype]))
        if bound is None:
            bound = int(values.abs().max()) if dtype == "INT32" and values.numel() else INT32_MAX
        return Value(CONSTANT, (), tuple(values.shape), dtype, {"data": data}, bound=bound)

    def op(
        self,
        name: str,
        *inputs: Value | float,
        shape: Shape | None = None,
        dtype: str | None = None,
        bound: int = INT32_MAX,
        **attributes: Any,
    ) -> Value:
        """By default the operands broadcast, and numbers among them take the last tensor's type."""
        last = next(value for value in reversed(inputs) if isinstance(value, Value))
        operands = tuple(
            value
            if isinstance(value, Value)
            else self.const(torch.tensor(value).reshape([1] * len(last.shape)), last.dtype)
            for value in inputs
        )
        if shape is None:
            shape = ops.broadcast_shape(*(operand.shape for operand in operands))
        value = Value(name, operands, shape, dtype or last.dtype, attributes, bound=bound)
        self.check(value)
        return value

    def cast(self, x: Value, dtype: str) -> Value:
        """Floats are rounded to the nearest integer."""
        if x.dtype == dtype:
            return x
        if not self.profile.allows("CAST", f"{x.dtype}>{dtype}"):
            if x.dtype == "BOOL":
                one, zero = (self.const(torch.full([1] * len(x.shape), number), "FP32") for number in (1.0, 0.0))
                return self.cast(self.op("SELECT", x, one, zero), dtype)
            if dtype == "BOOL":
                return self.op("LOGICAL_NOT", self.op("EQUAL", self.cast(x, "FP32"), 0, dtype="BOOL"))
        return self.op("CAST", x, dtype=dtype, bound=x.bound)

    def move(self, name: str, parts: Sequence[Value], *indices: Value, shape: Shape, **attributes: Any) -> Value:
        """An operator that only moves elements. A type that the profile cannot move travels as another."""
        dtype, bound = parts[0].dtype, max(part.bound for part in parts)
        if self.profile.allows(name, dtype):
            return self.op(name, *parts, *indices, shape=shape, dtype=dtype, bound=bound, **attributes)
        carrier = "INT32" if self.profile.allows(name, "INT32") else "FP32"
        if dtype == "INT32" and bound > _EXACT_IN_FLOAT:
            highs = [self.op("LOGICAL_RIGHT_SHIFT", part, 16, bound=2**16) for part in parts]
            lows = [self.op("SUB", p, self.op("LOGICAL_LEFT_SHIFT", h, 16), bound=2**16) for p, h in zip(parts, highs)]
            high, low = (self.move(name, half, *indices, shape=shape, **attributes) for half in (highs, lows))
            return self.op("ADD", self.op("LOGICAL_LEFT_SHIFT", high, 16), low)
        require(carrier != dtype, f"{self.profile.name} has no {name} for {dtype.lower()}")
        carried = [self.cast(part, carrier) for part in parts]
        return self.cast(
            self.op(name, *carried, *indices, shape=shape, dtype=carrier, bound=bound, **attributes), dtype
        )

    def reshape(self, x: Value, shape: Sequence[int] | Shape) -> Value:
        sizes = static(shape)
        return x if sizes == x.shape else self.move("RESHAPE", [x], shape=sizes, new_shape=sizes)

    def transpose(self, x: Value, *perm: int) -> Value:
        return self.move("TRANSPOSE", [x], shape=tuple(x.shape[axis] for axis in perm), perms=perm)

    def slice(self, x: Value, axis: int, start: int, length: int) -> Value:
        shape, starts = ops.with_axis(x.shape, axis, length), ops.with_axis((0,) * len(x.shape), axis, start)
        return x if shape == x.shape else self.move("SLICE", [x], shape=shape, start=starts, size=shape)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        shape = ops.with_axis(parts[0].shape, axis, sum(static(part.shape[axis] for part in parts)))
        return parts[0] if len(parts) == 1 else self.move("CONCAT", parts, shape=shape, axis=axis)

    def broadcast(self, x: Value, shape: Shape) -> Value:
        multiples = tuple(after // before for before, after in zip(static(x.shape), static(shape)))
        return x if shape == x.shape else self.move("TILE", [x], shape=shape, multiples=multiples)

    def reduce(self, name: str, x: Value, axis: int) -> Value:
        bound = min(x.bound * static(x.shape)[axis], INT32_MAX) if name == "REDUCE_SUM" else x.bound
        return self.op(name, x, shape=ops.with_axis(x.shape, axis, 1), bound=bound, axis=axis)

    def limited(self, x: Value, bound: int) -> Value:
        return self.op("MINIMUM", self.op("MAXIMUM", x, -bound), bound, bound=bound)

    def rescale(
        self, x: Value, scale: float | Sequence[float], dtype: str, input_zp: int = 0, output_zp: int = 0
    ) -> Value:
        """Several scales apply along the last axis. No input within `x.bound` has an undefined result."""
        scales = list(scale) if isinstance(scale, Sequence) else [scale]
        bits = 16 if x.dtype == "INT48" else 32
        # From here on every input but zero saturates, so a larger scale changes nothing.
        saturating = {"INT8": 256.0, "INT16": 65536.0}.get(dtype, math.inf)
        scales = [min(each, saturating) for each in scales]
        factors = [FixedPoint.nearest(each, bits) for each in scales]
        if x.bound > min(factor.safe_up_to(bits) for factor in factors):
            require(dtype != "INT32", "a rescaled value would not fit 32 bits")
            # In two steps: to 32 bits without overflow, then clamped to where the result saturates anyway.
            step = max(scales)
            if x.dtype != "INT32" or len(scales) > 1:
                step *= max(x.bound / 2**28, 1)
                x = self.rescale(x, [each / step for each in scales], "INT32", input_zp)
            step = min(step, saturating)
            safe = min(FixedPoint.nearest(step).safe_up_to(), INT32_MAX)
            return self.rescale(self.limited(x, safe), step, dtype, 0, output_zp)
        double_round = "doubleround" in self.profile.features and bits == 32
        return self.op(
            "RESCALE",
            x,
            dtype=dtype,
            bound=min(
                max(factor.apply(x.bound) for factor in factors) + 1,
                {"INT8": 255, "INT16": 32768}.get(dtype, INT32_MAX),
            ),
            multiplier=tuple(factor.multiplier for factor in factors),
            shift=tuple(factor.shift for factor in factors),
            scale32=bits == 32,
            double_round=double_round,
            per_channel=len(factors) > 1,
            input_zp=input_zp,
            output_zp=output_zp,
        )

    def in_units(self, node: Node, unit: float) -> Value:
        """A quantized tensor as int32 multiples of `unit`, with no zero point."""
        return self.rescale(self[node], grid(node).scale / unit, "INT32", zero_point(node))

    def to_grid(self, x: Value, unit: float | Sequence[float], node: Node, input_zp: int = 0) -> Value:
        """Multiples of `unit` as the codes of `node`."""
        scale = [each / grid(node).scale for each in unit] if isinstance(unit, Sequence) else unit / grid(node).scale
        return self.rescale(x, scale, dtype_of(node), input_zp, zero_point(node))

    def on_grid_of(self, operand: Node, node: Node) -> Value:
        if operand.quant == node.quant:
            return self[operand]
        if isinstance(operand, ops.Const):
            return self[operand.replace(quant=node.quant)]
        return self.to_grid(self[operand], grid(operand).scale, node, zero_point(operand))
