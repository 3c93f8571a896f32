"""`lowerdeck run` and `lowerdeck bench`."""

import io
import statistics
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lowerdeck.cli.startup import require_existing, require_writable, start_tools
from lowerdeck.cli.terminal import note, progress, say, say_json
from lowerdeck.files import write_atomically
from lowerdeck.formats import identify
from lowerdeck.formats.pte import PteFile
from lowerdeck.options import parse_target

if TYPE_CHECKING:
    from numpy import ndarray

_SHOWN = 5


def _is_pte(file: Path) -> bool:
    """Also refuses a damaged file, before torch is imported."""
    return isinstance(identify.read_file(file, identify.map_file(file)).file, PteFile)


def run_file(
    *,
    file: Path,
    inputs: tuple[Path, ...],
    output: Path | None,
    method: str | None,
    mean: tuple[float, ...] | None,
    std: tuple[float, ...] | None,
    tokenizer: str | None,
    as_json: bool,
) -> None:
    require_existing(*inputs)
    require_writable(output)
    start_tools(parse_target("xnnpack" if _is_pte(file) else "TOSA-1.0+FP"))
    from lowerdeck.cli.samples import read_samples
    from lowerdeck.program import load
    from lowerdeck.runtime.tensors import as_numpy

    program = load(file)
    method = method or program.main_method
    signature = program.signature(method)
    signature = replace(signature, preprocessing=signature.preprocessing.overridden(mean, std, tokenizer))
    kept: dict[str, list[ndarray]] = {spec.name: [] for spec in signature.outputs}
    records = []
    for sample in read_samples(inputs, signature):
        results = dict(zip(kept, map(as_numpy, program.run_method(method, *sample.tensors))))
        if sample.rows:
            batch = sample.tensors[0].shape[:1]
            results = {name: x[: sample.rows] if x.shape[:1] == batch else x for name, x in results.items()}
        if as_json:
            records.append({"input": sample.origin, "outputs": {name: _as_json(x) for name, x in results.items()}})
        else:
            say("\n".join([sample.origin, *(f"  {name}: {_glimpse(x)}" for name, x in results.items())]))
        for name, result in results.items() if output else ():
            kept[name].append(result)
    if as_json:
        say_json(records)
    if output:
        _save(output, kept)
        note(f"Wrote {output}")


def _as_json(array: "ndarray") -> Any:
    import numpy as np

    return np.where(np.isfinite(array), array.astype(object), np.array(None)).tolist()


def _glimpse(array: "ndarray") -> str:
    kind, values = f"{array.dtype}{list(array.shape)}", array.reshape(-1)
    if array.ndim == 2 and len(array) == 1 and array.size > _SHOWN and array.dtype.kind == "f":
        return f"{kind}, largest at " + ", ".join(f"{at} ({values[at]:.4g})" for at in (-values).argsort()[:_SHOWN])
    return " ".join([kind, *(f"{value:.6g}" for value in values[:_SHOWN]), *["..."] * (array.size > _SHOWN)])


def _save(path: Path, outputs: dict[str, list["ndarray"]]) -> None:
    """Samples are joined along the first axis; those of unequal shapes are numbered instead."""
    import numpy as np

    joined: dict[str, ndarray] = {}
    for name, parts in outputs.items():
        if len({part.shape[1:] for part in parts}) > 1:
            joined |= {f"{name}.{index}": part for index, part in enumerate(parts)}
        else:
            joined[name] = parts[0] if len(parts) == 1 else np.concatenate([np.atleast_1d(part) for part in parts])
    # Not np.savez, which would take an output named "file" for its own argument.
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, array in joined.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
    write_atomically(path, buffer.getbuffer())


def bench_file(*, file: Path, threads: int, seconds: float, method: str | None, as_json: bool) -> None:
    is_pte = _is_pte(file)
    with progress() as stage:
        stage("Measuring")
        from lowerdeck.program import load
        from lowerdeck.runtime import sessions

        durations = [1000 * duration for duration in load(file).time(method, threads, seconds)]
    cuts = statistics.quantiles(durations, n=100, method="inclusive")
    latency = {"min": min(durations), "p50": cuts[49], "p90": cuts[89], "p99": cuts[98], "max": max(durations)}
    runtime, threads = (sessions.EXECUTORCH, threads) if is_pte else (sessions.REFERENCE_MODEL, 1)
    if as_json:
        return say_json({"runtime": runtime, "threads": threads, "runs": len(durations), "latency_ms": latency})
    say(f"{len(durations):,} warm runs on {runtime}, {threads} thread{'s' * (threads > 1)}")
    say("  ".join(f"{name} {value:.4g} ms" for name, value in latency.items()))
    return None if is_pte else say("The reference model is built to be exact: its speed says nothing of a device's.")
