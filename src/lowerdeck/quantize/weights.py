"""Rounds weights: to nearest, or so that each error is made up for by the weights still to be rounded."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional as F

from lowerdeck import ops

INT4_BLOCK = 32
_SMALLEST_SCALE = 1e-20
_COLUMNS_PER_UPDATE = 64
_MOST_PATCHES = 1024  # from one sample
_ROWS_AT_ONCE = 1 << 18  # in elements; keeps temporaries in cache


def _by_chunks(matrix: Tensor) -> Iterable[slice]:
    step = max(_ROWS_AT_ONCE // matrix[0].numel(), 1)
    return (slice(start, start + step) for start in range(0, len(matrix), step))


def quantize_rows(weight: Tensor, smallest_scales: Tensor | None = None, bits: int = 8) -> ops.Weights:
    """Int8 codes that span `bits`, with one scale for each output channel."""
    axes = tuple(range(1, weight.dim()))
    scales = (torch.maximum(weight.amax(axes), -weight.amin(axes)) / (2 ** (bits - 1) - 1)).clamp(min=_SMALLEST_SCALE)
    scales = scales if smallest_scales is None else scales.maximum(smallest_scales.float())
    codes = torch.empty_like(weight, dtype=torch.int8)
    inverse = (1 / scales).reshape(-1, *[1] * len(axes))
    for rows in _by_chunks(weight):
        codes[rows] = (weight[rows] * inverse[rows]).round_()
    return ops.Weights(codes, scales[:, None])


def quantize_blocks(weight: Tensor) -> ops.Weights:
    """Int4, with the scale for each block of a row that gives the least squared error."""
    codes = torch.empty(weight.shape, dtype=torch.int8)
    scales = torch.empty(len(weight), weight.shape[1] // INT4_BLOCK)
    for rows in _by_chunks(weight):
        blocks = weight[rows].reshape(-1, INT4_BLOCK)
        unclipped = torch.maximum(blocks.amax(1) / 7, blocks.amin(1) / -8).clamp(min=_SMALLEST_SCALE)[:, None]
        best, least = unclipped, torch.full_like(unclipped, torch.inf)
        for shrink in (1.02, 0.97, 0.92, 0.87):
            scale = (unclipped * shrink).bfloat16().float()  # as XNNPACK stores it
            error = (blocks / scale).round_().clamp_(-8, 7).mul_(scale).sub_(blocks).square_().sum(1, keepdim=True)
            best, least = torch.where(error < least, scale, best), least.minimum(error)
        codes[rows] = (blocks / best).round_().clamp_(-8, 7).reshape(-1, weight.shape[1])
        scales[rows] = best.reshape(-1, scales.shape[1])
    return ops.Weights(codes, scales, bits=4)


def _patches(layer: ops.Weighted, x: Tensor) -> Tensor:
    """What each row of weights multiplies: [groups, positions, row length]."""
    if not isinstance(layer, ops.Conv):
        return x.reshape(1, -1, x.shape[-1])[:, :_MOST_PATCHES]
    (top, bottom), (left, right) = layer.pad
    windows = F.pad(x, (0, 0, left, right, top, bottom))
    thinning = max(round((layer.numel / layer.weight.eval().shape[0] / _MOST_PATCHES) ** 0.5), 1)
    for axis in (0, 1):
        windows = windows.unfold(axis + 1, layer.extent[axis], layer.stride[axis] * thinning)[
            ..., :: layer.dilation[axis]
        ]
    grouped = windows.flatten(0, 2).unflatten(1, (layer.groups, -1))
    return grouped.permute(1, 0, 3, 4, 2).flatten(2)


def compensate(layer: ops.Weighted, nearest: ops.Weights, inputs: Iterable[Tensor]) -> ops.Weights:
    """Rounds column by column, moving the columns to come so as to keep the layer's output (as in GPTQ)."""
    patches = torch.cat([_patches(layer, x) for x in inputs], 1)
    groups, count, length = patches.shape
    covariance = patches.mT @ patches
    # Damping stands in for the directions that too few patches leave unseen.
    damping = covariance.diagonal(dim1=1, dim2=2).mean(1) * (0.01 + 0.2 * length / count) + 1e-20
    covariance.diagonal(dim1=1, dim2=2).add_(damping[:, None])
    # The upper Cholesky factor of the inverse, from one factorization with the order reversed.
    lower, failed = torch.linalg.cholesky_ex(covariance.flip(1, 2))
    if failed.any():
        return nearest
    factor = torch.linalg.solve_triangular(lower.flip(1, 2), torch.eye(length), upper=True)
    factor = factor / factor.diagonal(dim1=1, dim2=2)[..., None]
    remaining = layer.weight.eval().reshape(groups, -1, length).mT.clone(memory_format=torch.contiguous_format)
    scales = nearest.scales.reshape(groups, -1, nearest.scales.shape[1]).mT.contiguous()
    block, limits = length // scales.shape[1], (-8, 7) if nearest.bits == 4 else (-127, 127)
    codes = torch.empty_like(remaining)
    for start in range(0, length, _COLUMNS_PER_UPDATE):
        end = min(start + _COLUMNS_PER_UPDATE, length)
        for column in range(start, end):
            weights, scale = remaining[:, column], scales[:, column // block]
            codes[:, column] = (weights / scale).round_().clamp_(*limits)
            weights.addcmul_(codes[:, column], scale, value=-1)  # now the column's error
            remaining[:, column + 1 : end].addcmul_(
                factor[:, column, column + 1 : end, None], weights[:, None], value=-1
            )
        remaining[:, end:] -= factor[:, start:end, end:].mT @ remaining[:, start:end]
    return nearest.replace(codes=codes.mT.reshape(nearest.codes.shape).to(torch.int8))
