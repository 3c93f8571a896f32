"""A file loaded on its vendor's runtime. Tensors here are as the file stores them."""

import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from lowerdeck.errors import RuntimeFailure, require_extra
from lowerdeck.formats import tosa, tosa_writer
from lowerdeck.formats.signature import Signature
from lowerdeck.formats.tosa_schema import NUMPY_NAMES
from lowerdeck.runtime.jobs import to_array, to_tensor
from lowerdeck.runtime.worker import Worker, shared_worker

EXECUTORCH, REFERENCE_MODEL = "the ExecuTorch runtime", "Arm's reference model"


class Session(Protocol):
    def run(self, method: str, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The outputs, then the new values of mutated inputs."""


class _Loaded:
    def __init__(self, vendor: str, worker: Worker, job: str, data: memoryview, *options: Any) -> None:
        self.vendor, self.worker = vendor, worker
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            path = Path(folder, "program")
            path.write_bytes(data)
            self.handle = worker.call(vendor, job, str(path), *options)
        weakref.finalize(self, lambda handle: worker.released.append(handle), self.handle)

    def call(self, job: str, *arguments: Any) -> Any:
        if not self.worker.is_alive:
            raise SessionLost(f"{self.vendor} crashed earlier, and the program's state is lost; call reset()")
        return self.worker.call(self.vendor, job, self.handle, *arguments)


class SessionLost(RuntimeFailure):
    """The worker that held a loaded file is gone."""


class PteSession:
    def __init__(self, data: memoryview, signatures: dict[str, Signature], threads: int | None = None) -> None:
        require_extra("executorch", "xnnpack", "Running a .pte")
        # The thread count is the whole process's, so a session that sets it gets its own.
        worker = Worker() if threads else shared_worker()
        if threads:
            weakref.finalize(self, worker.close)
        self._loaded = _Loaded(EXECUTORCH, worker, "load_pte", data, threads)
        self._signatures = signatures

    def _arrays(self, method: str, inputs: Sequence[Tensor]) -> list[Any]:
        specs = self._signatures[method].inputs
        return [to_array(tensor, spec.layout == "channels_last") for tensor, spec in zip(inputs, specs)]

    def run(self, method: str, inputs: Sequence[Tensor]) -> list[Tensor]:
        mutated = [position for position, spec in enumerate(self._signatures[method].inputs) if spec.mutated]
        return [
            to_tensor(array) for array in self._loaded.call("run_pte", method, self._arrays(method, inputs), mutated)
        ]

    def time(self, method: str, inputs: Sequence[Tensor], seconds: float) -> list[float]:
        return list(self._loaded.call("time_pte", method, self._arrays(method, inputs), seconds))


class TosaSession:
    def __init__(self, data: memoryview) -> None:
        require_extra("tosa_tools", "arm", "Running a TOSA graph")
        file = tosa.decode(data)
        self._outputs = [file.graph.tensors[name] for name in file.graph.outputs]
        runnable = tosa_writer.as_1_0(file) if file.version == "0.80" else data
        self._loaded = _Loaded(REFERENCE_MODEL, shared_worker(), "load_tosa", runnable)

    def run(self, _method: str, inputs: Sequence[Tensor]) -> list[Tensor]:
        results = self._loaded.call("run_tosa", [np.array(tensor.numpy(), order="C") for tensor in inputs])
        return [
            torch.from_numpy(np.frombuffer(bytearray(raw.tobytes()), NUMPY_NAMES[tensor.dtype])).reshape(tensor.shape)
            for raw, tensor in zip(results, self._outputs)
        ]
