"""The one call: export, import, optimize, quantize, lower, write, verify."""

import contextlib
import gc
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from lowerdeck import ops
from lowerdeck.collect import collect
from lowerdeck.divergence import first_divergence
from lowerdeck.errors import InputError, VerificationError
from lowerdeck.files import write_atomically
from lowerdeck.formats import tosa
from lowerdeck.formats.signature import Preprocessing, Signature
from lowerdeck.frontend import capture
from lowerdeck.frontend.program import import_program, mutated_buffers
from lowerdeck.ir.graph import Graph
from lowerdeck.options import Method, NpuOptions, Options, Samples, TargetName, parse_mode, parse_target
from lowerdeck.program import Program
from lowerdeck.quantize.quantizer import STATIC_MODES, Calibration, quantize_graph
from lowerdeck.quantize.result import Findings
from lowerdeck.runtime.tensors import flatten_arguments, synthetic_inputs
from lowerdeck.targets.base import Target, Unit
from lowerdeck.targets.ethosu.target import EthosUTarget
from lowerdeck.targets.tosa.target import TosaTarget
from lowerdeck.targets.xnnpack.target import XnnpackTarget
from lowerdeck.transforms.boundary import with_layouts
from lowerdeck.transforms.pipeline import optimize
from lowerdeck.verify import Mismatch, Subject
from lowerdeck.verify import verify as verify_program

_TARGETS: dict[str, type[Target]] = {"xnnpack": XnnpackTarget, "tosa": TosaTarget, "ethos-u": EthosUTarget}


def compile(
    model: nn.Module | ExportedProgram,
    example_inputs: tuple[Any, ...] | None = None,
    target: str = "xnnpack",
    quantize: str | None = None,
    calibration: Samples | None = None,
    dynamic_shapes: Any = None,
    fallback: bool = True,
    verify: bool = True,
    dump_dir: str | os.PathLike[str] | None = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    methods: Mapping[str, Method | tuple[Any, ...]] | None = None,
    precision: Mapping[str, str] | None = None,
    quantized_io: bool = False,
    nhwc_inputs: bool = False,
    npu: NpuOptions | None = None,
    preprocessing: Preprocessing | None = None,
    progress: Callable[[str], None] = lambda _: None,
) -> Program:
    """Compiles a model for a target. docs/api.md describes each argument."""
    name = parse_target(target)
    mode = parse_mode(quantize, name)
    if npu and name.family != "ethos-u":
        raise InputError(f"NPU options are for the ethos-u targets, not {name.name}")
    options = Options(fallback, quantized_io, nhwc_inputs, _folder(dump_dir), npu or NpuOptions())
    backend = _TARGETS[name.family](name, options)
    requests = _requests(model, example_inputs, example_kwargs, dynamic_shapes, calibration, methods)
    backend.prepare_tools(verify)

    with _contained():
        progress("Exporting")
        exported = {method: _export(model, method, request) for method, request in requests.items()}
        state_names = {buffer for program in exported.values() for buffer in mutated_buffers(program)}
        subjects, units = [], {}
        for method, request in requests.items():
            progress("Optimizing")
            imported = import_program(exported[method], state_names)
            if name.family != "xnnpack":
                tosa.require_room(_least_weight_bytes(imported.graph, mode))
            graph, signature = with_layouts(
                imported.graph, imported.signature, backend.keeps_memory_format, nhwc_inputs
            )
            signature = replace(signature, preprocessing=preprocessing or Preprocessing())
            _dump(options, method, "imported", graph)
            graph = backend.prepare(optimize(graph, mode in STATIC_MODES))
            _dump(options, method, "optimized", graph)
            example = _example(signature, exported[method], request)
            given = request.calibration
            samples = Calibration(
                given if isinstance(given, Iterable) or not callable(given) else given(signature),
                signature,
                example,
                progress,
            )
            quantized = quantize_graph(graph, mode, backend.support, samples, precision or {})
            if quantized:
                _dump(options, method, "quantized", quantized.graph)
            elif quantized_io:
                raise InputError("quantized_io needs a statically quantized model: pass quantize='int8'")
            subjects.append(Subject(method, imported, example, signature, graph, quantized))
            units[method] = Unit(quantized.graph if quantized else graph, signature, imported.problems)

        progress(f"Lowering to {name.name}")
        emitted = backend.emit(units)
        findings = {
            subject.name: subject.quantized.findings if subject.quantized else Findings() for subject in subjects
        }
        report = collect(backend, mode or ("int8" if any(s.quantized for s in subjects) else None), emitted, findings)
        program = Program(emitted.data, name.name, emitted.signatures, report, emitted.open_session, bool(state_names))
        if verify:
            progress(f"Verifying on {backend.runtime}")
            try:
                report.outputs = verify_program(program, subjects)
            except Mismatch as mismatch:
                progress("Finding the first layer that diverges")
                finding = first_divergence(mismatch, partial(_probe, name, options))
                raise VerificationError(f"{mismatch}\n{finding}") from None
            report.verified_on = backend.runtime
        return program


