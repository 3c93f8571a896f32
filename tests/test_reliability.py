"""Crashes, interrupted writes, limits and wrong results all end in a plain error."""

import os
import tracemalloc

import pytest
import torch
from support import Net
from test_compile import X, cnn
from torch import nn

import lowerdeck
from lowerdeck import errors
from lowerdeck.formats.describe import describe
from lowerdeck.frontend import registry
from lowerdeck.runtime import sessions
from lowerdeck.targets.tosa.fixed_point import FixedPoint


def test_a_runtime_crash_is_an_error_and_the_next_compile_works(monkeypatch):
    run = sessions.PteSession.run

    def crashing(session, *arguments):
        os.kill(session._loaded.worker._process.pid, 11)
        return run(session, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(sessions.PteSession, "run", crashing)
        with pytest.raises(lowerdeck.VerificationError, match="crashed"):
            lowerdeck.compile(cnn(), (X,))
    assert lowerdeck.compile(cnn(), (X,)).report.outputs[0].sqnr_db > 80


def test_an_interrupted_write_leaves_the_old_file(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    program = lowerdeck.compile(cnn(), (X,), verify=False)
    (path := tmp_path / "m.pte").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        program.save(path)
    assert [(file, file.read_bytes()) for file in tmp_path.iterdir()] == [(path, b"old")]


@pytest.mark.parametrize("target", ["xnnpack", "TOSA-1.0+FP", "TOSA-0.80+MI"])
def test_tied_and_equal_weights_are_stored_once(target):
    model = nn.Sequential(
        nn.Embedding(512, 512), nn.LayerNorm(512), nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 512)
    )
    model[2].weight, model[4].weight = model[0].weight, nn.Parameter(model[0].weight.clone())
    assert len(lowerdeck.compile(model, (torch.arange(4)[None],), target).data) < 1.02 * model[0].weight.nbytes


def test_tosa_refuses_weights_past_2_gb():
    layers = {f"w{index}": torch.empty(1).expand(16384, 20000 + index) for index in range(2)}
    model = Net(lambda m, x: (x @ m.w0, x @ m.w1), **layers)
    with pytest.raises(lowerdeck.UnsupportedError, match="2 GB"):
        lowerdeck.compile(model, (torch.zeros(1, 16384),), "TOSA-1.0+FP")


@pytest.mark.parametrize(
    ("target", "extra"), [("xnnpack", "xnnpack"), ("TOSA-1.0+FP", "arm"), ("ethos-u55-128", "arm")]
)
def test_a_missing_extra_says_what_to_install(target, extra, monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda _: None)
    with pytest.raises(lowerdeck.LowerdeckError, match=rf'pip install ".\[{extra}\]"'):
        lowerdeck.compile(cnn(), (X,), target)


def test_a_program_exported_in_training_mode_is_refused():
    with pytest.raises(lowerdeck.UnsupportedError, match="training mode"):
        lowerdeck.compile(torch.export.export(cnn().train(), (X,)))


def test_a_wrong_importer_is_named(monkeypatch):
    monkeypatch.setitem(registry.IMPORTERS, "aten::tanh", registry.IMPORTERS["aten::exp2"])
    with pytest.raises(lowerdeck.VerificationError, match=r"diverges is 1 \(aten.tanh.default\)"):
        lowerdeck.compile(cnn(), (X,))


def test_a_wrong_integer_lowering_is_named(monkeypatch):
    nearest = FixedPoint.nearest
    monkeypatch.setattr(FixedPoint, "nearest", lambda scale, bits=32: nearest(scale * 0.7, bits))
    with pytest.raises(lowerdeck.VerificationError, match=r"(?s)quantized graph.*diverges is 0 \(aten.conv2d"):
        lowerdeck.compile(cnn(), (X,), "TOSA-1.0+INT", calibration=[X])


@pytest.mark.parametrize("target", ["xnnpack", "TOSA-1.0+FP"])
def test_huge_lengths_in_a_file_take_no_memory(target, tmp_path):
    data = bytes(lowerdeck.compile(cnn(), (X,), target, verify=False).data)
    refused = 0
    tracemalloc.start()
    try:
        for at in range(0, min(len(data), 2000), 8):
            try:
                describe(memoryview(data[:at] + b"\xff\xff\xff\x0f" + data[at + 4 :]))
            except lowerdeck.InputError:
                refused += 1
        assert refused
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
