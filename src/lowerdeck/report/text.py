"""The report as plain text."""

import math
from collections import defaultdict
from collections.abc import Iterable

from lowerdeck.report.data import Layer, Report

_MOST_NAMES = 3


def byte_count(size: int) -> str:
    return next(
        (f"{size / 1024**n:.1f} {unit}" for n, unit in ((3, "GiB"), (2, "MiB"), (1, "KiB")) if size >= 1024**n),
        f"{size} B",
    )


def _name(layer: Layer) -> str:
    return layer.module or layer.operator


def _by_reason(pairs: Iterable[tuple[str | None, Layer]]) -> list[str]:
    names: dict[str, dict[str, None]] = defaultdict(dict)
    for reason, layer in pairs:
        if reason:
            names[reason][_name(layer)] = None
    return [
        f"  {reason}: {', '.join([*found][:_MOST_NAMES])}"
        + (f" and {len(found) - _MOST_NAMES} more" if len(found) > _MOST_NAMES else "")
        for reason, found in names.items()
    ]


def summary(report: Report) -> str:
    lines = [f"{report.target}, {report.quantize or 'float'}: {byte_count(report.file_bytes)}"]
    if not report.target.startswith("TOSA"):
        state = f", state {byte_count(report.state_bytes)}" if report.state_bytes else ""
        calls = sum(report.kernel_calls.values())
        lines.append(
            f"Delegates {report.delegates}, CPU kernel calls {calls}, arena {byte_count(report.arena_bytes)}{state}"
        )
    sections = {
        "On the CPU": _by_reason((layer.fallback_reason, layer) for layer in report.layers),
        "Held wider": _by_reason(
            (layer.precision_reason and f"{layer.precision}, {layer.precision_reason}", layer)
            for layer in report.layers
        ),
        "Largest shares of the quantization error": [
            f"  {layer.error_share:.0%} {_name(layer)}" for layer in report.costliest_layers()
        ],
    }
    if npu := report.npu:
        slowest = sorted(npu.cycles_by_module.items(), key=lambda item: -item[1])[:5]
        sections[f"Vela's estimates ({npu.system_config}, {npu.memory_mode})"] = [
            f"  {npu.cycles:,} cycles, {npu.milliseconds:.2f} ms",
            "  SRAM {}, DRAM {}, flash {}".format(*map(byte_count, (npu.sram_bytes, npu.dram_bytes, npu.flash_bytes))),
            *(f"  {cycles:>12,} cycles in {module or 'the model itself'}" for module, cycles in slowest),
        ]
    sections[f"Against PyTorch, on {report.verified_on}"] = [
        f"  {'' if output.method == 'forward' else output.method + ' '}{output.name}: "
        + (
            "exact"
            if math.isinf(output.sqnr_db)
            else f"SQNR {output.sqnr_db:.1f} dB, largest error {output.max_abs_error:.2g}"
        )
        for output in report.outputs
    ]
    lines += [line for title, body in sections.items() if body for line in (f"{title}:", *body)]
    return "\n".join([*lines, *([] if report.verified_on else ["Not verified."]), *report.notes])
