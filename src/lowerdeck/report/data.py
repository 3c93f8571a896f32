"""The facts of one compile."""

import math
import os
from dataclasses import asdict, dataclass, field
from typing import Any

from lowerdeck.files import write_atomically


@dataclass
class Layer:
    """One of the model's operators, or the part of it that runs in one place."""

    method: str
    module: str
    operator: str
    placement: str
    """"xnnpack", "tosa", "npu" or "cpu"."""
    precision: str
    shape: list[int]
    reads: list[int]
    """The positions in `Report.layers` of the layers that feed this one."""
    fallback_reason: str | None = None
    precision_reason: str | None = None
    """Why it is wider than the mode asked for."""
    error_share: float | None = None
    """Its estimated part, from 0 to 1, of the quantization error at the outputs."""
    cycles: int | None = None
    live_bytes: int = 0
    """The tensors that are needed while it runs, before the back end's own fusion and tiling."""


@dataclass
class OutputError:
    method: str
    name: str
    sqnr_db: float
    """Against PyTorch; infinite where they are equal."""
    max_abs_error: float


@dataclass
class MemoryStep:
    method: str
    step: str
    live_bytes: int


@dataclass
class NpuEstimate:
    """Vela's estimates, summed over the delegates of the main method (memory: the largest)."""

    accelerator: str
    system_config: str
    memory_mode: str
    cycles: int
    milliseconds: float
    sram_bytes: int
    dram_bytes: int
    flash_bytes: int
    scratch_bytes: int
    fast_scratch_bytes: int
    cycles_by_module: dict[str, int]


@dataclass
class Report:
    target: str
    quantize: str | None
    file_bytes: int
    arena_bytes: int
    state_bytes: int
    delegates: int
    kernel_calls: dict[str, int]
    """How often each of ExecuTorch's CPU kernels is called; the app must link these."""
    layers: list[Layer]
    memory_timeline: list[MemoryStep]
    npu: NpuEstimate | None = None
    verified_on: str | None = None
    outputs: list[OutputError] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def costliest_layers(self, count: int = 5) -> list[Layer]:
        """Those that lose most accuracy to quantization."""
        lossy = [layer for layer in self.layers if layer.error_share]
        return sorted(lossy, key=lambda layer: -(layer.error_share or 0))[:count]

    def to_dict(self) -> dict[str, Any]:
        """JSON has no infinity, so an exact output's `sqnr_db` is None."""

        def finite(items: list[tuple[str, Any]]) -> dict[str, Any]:
            return {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in items}

        return asdict(self, dict_factory=finite)

    def save_html(self, path: str | os.PathLike[str], title: str = "Model") -> None:
        """Writes one self-contained page."""
        from lowerdeck.report.page import html_page

        write_atomically(path, html_page(self, title).encode(errors="replace"))

    def __str__(self) -> str:
        from lowerdeck.report.text import summary

        return summary(self)
