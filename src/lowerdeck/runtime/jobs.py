"""What the worker process does. Only here is a vendor's native code loaded."""

import gc
import itertools
import os
import pickle
import sys
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lowerdeck.runtime.tools import EXECUTORCH, REFERENCE_MODEL, VELA


class Array(NamedTuple):
    """A tensor between processes. NumPy has no bfloat16, so its bits travel as int16."""

    data: np.ndarray
    dtype: str
    channels_last: bool = False


_loaded: dict[int, Any] = {}
_handles = itertools.count()


def preload(module: str) -> Any:
    if module == EXECUTORCH:
        import_module("torch")
        runtime = import_module(module)
        import_module("executorch.kernels.quantized")
        return runtime
    return import_module(module)


def _keep(program: Any) -> int:
    _loaded[handle := next(_handles)] = program
    return handle


def load_pte(path: str, threads: int | None) -> int:
    runtime = preload(EXECUTORCH)
    if threads:
        runtime._unsafe_reset_threadpool(threads)
    program = runtime._load_program(path, program_verification=runtime.Verification.InternalConsistency)
    # All at once, because loading a method resets the state that it shares with the others.
    names = [program.get_method_name(index) for index in range(program.num_methods())]
    return _keep({name: program.load_method(name) for name in names})


def to_tensor(array: Array) -> Any:
    import torch

    if not array.data.size:  # the binding aborts unless an empty tensor has PyTorch's default strides
        return torch.empty(array.data.shape, dtype=getattr(torch, array.dtype))
    # Rebuilt in fresh memory, since NumPy's strides for axes of size 1 are arbitrary.
    tensor = torch.from_numpy(array.data.reshape(-1).copy()).view(getattr(torch, array.dtype)).reshape(array.data.shape)
    return tensor.contiguous(memory_format=torch.channels_last) if array.channels_last else tensor


def to_array(tensor: Any, channels_last: bool = False) -> Array:
    import torch

    dtype = str(tensor.dtype).removeprefix("torch.")
    return Array((tensor.view(torch.int16) if dtype == "bfloat16" else tensor).detach().numpy(), dtype, channels_last)


def run_pte(handle: int, method: str, arrays: list[Array], mutated: list[int]) -> list[Array]:
    import torch

    inputs = [to_tensor(array) for array in arrays]
    results = [*_loaded[handle][method].call(inputs), *(inputs[position] for position in mutated)]
    return [to_array(torch.as_tensor(result)) for result in results if result is not None]


def time_pte(handle: int, method: str, arrays: list[Array], seconds: float) -> list[float]:
    """The duration of each warm run."""
    runner, inputs = _loaded[handle][method], [to_tensor(array) for array in arrays]
    return warm_durations(runner.execute, seconds, lambda: runner.set_inputs(inputs))


def warm_durations(run: Callable[[], object], seconds: float, prepare: Callable[[], object] = tuple) -> list[float]:
    durations: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(durations) < 8 or time.perf_counter() < deadline:
        prepare()
        start = time.perf_counter()
        run()
        durations.append(time.perf_counter() - start)
    return durations[max(3, len(durations) // 10) :]


def load_tosa(path: str) -> int:
    return _keep(Path(path).read_bytes())


def run_tosa(handle: int, inputs: list[np.ndarray]) -> list[np.ndarray]:
    model = preload(REFERENCE_MODEL)
    outputs, status = model.run(_loaded[handle], inputs, tosa_level="EIGHTK")
    if status != model.GraphStatus.TOSA_VALID:  # it returns outputs all the same
        raise ValueError(f"the graph's status is {status.name}")
    return [np.asarray(output) for output in outputs]


def run_vela(arguments: list[str]) -> None:
    limit = sys.getrecursionlimit()
    try:
        if preload(VELA).main(arguments):
            raise ValueError("it could not compile the graph")
    finally:
        sys.setrecursionlimit(limit)


def _serve() -> None:
    gc.set_threshold(200_000)  # imports make millions of objects, and no garbage
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # vendors print to standard output
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        job, arguments, released = pickle.load(sys.stdin.buffer)
        for handle in released:
            _loaded.pop(handle, None)
        try:
            result = globals()[job](*arguments)
            reply = True, None if job == "preload" else result
        except (Exception, SystemExit) as error:
            reply = False, str(error) or type(error).__name__
        sys.stdout.flush()
        pickle.dump(reply, replies, protocol=5)
        replies.flush()


if __name__ == "__main__":
    from lowerdeck.runtime import jobs  # under its own name, so that `Array` pickles as both sides know it

    jobs._serve()
