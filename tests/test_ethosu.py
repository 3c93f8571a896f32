"""Ethos-U programs. No NPU runs here: numbers come from the graphs given to Vela, on Arm's reference model."""

import importlib.resources
import json
import struct
import subprocess
import sys

import numpy as np
import pytest
import torch
from cases import CASES
from support import Net, eager, sqnr
from torch import nn

import lowerdeck
from lowerdeck import InputError, NpuOptions, UnsupportedError
from lowerdeck.targets.ethosu import limits

FAMILIES = ["ethos-u55-128", "ethos-u65-256", "ethos-u85-256"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def compiled(model, inputs, target="ethos-u55-128", **options):
    return lowerdeck.compile(model.eval(), inputs, target, calibration=[inputs], **options)


def small_cnn():
    return nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3)), (torch.randn(1, 3, 32, 32),)


ON_THE_NPU = {
    "patches": lambda: (nn.Conv2d(3, 8, 8, 8), (1, 3, 32, 24)),
    "large_stride": lambda: (nn.Conv2d(4, 8, (7, 5), (4, 5), 2), (1, 4, 21, 23)),
    "stem": lambda: (nn.Conv2d(3, 8, 7, 2, 3), (1, 3, 16, 15)),
    "large_mean": lambda: (Net(lambda x: (x + 1).mean((2, 3))), (1, 4, 260, 260)),
    "token_mean": lambda: (Net(lambda x: (x + 1).mean(1)), (1, 197, 8)),
    "large_padded_pool": lambda: (nn.AvgPool2d(9, 4, 4, count_include_pad=False), (1, 4, 20, 20)),
    "deconv_by_3": lambda: (nn.ConvTranspose2d(4, 4, 3, 3), (1, 4, 5, 5)),
    "bilinear": lambda: (nn.Upsample(scale_factor=3, mode="bilinear"), (1, 4, 5, 5)),
    "transformer": lambda: (nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), (1, 20, 16)),
}


@pytest.mark.parametrize("target", FAMILIES)
@pytest.mark.parametrize("name", ON_THE_NPU)
def test_limits_are_worked_around(name, target):
    model, shape = ON_THE_NPU[name]()
    x = torch.randn(shape)
    program = compiled(model, (x,), target, fallback=False)
    assert program.report.delegates == 1
    assert sqnr(program.run(x)[0], eager(model, x)[0]) > 25


