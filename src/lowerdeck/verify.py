"""Runs the emitted bytes on the vendor's runtime and compares them with PyTorch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lowerdeck import ops
from lowerdeck.errors import InputError, RuntimeFailure, VerificationError
from lowerdeck.formats.signature import Signature
from lowerdeck.frontend.program import Imported
from lowerdeck.ir.graph import Graph
from lowerdeck.ir.interpret import interpret
from lowerdeck.ir.node import Node
from lowerdeck.program import Program
from lowerdeck.quantize.collapse import check_for_collapse
from lowerdeck.quantize.result import Quantized
from lowerdeck.report.data import OutputError
from lowerdeck.runtime.tensors import torch_shape
from lowerdeck.transforms.boundary import in_graph_order, in_torch_order

_FLOAT_TOLERANCE = 1e-4  # an SQNR of 80 dB
_SAMPLES_ON_RUNTIME = 2


@dataclass
class Subject:
    """One method, at each stage that verification compares."""

    name: str
    imported: Imported
    example: list[Tensor]
    signature: Signature
    graph: Graph
    quantized: Quantized | None


class Mismatch(VerificationError):
    """The file computes something other than it should on `sample`."""

    def __init__(self, subject: Subject, sample: list[Tensor], finding: str) -> None:
        super().__init__(finding if subject.name == "forward" else f"in method '{subject.name}', {finding}")
        self.subject = subject
        self.sample = sample


def distance(actual: Tensor, expected: Tensor) -> float:
    """The norm of the difference. Equal infinities and NaNs agree; integers count their mismatches."""
    if not expected.is_floating_point():
        return math.sqrt(int((actual != expected).sum()))
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    return float((actual.double() - expected.double()).masked_fill(same, 0).nan_to_num(math.inf, math.inf).norm())


def magnitude(tensor: Tensor) -> float:
    """The norm of the finite elements; for integers, as if each were 1."""
    return (
        float(tensor.double().nan_to_num(0, 0, 0).norm()) if tensor.is_floating_point() else math.sqrt(tensor.numel())
    )


def sqnr_db(signal: float, noise: float) -> float:
    return math.inf if noise == 0 else 20 * math.log10(signal / noise) if signal / noise > 0 else -math.inf


def verify(program: Program, subjects: Sequence[Subject]) -> list[OutputError]:
    """Methods run in turn, and state carries over from each run to the next, as it will on the device."""
    checker = _Checker(program)
    try:
        errors = [error for subject in subjects for error in checker.check(subject)]
    except RuntimeFailure as failure:
        raise VerificationError(f"the compiled file does not run: {failure}") from failure
    finally:
        program.reset()
    return errors


def _resized(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    for axis, size in enumerate(shape):
        tensor = tensor.index_select(axis, torch.arange(size) % max(tensor.shape[axis], 1))
    return tensor


def _extreme_sizes(signature: Signature, example: list[Tensor]) -> list[list[Tensor]]:
    """The example, repeated or cut to the smallest and the largest sizes that were declared."""
    if not any(spec.dynamic for spec in signature.inputs):
        return []
    smallest = [
        [next((d.minimum for d in spec.dynamic if d.axis == axis), size) for axis, size in enumerate(torch_shape(spec))]
        for spec in signature.inputs
    ]
    largest = [list(torch_shape(spec)) for spec in signature.inputs]
    return [[*map(_resized, example, shapes)] for shapes in (smallest, largest)]


class _Checker:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.torch_state: dict[str, Tensor] = {}
        self.simulated_state: dict[str, Tensor] = {}

    def check(self, subject: Subject) -> list[OutputError]:
        samples = subject.quantized.samples[:_SAMPLES_ON_RUNTIME] if subject.quantized else []
        samples = samples or [subject.example] * (2 if subject.graph.updates else 1)
        runs = [self.run(subject, sample) for sample in samples]
        # Repeated positions would write one slot of a cache twice, in no defined order.
        writes_by_index = any(isinstance(node, ops.Put) for node in subject.graph.updates.values())
        for sample in _extreme_sizes(subject.signature, subject.example)[: 2 - writes_by_index]:
            self.run(subject, sample, made_up=True)
        if subject.quantized:
            check_for_collapse(subject.graph, subject.quantized, subject.signature)
        errors = []
        for position, spec in enumerate(subject.signature.outputs):
            actual, expected = (torch.cat([run[side][position].reshape(-1) for run in runs]) for side in (0, 1))
            gaps = (actual.double() - expected.double()).nan_to_num(0).abs()
            ratio = sqnr_db(magnitude(expected), distance(actual, expected))
            errors.append(OutputError(subject.name, spec.name, ratio, float(gaps.max()) if gaps.numel() else 0.0))
        return errors

    def run(self, subject: Subject, sample: list[Tensor], made_up: bool = False) -> tuple[list[Tensor], list[Tensor]]:
        try:
            expected = subject.imported.reference(sample, self.torch_state)
        except Exception as error:
            if made_up:
                return [], []
            raise InputError(f"the model itself fails on its example input: {error}") from error
        given = [tensor.clone() for tensor in sample]
        actual = self.program.run_method(subject.name, *given)
        written = [spec for spec in subject.signature.inputs if spec.mutated]
        actual += [tensor for spec, tensor in zip(subject.signature.inputs, given) if spec.mutated]
        names = [spec.name for spec in (*subject.signature.outputs, *written)]
        for name, ours, theirs in zip(names, actual, expected, strict=True):
            if ours.shape != theirs.shape:
                raise VerificationError(f"'{name}' has shape {list(ours.shape)}; PyTorch gives {list(theirs.shape)}")
        if subject.quantized:
            self.check_quantized(subject, sample, names, actual, expected)
        else:
            self.check_float(subject, sample, names, actual, expected)
        return actual, expected

    def simulate(
        self, subject: Subject, graph: Graph, sample: list[Tensor], noise: float = 0, advance: bool = False
    ) -> list[Tensor]:
        """Our own evaluation, optionally with rounding noise of a relative size, or of one step of a grid."""
        generator = torch.Generator().manual_seed(0)

        def observe(node: Node, value: Tensor) -> Tensor | None:
            if isinstance(node, ops.State):
                return self.simulated_state.get(node.name)
            if not (noise and node.inputs and node.is_float and value.numel()) or node.keeps_values:
                return None
            jitter = torch.randn(value.shape, generator=generator)
            if node.quant:
                return node.quant.snap(value + jitter * (0.4 * node.quant.scale))
            size = value.float().nan_to_num(0, 0, 0).abs()
            return (value + jitter * noise * (size + size.median())).to(value.dtype)

        with torch.no_grad():
            results = interpret(graph, in_graph_order(subject.signature.inputs, sample), observe)
        updates = dict(zip(graph.updates, results[len(graph.outputs) :]))
        if advance:
            self.simulated_state |= updates
        outputs = in_torch_order(subject.signature.outputs, results)
        return outputs + [updates[spec.name] for spec in subject.signature.inputs if spec.mutated]

    def check_float(
        self, subject: Subject, sample: list[Tensor], names: list[str], actual: list[Tensor], expected: list[Tensor]
    ) -> None:
        gaps = [*map(distance, actual, expected)]
        allowed = [_FLOAT_TOLERANCE * magnitude(tensor) for tensor in expected]
        if any(gap > limit for gap, limit in zip(gaps, allowed)):
            # Some models amplify rounding, by cancelling or at a tie. Measure how much this one does.
            self.simulated_state = {
                name: value.float() if value.is_floating_point() else value for name, value in self.torch_state.items()
            }
            noise = 4 * torch.finfo(subject.imported.precision).eps
            exact, shaken = (self.simulate(subject, subject.graph, sample, amount) for amount in (0, noise))
            slack = 8 if subject.imported.precision == torch.float32 else 1
            allowed = [max(limit, slack * _finite(distance(a, b))) for limit, a, b in zip(allowed, shaken, exact)]
        for name, gap, limit, tensor in zip(names, gaps, allowed, expected):
            if gap > limit:
                raise Mismatch(subject, sample, f"'{name}' differs from PyTorch's: {_gap(gap, tensor)}")

    def check_quantized(
        self, subject: Subject, sample: list[Tensor], names: list[str], actual: list[Tensor], expected: list[Tensor]
    ) -> None:
        """A runtime may round a step otherwise than we do, and a deep model spreads that like any rounding."""
        assert subject.quantized
        graph = subject.quantized.graph
        shaken = self.simulate(subject, graph, sample, noise=torch.finfo(torch.float16).eps)
        simulated = self.simulate(subject, graph, sample, advance=True)
        for name, ours, planned, jittered, theirs in zip(names, actual, simulated, shaken, expected):
            spread = max(_finite(distance(planned, theirs)), _finite(distance(planned, jittered)))
            floor = _FLOAT_TOLERANCE * 20 * magnitude(planned) if planned.is_floating_point() else 0
            if (gap := distance(ours, planned)) > 3 * spread + floor + _one_step(subject, graph, name, planned):
                raise Mismatch(
                    subject, sample, f"'{name}' differs from the quantized graph that was planned: {_gap(gap, planned)}"
                )


def _one_step(subject: Subject, graph: Graph, name: str, value: Tensor) -> float:
    """The distance that one step of an output's grid, on a few elements, makes."""
    node = next((n for spec, n in zip(subject.signature.outputs, graph.outputs) if spec.name == name), None)
    while node and not node.quant and isinstance(node, ops.Cast | ops.Requantize | ops.Movement):
        node = node.inputs[0]
    return node.quant.scale * 2 * math.sqrt(min(value.numel(), 16)) if node and node.quant else 0


def _finite(number: float) -> float:
    return number if math.isfinite(number) else 0


def _gap(gap: float, expected: Tensor) -> str:
    if not expected.is_floating_point():
        return f"{round(gap**2)} of {expected.numel()} elements are not equal"
    return (
        f"SQNR {sqnr_db(magnitude(expected), gap):.1f} dB" if math.isfinite(gap) else "they disagree on NaN or infinity"
    )
