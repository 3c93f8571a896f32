"""Chooses a site's 8-bit range by the error that it causes after the next nonlinearity."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lowerdeck.quantize.statistics import Statistics

# Clipping errors all have one sign, so they add up where rounding errors cancel.
_CLIPPING_PENALTY = 6
_FRACTIONS = 2 ** (-torch.arange(24) / 3)


class Range(NamedTuple):
    low: float
    high: float
    error: float
    """The relative squared error that eight bits over this range add to the outputs."""


def rounding_variance(width: Tensor) -> Tensor:
    return (width / 255) ** 2 / 12


def full_range(seen: Statistics) -> Range:
    low, high = seen.low.min().clamp(max=0), seen.high.max().clamp(min=0)
    return Range(float(low), float(high), float(seen.sensitivity.sum() * rounding_variance(high - low).double()))


def best_range(seen: Statistics, function: Callable[[Tensor], Tensor] | None, after: Statistics) -> Range:
    """`function` is the site's only reader, if that is elementwise, and `after` measures its result."""
    whole = full_range(seen)
    if not seen.probes or len(after.probes) != len(seen.probes) or whole.high - whole.low > 1e18:
        return whole
    values, weights = torch.cat(seen.probes), torch.cat(after.probe_weights)

    def apply(x: Tensor) -> Tensor:
        return function(x).nan_to_num() if function else x

    step = float(after.high.max() - after.low.min()) / 255

    def candidates(extreme: float, usual: float, beyond: Tensor) -> tuple[Tensor, Tensor]:
        edges = extreme * _FRACTIONS
        # The probes miss rare values. So whatever most samples reach is cut only where the function is flat.
        flat = (apply(edges) - apply(torch.tensor([usual]))).abs() <= step / 2
        edges = edges[((edges.abs() >= abs(usual)) | flat | (edges == extreme)).cumprod(0).bool()]
        outside = beyond & (values.abs() > edges[-1].abs())
        x, w = values[outside], weights[outside]
        gaps = (apply(x) - apply(edges)[:, None]) * (x.abs() > edges.abs()[:, None])
        return edges, gaps.square() @ w

    lows, low_errors = candidates(whole.low, seen.usual_low, values < 0)
    highs, high_errors = candidates(whole.high, seen.usual_high, values > 0)
    errors = _CLIPPING_PENALTY * (low_errors[:, None] + high_errors)
    errors = (errors + seen.sensitivity.sum() * rounding_variance(highs - lows[:, None])).nan_to_num(torch.inf)
    row, column = divmod(int(errors.argmin()), len(highs))
    return Range(float(lows[row]), float(highs[column]), float(errors[row, column]))
