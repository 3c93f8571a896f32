"""Refuses a quantized model that has lost its answer, judged on calibration samples."""

import math

import torch
from torch import Tensor

from lowerdeck.errors import VerificationError
from lowerdeck.formats.signature import Signature
from lowerdeck.ir.graph import Graph
from lowerdeck.quantize.outputs import channel_groups, concatenation
from lowerdeck.quantize.result import Quantized
from lowerdeck.quantize.samples import in_graph_order
from lowerdeck.quantize.statistics import Runner

_LOWEST_SQNR_DB = 8
_LOWEST_AGREEMENT = 0.5
_FEWEST_VOTES = 8
_MOST_SAMPLES = 8
_MOST_ELEMENTS = 500_000_000  # of all activations of all samples


def _keeps_its_choices(actual: Tensor, expected: Tensor) -> bool:
    """Noisy logits are still a working classifier if the same class wins."""
    if expected.shape[-1] < 2 or len(expected) < _FEWEST_VOTES:
        return False
    return float((actual.argmax(-1) == expected.argmax(-1)).float().mean()) >= 0.9


def check_for_collapse(graph: Graph, quantized: Quantized, signature: Signature) -> None:
    budget = max(_MOST_ELEMENTS // max(sum(node.numel for node in graph.nodes if node.inputs), 1), 1)
    samples = [in_graph_order(signature.inputs, sample) for sample in quantized.samples[: min(budget, _MOST_SAMPLES)]]
    runners = Runner(quantized.graph), Runner(graph)
    results = [[runner.run(sample, lambda *_: None) for runner in runners] for sample in samples]
    for position, (output, spec) in enumerate(zip(graph.outputs, signature.outputs) if results else ()):
        pairs = [(ours[position], theirs[position]) for ours, theirs in results]
        if not output.is_float:
            agreement = float(torch.cat([(ours == theirs).reshape(-1) for ours, theirs in pairs]).float().mean())
            if agreement < _LOWEST_AGREEMENT and sum(ours.numel() for ours, _ in pairs) >= _FEWEST_VOTES:
                raise _collapse(quantized, f"output '{spec.name}' keeps only {agreement:.0%} of its values")
            continue
        first = pairs[0][1]
        groups = channel_groups(output, first.float())
        for number, mask in enumerate(groups):
            alike = [pair for pair in pairs if mask is None or pair[1].shape == mask.shape]
            actual, expected = (
                torch.cat([x.reshape(-1) if mask is None else x[mask] for x in side]).double() for side in zip(*alike)
            )
            known = expected.isfinite()
            signal, noise = float(expected[known].norm()), float((actual - expected)[known].nan_to_num(math.inf).norm())
            if noise <= signal * 10 ** (-_LOWEST_SQNR_DB / 20) or signal < 1e-6 * math.sqrt(len(expected)):
                continue
            width = first.shape[-1] if mask is None and first.dim() and isinstance(output.shape[-1], int) else 1
            if _keeps_its_choices(actual.reshape(-1, width), expected.reshape(-1, width)):
                continue
            joined = concatenation(output)
            part = f"part {number} of the concatenation {joined.source}" if joined else f"channel group {number}"
            where = f"output '{spec.name}'" + ("" if mask is None else f" ({part})")
            ratio = 20 * math.log10(signal / noise) if math.isfinite(noise) else -math.inf
            raise _collapse(quantized, f"{where} keeps an SQNR of only {ratio:.1f} dB")


def _collapse(quantized: Quantized, finding: str) -> VerificationError:
    blame = f" Most of the error comes from {', '.join(quantized.blamed)}." if quantized.blamed else ""
    return VerificationError(
        f"quantization destroys the model: on the calibration data, {finding}.{blame} "
        "Hold those modules wider with `precision`, or choose a wider mode."
    )
