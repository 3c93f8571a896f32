"""A compiled file: saved, loaded and run."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lowerdeck.errors import InputError, explained
from lowerdeck.files import write_atomically
from lowerdeck.formats import ethosu, identify
from lowerdeck.formats.pte import PteFile
from lowerdeck.formats.signature import Signature, TensorSpec
from lowerdeck.options import check_suffix, unknown
from lowerdeck.report.data import Report
from lowerdeck.report.header import c_header
from lowerdeck.runtime.jobs import warm_durations
from lowerdeck.runtime.sessions import PteSession, Session, SessionLost, TosaSession
from lowerdeck.runtime.tensors import flatten_arguments, from_stored, synthetic_inputs, to_stored


class Program:
    """What `compile` and `load` return."""

    def __init__(
        self,
        data: memoryview,
        target: str | None,
        signatures: dict[str, Signature],
        report: Report | None = None,
        open_session: Callable[[], Session] | None = None,
        has_state: bool = False,
    ) -> None:
        self.data = data.toreadonly()
        """The file's bytes."""
        self.target = target
        self.methods = signatures
        self._report = report
        self._open_session = open_session or self._open_on_vendor_runtime
        self._has_state = has_state
        self._session: Session | None = None

    @property
    def main_method(self) -> str:
        return "forward" if "forward" in self.methods else next(iter(self.methods), "forward")

    @property
    def inputs(self) -> list[TensorSpec]:
        return self.methods[self.main_method].inputs

    @property
    def outputs(self) -> list[TensorSpec]:
        return self.methods[self.main_method].outputs

    @property
    def report(self) -> Report:
        if self._report is None:
            raise InputError("a loaded file has no report; `lowerdeck inspect` describes it")
        return self._report

    @property
    def suffix(self) -> str:
        return ".tosa" if self.data[4:8] == b"TOSA" else ".pte"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the file, or with the suffix .h a C header that holds it. An old file is replaced whole."""
        check_suffix(path, self.suffix)
        if Path(path).suffix.lower() == ".h":
            write_atomically(path, c_header(Path(path).stem, self.data, self.methods[self.main_method], self._report))
        else:
            write_atomically(path, self.data)

    def run(self, /, *args: Any, **kwargs: Any) -> list[Tensor]:
        """Takes what the model takes, and returns its outputs as a flat list."""
        return self.run_method(self.main_method, *args, **kwargs)

    def signature(self, method: str) -> Signature:
        if method not in self.methods:
            raise unknown("method", method, self.methods)
        return self.methods[method]

    def run_method(self, method: str, /, *args: Any, **kwargs: Any) -> list[Tensor]:
        signature = self.signature(method)
        inputs = flatten_arguments(signature, args, kwargs)
        stored = [to_stored(spec, tensor) for spec, tensor in zip(signature.inputs, inputs)]
        try:
            results = self._loaded().run(method, stored)
        except SessionLost:
            if self._has_state:
                raise
            self.reset()
            results = self._loaded().run(method, stored)
        written = [(spec, tensor) for spec, tensor in zip(signature.inputs, inputs) if spec.mutated]
        for (spec, tensor), result in zip(written, results[len(signature.outputs) :]):
            tensor.copy_(from_stored(spec, result))
        return [from_stored(spec, result) for spec, result in zip(signature.outputs, results)]

    def time(self, method: str | None = None, threads: int = 1, seconds: float = 2.0) -> list[float]:
        """The seconds that each warm run takes on made-up inputs. The program's own state does not change."""
        method = method or self.main_method
        signature = self.signature(method)
        with explained("cannot make inputs of the sizes that the file states"):
            inputs = [*map(to_stored, signature.inputs, synthetic_inputs(signature))]
        if self._open_session == self._open_on_vendor_runtime and self.suffix == ".pte":
            return PteSession(self.data, self.methods, threads).time(method, inputs, seconds)
        session = self._open_session()
        return warm_durations(lambda: session.run(method, inputs), seconds)

    def reset(self) -> None:
        """Returns all state to its initial value."""
        self._session = None

    def _loaded(self) -> Session:
        self._session = self._session or self._open_session()
        return self._session

    def _open_on_vendor_runtime(self) -> Session:
        return TosaSession(self.data) if self.suffix == ".tosa" else PteSession(self.data, self.methods)


def _needs_an_npu() -> Session:
    raise InputError(
        "this file holds Ethos-U commands, which only an NPU can run. "
        "The program that `compile` returns can run its graphs on Arm's reference model."
    )


def load(path: str | os.PathLike[str]) -> Program:
    """Reads a .pte or .tosa file."""
    data = memoryview(bytes(identify.map_file(path)))  # a copy: the file may be overwritten later
    contents = identify.read_file(path, data)
    for signature in contents.signatures.values():
        for spec in (*signature.inputs, *signature.outputs):
            if not isinstance(getattr(torch, spec.dtype, None), torch.dtype):
                raise InputError(f"{path}: '{spec.name}' is {spec.dtype}, which lowerdeck cannot pass or read")
    plans = contents.file.program["execution_plan"] if isinstance(contents.file, PteFile) else []
    on_npu = any(delegate["id"] == ethosu.BACKEND_ID for plan in plans for delegate in plan["delegates"])
    has_state = bool(plans) and (contents.target is None or any(len(p["non_const_buffer_sizes"]) > 2 for p in plans))
    return Program(data, contents.target, contents.signatures, None, _needs_an_npu if on_npu else None, has_state)