def _probe(name: TargetName, options: Options, unit: Unit) -> Program:
    emitted = _TARGETS[name.family](name, replace(options, fallback=True, dump_dir=None)).emit({"forward": unit})
    return Program(emitted.data, name.name, emitted.signatures, None, emitted.open_session)


def _least_weight_bytes(graph: Graph, mode: str | None) -> int:
    """Known before the slow stages. A view counts for no more than the storage that it shows."""
    constants = [node.value for node in graph.nodes if isinstance(node, ops.Const) and node.is_float]
    elements = {x.data_ptr(): min(x.numel(), x.untyped_storage().nbytes() // x.itemsize) for x in constants}
    return sum(elements.values()) * {None: 4, "fp16": 2}.get(mode, 1)


@contextlib.contextmanager
def _contained() -> Iterator[None]:
    """Leaves no trace on the caller's terminal or random state."""
    # Graphs are many small objects that all live to the end; collecting among them only costs time.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with capture.quietly(), torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        if was_collecting:
            gc.enable()


def _as_tuple(inputs: Any) -> tuple[Any, ...]:
    return () if inputs is None else tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)


def _requests(
    model: object,
    inputs: Any,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    calibration: Samples | None,
    methods: Mapping[str, Method | tuple[Any, ...]] | None,
) -> dict[str, Method]:
    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None or methods:
            raise InputError("an ExportedProgram's shapes and method are fixed; pass the nn.Module instead")
    elif not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise InputError(f"the model must be an eager nn.Module or an ExportedProgram, not a {type(model).__name__}")
    elif inputs is None and kwargs is None and not methods:
        raise InputError("an nn.Module needs example_inputs, a tuple of tensors to trace it with")
    requests = {}
    if inputs is not None or kwargs is not None or not methods:
        requests["forward"] = Method(_as_tuple(inputs), kwargs or {}, dynamic_shapes, calibration)
    return requests | {
        name: m if isinstance(m, Method) else Method(_as_tuple(m)) for name, m in (methods or {}).items()
    }


def _export(model: nn.Module | ExportedProgram, method: str, request: Method) -> ExportedProgram:
    if isinstance(model, nn.Module):
        model = capture.export(model, method, _as_tuple(request.inputs), dict(request.kwargs), request.dynamic_shapes)
    return capture.functional(model)


def _example(signature: Signature, program: ExportedProgram, request: Method) -> list[Tensor]:
    given = (_as_tuple(request.inputs), request.kwargs)
    args, kwargs = given if any(given) else program.example_inputs or ((), {})
    return flatten_arguments(signature, args, kwargs) if args or kwargs else synthetic_inputs(signature)


def _folder(path: str | os.PathLike[str] | None) -> Path | None:
    if path is None:
        return None
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create {path}: {error.strerror}") from error
    return Path(path)


def _dump(options: Options, method: str, stage: str, graph: Graph) -> None:
    if options.dump_dir:
        write_atomically(options.dump_dir / f"{method}.{stage}.txt", str(graph).encode())
