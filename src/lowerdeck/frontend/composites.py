"""Operators that PyTorch does not decompose, written with those that it has."""

from typing import Any

import torch
from torch import Tensor

from lowerdeck.frontend.custom import register_decomposition


@register_decomposition("aten::addbmm")
def addbmm(x: Tensor, batch1: Tensor, batch2: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(x, batch1.transpose(0, 1).flatten(1), batch2.flatten(0, 1), beta=beta, alpha=alpha)


@register_decomposition("aten::bilinear")
def bilinear(first: Tensor, second: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    products = (first[..., None] * second[..., None, :]).flatten(-2)
    return torch.nn.functional.linear(products, weight.flatten(1), bias)


@register_decomposition("aten::_cdist_forward")
def distances(rows: Tensor, columns: Tensor, p: float, _compute_mode: Any) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(rows[..., None, :] - columns[..., None, :, :], p, -1)
    return norms


@register_decomposition("aten::fmax")
def fmax(x: Tensor, other: Tensor) -> Tensor:
    return torch.where((x >= other) | other.isnan(), x, other)


@register_decomposition("aten::fmin")
def fmin(x: Tensor, other: Tensor) -> Tensor:
    return torch.where((x <= other) | other.isnan(), x, other)


@register_decomposition("aten::searchsorted")
def searchsorted(
    edges: Tensor, x: Tensor | float, right: bool = False, side: str | None = None, **_order_and_dtype: Any
) -> Tensor:
    """Counting needs no order. The translator gives the result its dtype."""
    rows = edges if edges.dim() == 1 else edges[..., None, :]
    values = x[..., None] if isinstance(x, Tensor) else x
    return (rows <= values if right or side == "right" else rows < values).sum(-1)


@register_decomposition("aten::diagonal_scatter")
def diagonal_scatter(x: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    on_diagonal = torch.ones_like(source, dtype=torch.bool).diag_embed(offset, dim1, dim2)
    pads = [amount for have, want in zip(on_diagonal.shape, x.shape) for amount in (want - have, 0)][::-1]
    mask, values = (torch.nn.functional.pad(t, pads) for t in (on_diagonal, source.diag_embed(offset, dim1, dim2)))
    return torch.where(mask, values, x)


@register_decomposition("aten::embedding_bag")
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _scale_grad_by_freq: bool = False,
    mode: int = 0,
    _sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor]:
    """The other three results serve only the backward pass."""
    bags = searchsorted(offsets, torch.arange(indices.shape[0]), right=True) - 1
    members = bags == torch.arange(offsets.shape[0] - include_last_offset)[:, None]
    if padding_idx is not None:
        members = members & (indices != padding_idx % weight.shape[0])
    rows, counts = torch.embedding(weight, indices), members.sum(1, keepdim=True)
    if mode == 2:
        return (rows.where(members[..., None], -torch.inf).amax(1).where(counts > 0, 0),)
    shares = members.to(rows.dtype) * (1 if per_sample_weights is None else per_sample_weights)
    return (shares @ rows / (counts.clamp(min=1) if mode == 1 else 1),)
