"""What `compile`, the readers and the command line promise."""

import contextlib
import json
import random
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from support import Net
from torch import nn

import lowerdeck
from lowerdeck.cli.commands import lowerdeck as command
from lowerdeck.formats.describe import describe
from lowerdeck.targets.xnnpack import lower

X = torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def cnn():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Dropout(), nn.Flatten(), nn.Linear(144, 8))


def test_compile_is_silent_repeatable_and_changes_nothing(capfd):
    model = cnn()
    state = torch.get_rng_state()
    first, second = (lowerdeck.compile(model, (X,)) for _ in range(2))
    assert first.data == second.data
    assert model.training and torch.equal(state, torch.get_rng_state())
    assert capfd.readouterr() == ("", "")
    torch.testing.assert_close(first.run(X)[0], model.eval()(X))


def test_a_wrong_lowering_is_named(monkeypatch):
    monkeypatch.setitem(lower._UNARY, "tanh", "Sigmoid")
    with pytest.raises(lowerdeck.VerificationError, match=r"diverges is 1 \(aten.tanh.default\), as the target"):
        lowerdeck.compile(cnn(), (X,))


def test_one_error_names_every_unsupported_operator():
    model = Net(lambda x: (torch.linalg.inv(x), torch.linalg.matrix_exp(x), torch.rand_like(x)))
    with pytest.raises(lowerdeck.UnsupportedError) as refusal:
        lowerdeck.compile(model, (torch.randn(3, 3),), "TOSA-1.0+FP")
    assert len({p.operator for p in refusal.value.problems if p.reason and ".py:" in p.line}) == 3


@pytest.mark.parametrize("mutants", [250, pytest.param(2500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("target", ["xnnpack", "TOSA-1.0+FP", "TOSA-0.80+BI", "ethos-u55-128"])
def test_damaged_files_are_read_or_refused_quickly(target, mutants):
    program = lowerdeck.compile(cnn(), (X,), target, "int8" if "FP" not in target else None,
                                [X] if "FP" not in target else None, verify=False)  # fmt: skip
    rng = random.Random(0)
    for _ in range(mutants):
        data = bytearray(program.data)
        for _ in range(rng.choice([1, 2, 8])):
            at, patch = rng.randrange(len(data)), rng.choice([rng.randbytes(1), b"\xff\xff\xff\x7f", bytes(4)])
            data[at : at + len(patch)] = patch
        start = time.process_time()
        with contextlib.suppress(lowerdeck.InputError):
            json.dumps(describe(memoryview(data)[: rng.choice([None] * 9 + [at])]))
        assert time.process_time() - start < 2


def test_command_line_from_images_to_outputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.export.save(torch.export.export(cnn().eval(), (X,)), "m.pt2")
    (folder := tmp_path / "mes images é" / "nested").mkdir(parents=True)
    (folder / ".DS_Store").write_bytes(b"x")
    for name, mode in {"a.JPG": "CMYK", "b.png": "RGBA", "c.png": "L"}.items():
        Image.effect_noise((20, 12), 60).convert(mode).save(folder / name)
    np.save("x.npy", X[0].double().numpy())
    np.save("bad.npy", np.zeros((5, 5)))

    def run(*arguments, status=0):
        result = CliRunner().invoke(command, arguments)
        assert result.exit_code == status, result.output
        return result.output

    run("compile", "m.pt2", "-t", "xnnpack", "-q", "int8", "-c", str(folder.parent), "--report", "m.html")
    run("run", "m.pte", "x.npy", "-o", "y.npz")
    np.testing.assert_array_equal(np.load("y.npz")["output_0"], lowerdeck.load("m.pte").run(X)[0])
    assert "bad.npy has shape [5, 5]" in run("run", "m.pte", "bad.npy", status=1)
    assert "Did you mean 'xnnpack'" in run("compile", "m.pt2", "-t", "xnpack", status=2)
    assert json.loads(run("bench", "m.pte", "--seconds", "0", "--json"))["latency_ms"]["p50"] > 0
    inspected = subprocess.run(
        [sys.executable, "-Ximporttime", "-m", "lowerdeck", "inspect", "m.pte"], capture_output=True
    )
    assert b"XnnpackBackend" in inspected.stdout and b"| torch" not in inspected.stderr


def test_header_compiles_whatever_its_name(tmp_path):
    lowerdeck.compile(cnn(), (X,), verify=False).save(path := tmp_path / "1 é-int*.h")
    assert subprocess.run(["gcc", "-Wall", "-Werror", "-fsyntax-only", "-xc", path]).returncode == 0
