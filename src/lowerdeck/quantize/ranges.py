"""Chooses a site's 8-bit range by the error that it causes after the next nonlinearity."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lowerdeck.ir.node import Node
from lowerdeck.ir.size import upper
from lowerdeck.quantize.statistics import Statistics

# Clipping errors all have one sign, so they add up where rounding errors cancel.
_CLIPPING_PENALTY = 6
_FRACTIONS = 2 ** (-torch.arange(28) / 4)
# Values too rare for the probes matter all the same: the error of cutting a small map's whole range.
_RARE_VALUE_RISK = 0.02
_OUTLIER_SHARE = 0.3
_MOST_HEADROOM = 4
HEADROOM = 1.5  # 16 bits can spare some for values that calibration did not see


class Range(NamedTuple):
    low: float
    high: float
    error: float
    """The relative squared error that eight bits over this range add to the outputs."""


def rounding_variance(width: Tensor) -> Tensor:
    return (width / 255) ** 2 / 12


def rare_value_risk(site: Node) -> float:
    """With few positions, each one carries more of the answer."""
    positions = site.numel / max(upper((1, *site.shape)[-1]), 1)
    return _RARE_VALUE_RISK * min(49 / max(positions, 1), 1) ** 0.5


def with_headroom(tight: Range, site: Node, seen: Statistics, has_floor: bool) -> Range:
    """Widens a range that all channels fill, as far as their peaks vary from sample to sample.

    A channel that stands for one class fires on few samples, and then at several times its calibrated peak.
    Rounding error grows with the square of the headroom, and the risk is taken to fall with it.
    """
    if not tight.error:
        return tight
    spread = 1 - float((seen.usual_high - seen.usual_low).sum() / (seen.high - seen.low).sum().clamp(min=1e-30))
    room = min(max((_OUTLIER_SHARE * rare_value_risk(site) * spread**4 / tight.error) ** 0.25, 1), _MOST_HEADROOM)
    low, high = tight.low * (1 if has_floor else room), tight.high * room
    return Range(low, high, tight.error * ((high - low) / (tight.high - tight.low)) ** 2)


def full_range(seen: Statistics) -> Range:
    low, high = seen.low.min().clamp(max=0), seen.high.max().clamp(min=0)
    return Range(float(low), float(high), float(seen.sensitivity.sum() * rounding_variance(high - low).double()))


def best_range(seen: Statistics, function: Callable[[Tensor], Tensor] | None, after: Statistics, risk: float) -> Range:
    """`function` is the site's only reader, if that is elementwise, and `after` measures its result."""
    whole = full_range(seen)
    if not seen.probes or len(after.probes) != len(seen.probes) or whole.high - whole.low > 1e18:
        return whole
    values, weights = torch.cat(seen.probes), torch.cat(after.probe_weights)

    def apply(x: Tensor) -> Tensor:
        return function(x).nan_to_num() if function else x

    step = float(after.high.max() - after.low.min()) / 255

    def candidates(extreme: float, usual: float, beyond: Tensor) -> tuple[Tensor, Tensor]:
        extreme += (extreme - usual) / 2 * (extreme * usual >= 0)  # samples to come will go further
        edges = extreme * _FRACTIONS
        # The probes miss rare values. So whatever most samples reach is cut only where the function is flat.
        flat = (apply(edges) - apply(torch.tensor([usual]))).abs() <= step / 2
        edges = edges[((edges.abs() >= abs(usual)) | flat | (edges == extreme)).cumprod(0).bool()]
        outside = beyond & (values.abs() > edges[-1].abs())
        x, w = values[outside], weights[outside]
        gaps = (apply(x) - apply(edges)[:, None]) * (x.abs() > edges.abs()[:, None])
        rare = ((apply(edges) - apply(edges[:1])) / (255 * step + 1e-30)).square()
        return edges, _CLIPPING_PENALTY * gaps.square() @ w + rare * risk

    lows, low_errors = candidates(whole.low, seen.usual_extremes[0], values < 0)
    highs, high_errors = candidates(whole.high, seen.usual_extremes[1], values > 0)
    errors = low_errors[:, None] + high_errors
    rounding = seen.sensitivity.sum() * rounding_variance(highs - lows[:, None])
    errors = (errors + rounding).nan_to_num(torch.inf)
    row, column = divmod(int(errors.argmin()), len(highs))
    return Range(float(lows[row]), float(highs[column]), float(rounding[row, column]))


def wide_reach(narrow: Range) -> float:
    return HEADROOM * max(-narrow.low, narrow.high)


def wide_error(narrow: Range) -> float:
    """What is left of the error in 16 bits, which have no zero point."""
    width = narrow.high - narrow.low
    return narrow.error * (2 * wide_reach(narrow) / 256 / width) ** 2 if width else 0


def table_error(reach: float, seen: Statistics, function: Callable[[Tensor], Tensor], after: Statistics) -> float:
    """The error of a 16-bit table, which draws straight lines between 513 points from -`reach` to `reach`."""
    if not seen.probes or len(after.probes) != len(seen.probes) or not reach:
        return 0
    values, segment = torch.cat(seen.probes), reach / 256
    left = (values / segment).floor() * segment
    drawn = torch.lerp(function(left), function(left + segment), (values - left) / segment)
    errors, weights = (drawn - function(values)).nan_to_num(0, 0, 0).square(), torch.cat(after.probe_weights)
    # The probes pair up unless the table reads only a part of the site.
    return _CLIPPING_PENALTY * float(errors @ weights if len(errors) == len(weights) else errors.mean() * weights.sum())
