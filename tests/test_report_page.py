import os
import shutil
import subprocess

import pytest
import torch
from torch import nn

import lowerdeck

FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
FLAGS += " --disable-component-update --disable-sync --dump-dom"


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_page_draws_the_graph_and_names_stay_text(tmp_path):
    report = lowerdeck.compile(nn.Sequential(nn.Linear(4, 4)), (torch.ones(1, 4),), verify=False).report
    report.layers[0].module = name = "</script><em>x</em>"
    report.save_html(page := tmp_path / "report.html", name)
    as_root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *FLAGS.split(), *as_root, f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    document = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    assert "<circle" in document
    assert "&lt;em&gt;x&lt;/em&gt;</td>" in document
    assert "<h1>&lt;/script&gt;" in document
