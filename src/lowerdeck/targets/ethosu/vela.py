"""Runs Arm's Vela on one TOSA graph, and reads its commands and estimates."""

import csv
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lowerdeck.errors import InputError
from lowerdeck.formats import ethosu
from lowerdeck.options import NpuOptions
from lowerdeck.runtime.worker import shared_worker

# ExecuTorch's defaults: (system configuration, memory mode).
_DEFAULTS = {
    "u55": ("Ethos_U55_High_End_Embedded", "Shared_Sram"),
    "u65": ("Ethos_U65_High_End", "Dedicated_Sram_384KB"),
    "u85": ("Ethos_U85_SYS_DRAM_Mid", "Sram_Only"),
}
# From flash or DRAM, as Vela estimates it for fully connected layers in those configurations.
_WEIGHT_BYTES_PER_CYCLE = {"u55": 0.85, "u65": 3.5, "u85": 10}


@dataclass(frozen=True)
class Settings:
    accelerator: str
    system_config: str
    memory_mode: str
    config_file: str
    optimize: str
    sram_budget: int | None

    @classmethod
    def resolve(cls, accelerator: str, options: NpuOptions) -> "Settings":
        system_config, memory_mode = _DEFAULTS[accelerator.split("-")[1]]
        if options.optimize not in ("speed", "size"):
            raise InputError(f"optimize must be 'speed' or 'size', not {options.optimize!r}")
        if options.sram_budget is not None and options.sram_budget <= 0:
            raise InputError("the SRAM budget must be a positive number of bytes")
        if options.config_file and not Path(options.config_file).is_file():
            raise InputError(f"cannot read Vela's configuration file {options.config_file}")
        return cls(
            accelerator,
            options.system_config or system_config,
            options.memory_mode or memory_mode,
            str(Path(options.config_file).resolve()) if options.config_file else "Arm/vela.ini",
            "Performance" if options.optimize == "speed" else "Size",
            options.sram_budget,
        )

    @property
    def macs_per_element(self) -> float:
        _, family, macs = self.accelerator.split("-")
        return int(macs) * (0.2 if family == "u85" else 0.6)

    @property
    def macs_per_weight_byte(self) -> float:
        _, family, macs = self.accelerator.split("-")
        return 0 if self.memory_mode == "Sram_Only" else int(macs) / _WEIGHT_BYTES_PER_CYCLE[family]

    def flags(self) -> list[str]:
        # Vela trades speed for memory to stay under the limit, where it can. A dedicated SRAM has its own size.
        limited = self.sram_budget and "dedicated" not in self.memory_mode.lower()
        return [
            f"--accelerator-config={self.accelerator}",
            f"--config={self.config_file}",
            f"--system-config={self.system_config}",
            f"--memory-mode={self.memory_mode}",
            f"--optimise={self.optimize}",
            "--output-format=raw",
            *([f"--arena-cache-size={self.sram_budget}"] if limited else []),
        ]


@dataclass
class Compiled:
    payload: bytes
    input_count: int
    scratch_bytes: int
    fast_scratch_bytes: int
    summary: dict[str, str]
    cycles_by_tensor: Counter[str]
    tensors_by_sram: list[str]
    """Starting where the most is in use."""

    def kibibytes(self, column: str) -> int:
        return round(float(self.summary.get(column) or 0) * 1024)


def _ports(raw: np.lib.npyio.NpzFile, side: str) -> list[ethosu.Port]:
    columns = (raw[f"{side}_{name}"].tolist() for name in ("shape", "elem_size", "offset", "region"))
    return [ethosu.Port(tuple(shape), *rest) for shape, *rest in zip(*columns)]


def _rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def run(graph: memoryview, settings: Settings) -> Compiled:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "graph.tosa").write_bytes(graph)
        arguments = [str(folder / "graph.tosa"), *settings.flags(), "--verbose-performance", f"--output-dir={folder}"]
        shared_worker().call("Vela", "run_vela", arguments)
        with np.load(folder / "graph_vela.npz") as raw:
            inputs, scratch = _ports(raw, "input"), int(raw["scratch_size"])
            commands, weights = raw["cmd_data"].tobytes(), raw["weight_data"].tobytes()
            payload = ethosu.encode(commands, weights, scratch, inputs, _ports(raw, "output"))
            fast_scratch = int(raw["scratch_fast_size"])
        layers = [row for path in folder.glob("*per-layer.csv") for row in _rows(path)]
        summary = _rows(next(folder.glob("*summary*.csv")))[0]
    cycles: Counter[str] = Counter()
    for row in layers:
        cycles[row["Name"]] += round(float(row["Op Cycles"]))
    peak = [row["Name"] for row in sorted(layers, key=lambda row: -float(row["Staging Usage"]))]
    return Compiled(payload, len(inputs), scratch, fast_scratch, summary, cycles, peak)
