"""Timing, memory and tables. Memory figures need Linux."""

import ctypes
import gc
import re
import statistics
import time
from pathlib import Path

from executorch.extension.pybindings import portable_lib
from executorch.kernels import quantized  # noqa: F401  (registers its kernels)


def _kibibytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def cost_of(work):
    """(result, seconds, peak MiB above what the process held before)."""
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, start = _kibibytes("VmRSS"), time.perf_counter()
    result = work()
    return result, time.perf_counter() - start, (_kibibytes("VmHWM") - before) / 1024


def load(data, threads=1):
    """A function that runs the .pte on the stock runtime. Earlier ones are void once `threads` changes."""
    if portable_lib._threadpool_get_thread_count() != threads:
        portable_lib._unsafe_reset_threadpool(threads)
    method = portable_lib._load_program_from_buffer(data).load_method("forward")
    return lambda *inputs, held=data: method.call(list(inputs), clone_outputs=False)


def latencies(runners, inputs, seconds=3.0):
    """Median milliseconds of each runner. They take turns, so that drift touches all alike."""
    durations = [[] for _ in runners]
    deadline = time.perf_counter() + seconds
    while len(durations[0]) < 6 or time.perf_counter() < deadline:
        for runner, taken in zip(runners, durations):
            runner(*inputs)  # brings its weights back into the cache
            start = time.perf_counter()
            runner(*inputs)
            taken.append(time.perf_counter() - start)
    return [1000 * statistics.median(taken) for taken in durations]


class Table:
    """Prints Markdown rows of "ours / peer's (how many times better)", then geometric means."""

    def __init__(self, *columns):
        self.ratios = {column: {} for column in columns}
        print("| Model | " + " | ".join(columns) + " |\n|---|" + "---|" * len(columns), flush=True)

    def add(self, name, *pairs):
        cells = []
        for ratios, (ours, theirs) in zip(self.ratios.values(), pairs):
            if ours and theirs:
                ratios[name] = theirs / ours
            cells.append(
                f"{_figure(ours)} / {_figure(theirs)}" + (f" ({theirs / ours:.2f}x)" if name in ratios else "")
            )
        print(f"| {name} | " + " | ".join(cells) + " |", flush=True)

    def mean(self, label="Geometric mean", names=None):
        chosen = [[r for name, r in ratios.items() if not names or name in names] for ratios in self.ratios.values()]
        if any(chosen):
            print(
                f"| {label} | " + " | ".join(f"{statistics.geometric_mean(c):.2f}x" if c else "" for c in chosen) + " |"
            )


def _figure(value):
    return "fails" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"
