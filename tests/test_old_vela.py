"""Vela 4.3.0 is the last tool that reads TOSA 0.80, and 4.4.0 the first that reads 1.0."""

import itertools
import subprocess
import venv
from pathlib import Path

import numpy as np
import pytest
import torch
from cases import CASES

import lowerdeck

pytestmark = pytest.mark.slow
CACHE = Path(__file__).parents[1] / ".cache"


def vela(version):
    """Each pins its own dependencies, so each gets its own environment."""
    folder = CACHE / f"vela-{version}"
    if not (folder / "bin/vela").exists():
        venv.create(folder, with_pip=True)
        subprocess.run([folder / "bin/pip", "install", "-q", f"ethos-u-vela=={version}"], check=True)
    return folder / "bin/vela"


# Vela 4.3.0 has no U55 form for squeeze_excite's 32-bit products.
@pytest.mark.parametrize(
    ("name", "accelerator"),
    [
        *itertools.product(["conv_batch_norm", "avg_pool_uncounted", "bmm"], ["ethos-u55-128", "ethos-u85-256"]),
        ("squeeze_excite", "ethos-u85-256"),
    ],
)
def test_a_bi_file_compiles_like_its_1_0_twin(name, accelerator, tmp_path):
    model, inputs = CASES[name]()
    streams = []
    for target, version in (("TOSA-0.80+BI", "4.3.0"), ("TOSA-1.0+INT+int16", "4.4.0")):
        torch.manual_seed(0)
        lowerdeck.compile(model, inputs, target, calibration=[inputs], precision={"": "int8"}).save(tmp_path / "m.tosa")
        options = [f"--accelerator-config={accelerator}", "--output-format=raw", f"--output-dir={version}"]
        subprocess.run([vela(version), "m.tosa", *options], cwd=tmp_path, check=True)
        raw = np.load(tmp_path / version / "m_vela.npz")
        streams.append((raw["cmd_data"].tobytes(), raw["weight_data"].tobytes()))
    assert streams[0] == streams[1]
