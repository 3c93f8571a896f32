"""The arithmetic of TOSA's RESCALE."""

import math
from typing import NamedTuple

_SMALLEST_SHIFT, _LARGEST_SHIFT = 2, 62


class FixedPoint(NamedTuple):
    """Stands for `multiplier / 2**shift`."""

    multiplier: int
    shift: int

    @classmethod
    def nearest(cls, scale: float, bits: int = 32) -> "FixedPoint":
        """For a multiplier of 32 or 16 bits. A scale too large to express becomes the largest there is."""
        mantissa, exponent = math.frexp(scale)
        multiplier, shift = round(math.ldexp(mantissa, bits - 1)), bits - 1 - exponent
        if multiplier == 1 << bits - 1:  # the mantissa rounded up to 1
            multiplier, shift = multiplier >> 1, shift - 1
        if shift > _LARGEST_SHIFT:
            return cls(round(math.ldexp(scale, _LARGEST_SHIFT)), _LARGEST_SHIFT)
        return cls(multiplier, shift) if shift >= _SMALLEST_SHIFT else cls((1 << bits - 1) - 1, _SMALLEST_SHIFT)

    def apply(self, value: int, double_round: bool = False) -> int:
        rounding = 1 << self.shift - 1
        if double_round and self.shift > 31:
            rounding += 1 << 30 if value >= 0 else -(1 << 30)
        return (value * self.multiplier + rounding) >> self.shift

    def safe_up_to(self, bits: int = 32) -> int:
        """The largest magnitude whose result the specification defines."""
        if bits == 32:
            return (1 << self.shift - 1) - 1
        return ((2**31 - 2) << self.shift) // max(self.multiplier, 1)
