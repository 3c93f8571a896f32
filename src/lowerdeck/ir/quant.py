"""Integer grids that real values are rounded to."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Quant:
    """A signed code `q` stands for `(q - zero_point) * scale`."""

    scale: float
    zero_point: int = 0
    bits: int = 8

    @property
    def lowest(self) -> int:
        return -(1 << self.bits - 1)

    @property
    def highest(self) -> int:
        return (1 << self.bits - 1) - 1

    @property
    def dtype(self) -> torch.dtype:
        return torch.int8 if self.bits == 8 else torch.int16

    @property
    def reach(self) -> int:
        """The largest distance of a code from the zero point."""
        return max(self.highest - self.zero_point, self.zero_point - self.lowest)

    @classmethod
    def covering(cls, low: float, high: float, bits: int = 8) -> "Quant":
        """The finest grid that holds zero and the range. TOSA gives 16-bit tensors no zero point."""
        low, high = min(low, 0.0), max(high, 0.0)
        scale = (high - low) / 255 if bits == 8 else max(high, -low) / 32767
        scale = torch.tensor(scale if scale > 1e-30 else 1.0, dtype=torch.float32).item()
        return cls(scale, round(-128 - low / scale) if bits == 8 else 0, bits)

    def code(self, real: float) -> int:
        return round(min(max(real / self.scale + self.zero_point, self.lowest), self.highest))

    def quantize(self, real: Tensor) -> Tensor:
        return (self._steps(real) + self.zero_point).to(self.dtype)

    def dequantize(self, codes: Tensor) -> Tensor:
        return (codes.to(torch.float32) - self.zero_point) * self.scale

    def snap(self, real: Tensor) -> Tensor:
        return self._steps(real).mul_(self.scale)

    def _steps(self, real: Tensor) -> Tensor:
        steps = (real * (1 / self.scale)).round_()
        return steps.clamp_(self.lowest - self.zero_point, self.highest - self.zero_point)
