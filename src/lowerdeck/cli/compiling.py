"""`lowerdeck compile`."""

import contextlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from lowerdeck.cli.arguments import InputShape
from lowerdeck.cli.startup import require_existing, require_writable, start_tools
from lowerdeck.cli.terminal import note, progress, say, say_json
from lowerdeck.errors import InputError
from lowerdeck.formats.signature import Signature
from lowerdeck.options import NpuOptions, TargetName, check_suffix


def compile_model(
    *,
    model: str,
    target: TargetName,
    output: Path | None,
    calibration: tuple[Path, ...],
    max_samples: int | None,
    shapes: tuple[InputShape, ...],
    report: Path | None,
    as_json: bool,
    precision: tuple[tuple[str, str], ...],
    verify: bool,
    mean: tuple[float, ...] | None,
    std: tuple[float, ...] | None,
    tokenizer: str | None,
    system_config: str | None,
    memory_mode: str | None,
    vela_config: Path | None,
    optimize: Literal["speed", "size"],
    sram_budget: int | None,
    **options: Any,
) -> None:
    start = time.perf_counter()
    require_existing(*calibration)
    require_writable(output, report)
    check_suffix(output or "", target.suffix)
    if Path(model).resolve() in [path.resolve() for path in (output, report) if path]:
        raise InputError(f"{model} is the model; choose another file to write")
    npu = NpuOptions(system_config, memory_mode, vela_config, optimize, sram_budget)
    start_tools(target, verify)

    # What a model's own code prints must not end up in the JSON.
    with progress() as stage, contextlib.redirect_stdout(sys.stderr):
        stage(f"Loading {model}")
        from lowerdeck.cli.models import load_model
        from lowerdeck.cli.samples import read_samples
        from lowerdeck.compiler import compile

        source = load_model(model, shapes)

        def samples(signature: Signature) -> Iterator[tuple[Any, ...]]:
            return (sample.tensors for sample in read_samples(calibration, signature, max_samples))

        program = compile(
            source.model,
            source.inputs,
            target.name,
            calibration=samples if calibration else None,
            dynamic_shapes=source.dynamic_shapes,
            verify=verify,
            example_kwargs=source.kwargs,
            precision=dict(precision),
            npu=None if npu == NpuOptions() else npu,
            preprocessing=source.preprocessing.overridden(mean, std, tokenizer),
            progress=stage,
            **options,
        )
    program.report.notes += source.notes
    output = output or Path(source.name + target.suffix)
    program.save(output)
    if report:
        program.report.save_html(report, source.name)
    if as_json:
        return say_json({"file": str(output), **program.report.to_dict()})
    say(program.report)
    return note(f"Wrote {output}{f' and {report}' if report else ''} in {time.perf_counter() - start:.1f} s")
