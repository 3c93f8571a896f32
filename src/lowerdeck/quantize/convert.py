"""Puts each node of a float graph on the grid that was planned for it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lowerdeck import ops
from lowerdeck.ir.node import Node
from lowerdeck.ir.quant import Quant
from lowerdeck.ir.size import upper
from lowerdeck.quantize.result import Support
from lowerdeck.quantize.sites import is_activation, is_entry
from lowerdeck.quantize.weights import compensate, quantize_rows

_FAINT_POWER = 16  # in squared codes, times the row's width; below it, rounding the squares can cost 1%


def _as_float(node: Node) -> Node:
    return ops.Requantize(node, source=node.source) if node.quant else node


def _on_own_grid(constant: ops.Const, bits: int) -> Node:
    if constant.quant or not constant.numel:
        return constant
    low, high = constant.value.nan_to_num(0, 0, 0).aminmax()
    return constant.replace(quant=Quant.covering(float(low), float(high), bits))


def _has_faint_rows(norm: ops.Normalize, grid: Quant, values: list[Tensor]) -> bool:
    """As where a few outlying tokens set a range hundreds of times what the others need."""
    powers = (x.var(-1, correction=0) if norm.centered else x.square().mean(-1) for x in values)
    least = _FAINT_POWER * max(upper(norm.shape[-1]), 256) * grid.scale**2
    return not values or any(bool((power < least).any()) for power in powers)


@dataclass
class Converter:
    grids: dict[Node, Quant | None]
    compensated: set[Node]
    weight_bits: dict[Node, int]
    """A layer that is left out keeps its float weights."""
    support: Support
    keeps_float_layers: bool

    def convert(self, old: Node, node: Node, values_of: Callable[[Node], list[Tensor]]) -> Node:
        grid = self.grids.get(old, old.quant) if is_activation(old) else None
        if isinstance(node, ops.Cast) and node.is_float and node.x.quant:
            return node.replace(x=_as_float(node.x))
        if is_activation(old) and is_entry(old):
            return ops.Requantize(node, quant=grid, source=old.source) if grid else node
        if isinstance(node, ops.Weighted):
            return self._layer(old, node.replace(quant=grid), values_of)
        if not node.inputs:
            return node
        if isinstance(node, ops.Normalize) and node.x.quant and node.x.quant.bits == 16:
            node = node.replace(has_faint_rows=_has_faint_rows(node, node.x.quant, values_of(node.x)))
        if isinstance(node, ops.Clamp) and grid and node.x.quant == grid:
            saturates_alike = [*map(grid.code, node.bounds)] == [grid.lowest, grid.highest]
            return node.x if saturates_alike else node.replace(quant=grid)
        if node.keeps_values:
            return node.map_inputs(
                lambda x: self._moved_to(grid, x, old) if x.dtype == torch.float32 else x, quant=grid
            )
        grids = [x.quant for x in node.inputs if is_activation(x)] + [grid] * is_activation(node)
        if not grids or not all(grids):
            return node.replace(quant=grid)
        bits = max(each.bits for each in grids if each)
        # A constant that is selected goes on the result's own grid, where minus infinity saturates.
        if isinstance(node, ops.Where):
            return node.map_inputs(
                lambda x: x.replace(quant=grid) if isinstance(x, ops.Const) and x.is_float else x, quant=grid
            )
        if isinstance(node, ops.MatMul) and not self.support.wide_matmul:
            bits = 8
        return node.map_inputs(
            lambda x: _on_own_grid(x, bits) if isinstance(x, ops.Const) and x.is_float else x, quant=grid
        )

    def as_result(self, node: Node) -> Node:
        if isinstance(node, ops.Const) and node.dtype == torch.float32 and not self.support.has_float:
            node = _on_own_grid(node, 8)
        return _as_float(node)

    @staticmethod
    def _moved_to(grid: Quant | None, operand: Node, user: Node) -> Node:
        if operand.quant == grid:
            return operand
        if isinstance(operand, ops.Const | ops.Weights):
            return ops.Const(operand.value, quant=grid)
        return ops.Requantize(operand, quant=grid, source=user.source)

    def _layer(self, old: Node, layer: ops.Weighted, values_of: Callable[[Node], list[Tensor]]) -> Node:
        source, result = layer.x.quant, layer.quant
        stays_float = old not in self.weight_bits or (self.keeps_float_layers and not (source and result))
        if stays_float or not isinstance(layer.weight, ops.Const):
            return layer
        if source and result:
            # The bias must fit the accumulator, and the rescaling must not be vanishingly small.
            unit = source.scale * 2 ** (source.bits - 8)
            reach = torch.zeros(1) if layer.bias is None else layer.bias.eval().abs()
            smallest = (reach * 2**-28).clamp(min=result.scale * 2**-30) / unit
            weights = quantize_rows(layer.weight.value, smallest, self.weight_bits[old])
        elif isinstance(layer, ops.Linear):
            weights, layer = quantize_rows(layer.weight.value), layer.replace(dynamic=True)
        else:
            return layer
        if old in self.compensated:
            weights = compensate(layer, weights, values_of(layer.x))
        return layer.replace(weight=weights)
