"""What a caller can ask for, and the names of targets and modes. It imports nothing heavy."""

import difflib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from lowerdeck.errors import InputError

MODES = ("int8", "int8-dynamic", "int4-weights", "int16x8", "fp16")
PRECISIONS = ("int8", "int16", "float")
ACCELERATORS = tuple(
    f"ethos-{family}-{macs}"
    for family, sizes in (("u55", (32, 64, 128, 256)), ("u65", (256, 512)), ("u85", (128, 256, 512, 1024, 2048)))
    for macs in sizes
)
TOSA_TARGETS = ("TOSA-1.0+FP", "TOSA-1.0+INT", "TOSA-1.0+INT+int16", "TOSA-0.80+MI", "TOSA-0.80+BI")
TARGETS = ("xnnpack", *TOSA_TARGETS, *ACCELERATORS)

Samples = Iterable[Any] | Callable[[Any], Iterable[Any]]
"""Calibration samples, or a function that makes them from the method's `Signature`."""

_TOSA_FEATURES = {
    "tosa-1.0": {
        "fp": {"FP"},
        "int": {"INT"},
        **{name: {name} for name in ("int16", "int4", "doubleround")},
    },
    "tosa-0.80": {"bi": {"INT", "int16"}, "mi": {"FP", "INT", "int16"}, "doubleround": {"doubleround"}},
}


@dataclass(frozen=True)
class Method:
    """Another method of the model, compiled into the same .pte with shared weights and state."""

    inputs: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    dynamic_shapes: Any = None
    calibration: Samples | None = None


@dataclass(frozen=True)
class NpuOptions:
    """Settings for Vela. Where one is None, it is ExecuTorch's default for the NPU."""

    system_config: str | None = None
    memory_mode: str | None = None
    config_file: str | os.PathLike[str] | None = None
    optimize: Literal["speed", "size"] = "speed"
    sram_budget: int | None = None
    """In bytes."""


@dataclass(frozen=True)
class Options:
    fallback: bool = True
    quantized_io: bool = False
    nhwc_inputs: bool = False
    dump_dir: Path | None = None
    npu: NpuOptions = NpuOptions()


@dataclass(frozen=True)
class TargetName:
    family: Literal["xnnpack", "tosa", "ethos-u"]
    name: str
    version: str = "1.0"
    features: frozenset[str] = frozenset()

    @property
    def suffix(self) -> str:
        return ".tosa" if self.family == "tosa" else ".pte"

    @property
    def extra(self) -> str:
        return "xnnpack" if self.family == "xnnpack" else "arm"

    @property
    def is_installed(self) -> bool:
        """Whether the vendor's packages that verify this target are here."""
        packages = {"xnnpack": ["executorch"], "tosa": ["tosa_tools"], "ethos-u": ["tosa_tools", "ethosu"]}
        return all(map(find_spec, packages[self.family]))

    @property
    def integer_only(self) -> bool:
        return self.family != "xnnpack" and "FP" not in self.features

    @property
    def modes(self) -> tuple[str, ...]:
        if self.family == "xnnpack":
            return "int8", "int8-dynamic", "int4-weights", "fp16"
        needs = {"int8": {"INT"}, "int16x8": {"INT", "int16"}, "fp16": {"FP"}}
        return tuple(mode for mode, features in needs.items() if features <= self.features)


def unknown(what: str, given: object, choices: Iterable[str]) -> InputError:
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(str(given).lower(), by_lower_case, n=1, cutoff=0.5)
    hint = f"Did you mean '{by_lower_case[close[0]]}'? " if close else ""
    return InputError(f"unknown {what} '{given}'. {hint}Choose from: {', '.join(by_lower_case.values())}")


def check_suffix(path: str | os.PathLike[str], suffix: str) -> None:
    if Path(path).suffix.lower() in {".pte", ".tosa"} - {suffix}:
        raise InputError(f"this program is a {suffix} file, and cannot be saved as {path}")


def parse_target(text: str) -> TargetName:
    name = str(text).strip().lower()
    if name == "xnnpack":
        return TargetName("xnnpack", name)
    if name in ACCELERATORS:
        return TargetName("ethos-u", name, features=frozenset({"INT", "int16"}))
    version, *parts = name.split("+")
    known = _TOSA_FEATURES.get(version, {})
    features = frozenset(feature for part in parts for feature in known.get(part, ()))
    if not features & {"FP", "INT"} or any(part not in known for part in parts):
        raise unknown("target", text, TARGETS)
    spelled = [part.upper() if len(part) <= 3 else part for part in parts]
    return TargetName("tosa", "+".join([version.upper(), *spelled]), version.removeprefix("tosa-"), features)


def parse_mode(text: str | None, target: TargetName) -> str | None:
    if text is None:
        return "int8" if target.integer_only else None
    mode = str(text).strip().lower()
    if mode not in MODES:
        raise unknown("quantization mode", text, MODES)
    if mode not in target.modes:
        raise InputError(f"{target.name} cannot run '{mode}'; it has {', '.join(target.modes)}")
    return mode
