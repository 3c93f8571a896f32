"""Importers of the quantize and dequantize pairs that PT2E leaves in a graph. Scales are kept exactly."""

from typing import Any

import torch

from lowerdeck import ops
from lowerdeck.errors import require
from lowerdeck.frontend.registry import importer
from lowerdeck.ir.node import Node
from lowerdeck.ir.quant import Quant

_UNSIGNED_OFFSET = {torch.uint8: 128, torch.uint16: 32768}


def _number(value: Any) -> Any:
    number = ops.scalar_of(value) if isinstance(value, Node) else value
    require(number is not None, "its scale is computed at run time; use quantize='int8-dynamic' on the float model")
    return number


@importer("quantized_decomposed::quantize_per_tensor", unused="dtype")
def quantize(x: Node, scale: Any, zero_point: Any, quant_min: int, quant_max: int) -> Node:
    """Plain arithmetic, which `dequantize` looks through, so that the codes themselves are usable too."""
    require(not isinstance(x, ops.Const), "PyTorch quantizes a constant")
    steps = ops.Unary("round", x * (1 / _number(scale)))
    return ops.Codes(ops.Clamp(steps + _number(zero_point), (quant_min, quant_max)), x)


@importer("quantized_decomposed::dequantize_per_tensor", unused="out_dtype")
def dequantize(x: Node, scale: Any, zero_point: Any, quant_min: int, quant_max: int, dtype: torch.dtype) -> Node:
    scale, zero_point = _number(scale), int(_number(zero_point))
    if isinstance(x, ops.Const) and x.rank > 1 and dtype == torch.int8 and zero_point == 0:
        return ops.Weights(x.value, torch.full((len(x.value), 1), scale))
    real = x.x.real if isinstance(x, ops.Cast) and isinstance(x.x, ops.Codes) else None
    if dtype.itemsize > 2 or (real is None and not isinstance(x, ops.Const)):
        return (ops.cast(x, torch.float32) - zero_point) * scale
    grid = Quant(scale, zero_point - _UNSIGNED_OFFSET.get(dtype, 0), 8 * dtype.itemsize)
    require(grid.bits == 8 or grid.zero_point == 0, "16-bit tensors cannot have a zero point")
    if real is None:
        return ops.Const((x.eval().float() - zero_point) * scale, quant=grid)
    if quant_max - quant_min < grid.highest - grid.lowest:
        real = ops.Clamp(real, ((quant_min - zero_point) * scale, (quant_max - zero_point) * scale))
    return ops.Requantize(real, quant=grid)


@importer("quantized_decomposed::dequantize_per_channel", unused="quant_min quant_max out_dtype")
def dequantize_channels(x: Node, scales: Node, zero_points: Node | None, axis: int, dtype: torch.dtype) -> Node:
    require(all(isinstance(n, ops.Const | None) for n in (x, scales, zero_points)), "activations have one scale")
    require(dtype == torch.int8 and (zero_points is None or not zero_points.eval().any()), "it is not symmetric int8")
    weights = ops.Weights(x.eval().movedim(axis, 0), scales.eval().reshape(-1, 1))
    return ops.move_axis(weights, 0, axis)
