"""ExecuTorch's own compiler, at its best settings."""

import contextlib
import csv
import io
import logging
import tempfile
import warnings
from pathlib import Path

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from executorch.backends.xnnpack.utils.configs import get_transform_passes
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

warnings.simplefilter("ignore")
logging.disable(logging.WARNING)


def quantized(model, inputs, quantizer, samples):
    prepared = prepare_pt2e(torch.export.export(model, inputs).module(check_guards=False), quantizer)
    with torch.no_grad():
        for sample in samples:
            prepared(*sample)
    return convert_pt2e(prepared)


def xnnpack(model, inputs, mode=None, samples=None):
    if mode:
        config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=mode != "int8")
        model = quantized(model, inputs, xnnpack_quantizer.XNNPACKQuantizer().set_global(config), samples or [inputs])
    edge = to_edge_transform_and_lower(
        torch.export.export(model, inputs), transform_passes=get_transform_passes(), partitioner=[XnnpackPartitioner()]
    )
    return edge.to_executorch().buffer


def _lower_for_arm(model, inputs, partitioner):
    config = EdgeCompileConfig(_check_ir_validity=False)
    edge = to_edge_transform_and_lower(
        torch.export.export(model, inputs), partitioner=[partitioner], compile_config=config
    )
    return edge.to_executorch().buffer


def tosa(model, inputs, target):
    from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
    from executorch.backends.arm.tosa.partitioner import TOSAPartitioner

    return _lower_for_arm(model, inputs, TOSAPartitioner(TosaCompileSpec(target)))


def ethos_u(model, inputs, target, samples):
    """(cycles, SRAM bytes) as Vela estimates them, with ExecuTorch's default system and memory mode."""
    from ethosu.vela import vela
    from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
    from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config

    summaries, run_vela = [], vela.main

    def run_and_read_summary(arguments):
        # The peer's delegates overwrite one another's summaries, so each is read as it is written.
        status = run_vela(arguments)
        for path in Path(folder).rglob("*summary*.csv"):
            summaries.append(next(csv.DictReader(io.StringIO(path.read_text()))))
            path.unlink()
        return status

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        spec = EthosUCompileSpec(target).dump_intermediate_artifacts_to(folder)
        quantizer = EthosUQuantizer(spec).set_global(get_symmetric_quantization_config(is_per_channel=True))
        vela.main = run_and_read_summary
        try:
            _lower_for_arm(quantized(model, inputs, quantizer, samples), inputs, EthosUPartitioner(spec))
        finally:
            vela.main = run_vela
    cycles = sum(float(summary["cycles_total"]) for summary in summaries)
    return cycles, 1024 * max(float(summary["sram_memory_used"]) for summary in summaries)
