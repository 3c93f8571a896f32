"""The HTML report, in a real browser."""

import json
import os
import re
import shutil
import subprocess

import pytest
import torch
from click.testing import CliRunner

import lowerdeck
from lowerdeck.cli.commands import lowerdeck as command

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")

FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
FLAGS += " --disable-component-update --disable-sync --dump-dom"

CLICKS = """<script>
const counts = [], note = (selector) => counts.push(document.querySelectorAll(selector).length);
const filter = document.getElementById("filter");
document.getElementById("expand").click(); note("#edges circle");
document.getElementById("collapse").click(); note("#edges circle");
filter.value = "tanh"; filter.dispatchEvent(new Event("input")); note("#edges circle");
document.querySelector(".chart rect").dispatchEvent(new Event("click")); note(".chosen");
document.title = JSON.stringify(counts);
</script>"""


def rendered(page):
    as_root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    browse = ["chromium", *FLAGS.split(), *as_root, f"--user-data-dir={page.parent / 'profile'}", page.as_uri()]
    document = subprocess.run(browse, capture_output=True, text=True, timeout=60, check=True).stdout
    return re.sub(r"(?s)<script.*?</script>", "", document)


def test_names_stay_text(tmp_path):
    name = "</script><img src=x onerror=document['title']=1337>"
    (tmp_path / "<em>.py").write_text(
        "import collections, torch\n"
        f"def build():\n    return torch.nn.Sequential(collections.OrderedDict({{{name!r}: torch.nn.Linear(4, 4)}}))\n"
    )
    paths = ["-o", str(tmp_path / "<em>.pte"), "--report", str(tmp_path / "m.html")]
    CliRunner().invoke(command, ["compile", f"{tmp_path}/<em>.py:build", "-t", "xnnpack", "--input", "1x4", *paths])
    document = rendered(tmp_path / "m.html")
    assert "&lt;/script&gt;&lt;img src=x" in document
    assert "&lt;em&gt;" in document
    assert "<em>" not in document
    assert "<title>1337" not in document


def test_the_graph_expands_collapses_filters_and_follows_a_chart(tmp_path):
    model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()) for _ in range(3)))
    model.append(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Sigmoid()))
    report = lowerdeck.compile(model.eval(), (torch.ones(1, 4),), verify=False).report
    report.save_html(page := tmp_path / "report.html", "model")
    page.write_text(page.read_text(encoding="utf-8") + CLICKS, encoding="utf-8")
    expanded, collapsed, filtered, chosen = json.loads(re.search("<title>(.*?)</title>", rendered(page))[1])
    assert (expanded, expanded - collapsed, filtered, chosen) == (len(report.layers), 4, 3, 1)
