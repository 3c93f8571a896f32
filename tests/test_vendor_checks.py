"""The vendors' own schemas and validator accept what we write."""

import json
import subprocess
from importlib.metadata import distribution

import pytest
from test_compile import X, cnn

import lowerdeck
from lowerdeck.formats import identify


def arm_tool(name):
    return distribution("tosa-tools").locate_file(f"tosa_tools/bin/{name}")


@pytest.mark.parametrize(("target", "profile"), [("FP", "pro_fp"), ("INT", "pro_int")])
def test_tosa_1_0_is_valid_and_flatc_reads_the_same_operators(target, profile, tmp_path):
    program = lowerdeck.compile(cnn(), (X,), f"TOSA-1.0+{target}", calibration=[X] if target == "INT" else None)
    program.save(tmp_path / "m.tosa")
    attach = f"--tosa-attach-target=specification_version=1.0 profiles={profile} level=8k"
    for tool, *arguments in (
        ["flatc", "--json", "--strict-json", arm_tool("tosa.fbs"), "--", "m.tosa"],
        ["tosa-translate", "--deserialize", "m.tosa", "-o", "m.mlir"],
        ["tosa-opt", "m.mlir", attach, "--tosa-validate=strict-op-spec-alignment", "-o", "valid.mlir"],
    ):
        subprocess.run([arm_tool(tool), *arguments], cwd=tmp_path, check=True)
    theirs = json.loads((tmp_path / "m.json").read_text())["regions"][0]["blocks"][0]["operators"]
    assert [o["op"] for o in theirs] == [o.op for o in identify.read_contents(program.data).file.graph.operators]