def test_payload_against_velas_output_and_executorchs_schema(tmp_path):
    program = compiled(*small_cnn(), dump_dir=tmp_path)
    program.save(tmp_path / "model.pte")
    executorch = importlib.resources.files("executorch")
    flatc = [executorch / "data/bin/flatc", "--json", "--strict-json", "--defaults-json", "--raw-binary"]
    subprocess.run([*flatc, executorch / "schema/program.fbs", "--", "model.pte"], cwd=tmp_path, check=True)
    document = json.loads((tmp_path / "model.json").read_text())
    (delegate,) = document["execution_plan"][0]["delegates"]
    assert delegate["id"] == "EthosUBackend"
    segment, data = document["segments"][delegate["processed"]["index"]], bytes(program.data)
    at = struct.unpack_from("<Q", data, 24)[0] + segment["offset"]
    end, blocks = at + segment["size"], {}
    while at < end:
        assert at % 16 == 0
        name, length, reserved = struct.unpack_from("<16sI12s", data, at)
        assert reserved == bytes(12)
        blocks[name.rstrip(b"\0").decode()] = data[at + 32 : at + 32 + length]
        at += 32 + -(-length // 16) * 16
    assert at == end

    vela = "--accelerator-config ethos-u55-128 --config Arm/vela.ini --system-config Ethos_U55_High_End_Embedded"
    vela += " --memory-mode Shared_Sram --output-format raw --output-dir . delegate0.tosa"
    subprocess.run([sys.executable, "-m", "ethosu.vela", *vela.split()], cwd=tmp_path, check=True, capture_output=True)
    raw = np.load(tmp_path / "delegate0_vela.npz")

    def ports(side):
        rest = (raw[f"{side}_{column}"][0] for column in ("elem_size", "offset", "region"))
        return struct.pack("<10i", 1, *raw[f"{side}_shape"][0], *rest)

    assert list(blocks.items()) == [
        ("vela_bin_stream", b""),
        ("cmd_data", raw["cmd_data"].tobytes()),
        ("weight_data", raw["weight_data"].tobytes()),
        ("scratch_size", struct.pack("<I", int(raw["scratch_size"]))),
        ("inputs", ports("input")),
        ("outputs", ports("output")),
        ("vela_end_stream", b""),
    ]
    assert blocks["cmd_data"].startswith(b"COP1")
    assert raw["input_shape"][0].tolist() == [1, 1, 1, 3, 32, 32]


@pytest.mark.parametrize("quantized_io", [False, True])
def test_unused_and_returned_inputs(quantized_io):
    model = Net(lambda unused, a, b: (b, a - 2 * b, b.reshape(-1), a + a))
    inputs = tuple(torch.randn(3, 2, 8))
    for ours, theirs in zip(compiled(model, inputs, quantized_io=quantized_io).run(*inputs), eager(model, *inputs)):
        assert sqnr(ours, theirs) > 30


def test_int8_nhwc_ends_need_no_cpu_and_no_input_transpose():
    model, inputs = small_cnn()
    plain, direct = compiled(model, inputs), compiled(model, inputs, quantized_io=True, nhwc_inputs=True)
    assert (direct.inputs[0].shape, direct.inputs[0].dtype, direct.report.kernel_calls) == ((1, 32, 32, 3), "int8", {})
    assert direct.report.npu.cycles < plain.report.npu.cycles
    assert torch.equal(direct.run(*inputs)[0], plain.run(*inputs)[0])


def test_what_the_npu_lacks_runs_on_the_cpu_with_a_reason():
    model, inputs = CASES["embedding"]()
    report = compiled(model, inputs).report
    assert "Ethos-U55 has no GATHER" in [layer.fallback_reason for layer in report.layers]
    with pytest.raises(UnsupportedError, match="has no GATHER"):
        compiled(model, inputs, fallback=False)


def test_state_carries_over():
    def accumulate(m, x):
        m.total.mul_(0.5).add_(m.layer(x))
        return m.total * 2

    model, x = Net(accumulate, layer=nn.Linear(8, 8), total=torch.zeros(1, 8)), torch.randn(1, 8)
    program = lowerdeck.compile(model, (x,), "ethos-u55-128", calibration=[x] * 4)
    assert all(sqnr(program.run(x)[0], eager(model, x)[0]) > 25 for _ in range(3))


def test_the_report_attributes_velas_estimates():
    report = compiled(*small_cnn()).report
    assert report.npu.cycles_by_module["2"] > report.npu.cycles_by_module["0"] > 0
    assert sum(report.npu.cycles_by_module.values()) == pytest.approx(report.npu.cycles, rel=0.05)
    assert "No NPU ran" in str(report)


def test_sram_budget():
    needed = compiled(*small_cnn(), npu=NpuOptions(optimize="size")).report.npu.sram_bytes
    assert compiled(*small_cnn(), npu=NpuOptions(sram_budget=needed)).report.npu.sram_bytes <= needed
    with pytest.raises(UnsupportedError, match=r"bytes of SRAM at its peak, at \d"):
        compiled(*small_cnn(), npu=NpuOptions(sram_budget=1024))


def test_own_configuration_file(tmp_path):
    (config := tmp_path / "my board.ini").write_text(
        "[System_Config.Slow]\ncore_clock=1e6\naxi0_port=Sram\naxi1_port=OffChipFlash\n"
        "Sram_clock_scale=1.0\nOffChipFlash_clock_scale=0.125\n"
        "[Memory_Mode.Mine]\nconst_mem_area=Axi1\narena_mem_area=Axi0\ncache_mem_area=Axi0\n"
    )
    npu = compiled(*small_cnn(), npu=NpuOptions("Slow", "Mine", config)).report.npu
    assert npu.milliseconds == pytest.approx(npu.cycles / 1e3, rel=0.01)
    with pytest.raises(InputError, match="Fast"):
        compiled(*small_cnn(), npu=NpuOptions("Fast", "Mine", config))


def test_velas_refusal_names_the_layer(monkeypatch):
    monkeypatch.setattr(limits, "_ONLY_ON_U85", frozenset())
    model = Net(
        lambda m, x: m.last(m.mirror(m.first(x))),
        first=nn.Linear(8, 8),
        mirror=Net(lambda x: x.flip(-1)),
        last=nn.Linear(8, 8),
    )
    with pytest.raises(UnsupportedError, match=r"aten\.flip\.default in mirror: Vela failed"):
        compiled(model, (torch.randn(4, 8),))


def test_a_loaded_file_says_that_it_needs_an_npu(tmp_path):
    model, inputs = small_cnn()
    compiled(model, inputs).save(tmp_path / "model.pte")
    with pytest.raises(InputError, match="only an NPU can run"):
        lowerdeck.load(tmp_path / "model.pte").run(*inputs)
