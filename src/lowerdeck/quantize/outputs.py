"""Splits an output into the groups of channels that must each survive quantization."""

from itertools import accumulate, pairwise

import torch
from torch import Tensor

from lowerdeck import ops
from lowerdeck.ir.node import Node

_MOST_GROUPS = 8
_GAP = 16


def concatenation(output: Node) -> ops.Concat | None:
    while isinstance(output, ops.Reshape | ops.Transpose | ops.Cast | ops.Requantize):
        output = output.x
    return output if isinstance(output, ops.Concat) and len(output.parts) <= _MOST_GROUPS else None


def _part_numbers(node: Node) -> Tensor:
    if not isinstance(node, ops.Concat):
        return node.eval(_part_numbers(node.inputs[0]))
    return torch.cat([torch.full(part.shape, float(n)) for n, part in enumerate(node.parts)], node.axis)  # type: ignore[arg-type]


def channel_groups(output: Node, value: Tensor) -> list[Tensor | None]:
    """Masks over `value`; None for all of it.

    Groups are the parts of a final concatenation, or else a few runs of channels of very unlike size.
    """
    if (joined := concatenation(output)) and all(isinstance(n, int) for n in (*joined.shape, *output.shape)):
        numbers = _part_numbers(output)
        return [numbers == number for number in range(len(joined.parts))]
    # Rare classes have tiny probabilities, which do not matter.
    for axis in {min(1, value.dim() - 1), value.dim() - 1} if value.dim() and value.numel() else ():
        length = value.shape[axis]
        if value.numel() < 16 * length or output.label in ("Softmax", "div", "sigmoid"):
            continue
        sizes = value.movedim(axis, 0).reshape(length, -1).square().mean(1).sqrt()
        large = sizes > sizes.max() / _GAP
        runs = large.unique_consecutive(return_counts=True)[1].tolist()
        if 1 < len(runs) <= 3 and sizes[large].min() > _GAP * sizes[~large].max() > 1e-3 * sizes.max():
            index = torch.arange(length).reshape(-1, *[1] * (value.dim() - 1 - axis)).expand(value.shape)
            return [(index >= start) & (index < end) for start, end in pairwise(accumulate(runs, initial=0))]
    return [None]


def centered(value: Tensor) -> Tensor:
    """Without each long row's mean: an offset common to all logits is no signal, and an error in it no harm."""
    return value - value.mean(-1, keepdim=True) if value.dim() and value.shape[-1] >= 256 else value
