"""The vendors' own schemas, validator and loaders accept what we write."""

import json
import subprocess
from importlib.metadata import distribution

import pytest
import torch
from cases import CASES
from support import assert_matches, eager
from test_schemas import tosa_0_80

import lowerdeck
from lowerdeck.formats import identify, xnnpack

PROFILES = {
    "TOSA-1.0+FP": "profiles=pro_fp",
    "TOSA-1.0+INT": "profiles=pro_int",
    "TOSA-1.0+INT+int16": "profiles=pro_int extensions=int16",
}


def arm_tool(name):
    return distribution("tosa-tools").locate_file(f"tosa_tools/bin/{name}")


def compiled(name, target, mode=None):
    model, inputs = CASES[name]()
    return lowerdeck.compile(model, inputs, target, mode, [inputs] if mode else None, verify=False)


def read_by_flatc(schema, data, folder):
    (folder / "file.bin").write_bytes(data)
    options = ["--json", "--strict-json", "--defaults-json", "--raw-binary"]
    subprocess.run([arm_tool("flatc"), *options, schema, "--", "file.bin"], cwd=folder, check=True)
    return json.loads((folder / "file.json").read_text())


@pytest.mark.parametrize(
    ("name", "target", "mode"),
    [
        (name, target, mode)
        for name, case in CASES.items()
        for target, mode in zip(PROFILES, (None, "int8", "int16x8"))
        if case.int8 or not mode
    ],
)
def test_tosa_1_0_passes_the_validator(name, target, mode, tmp_path):
    compiled(name, target, mode).save(tmp_path / "m.tosa")
    attach = f"--tosa-attach-target=specification_version=1.0 {PROFILES[target]} level=8k"
    for tool, *arguments in (
        ["tosa-translate", "--deserialize", "m.tosa", "-o", "m.mlir"],
        ["tosa-opt", "m.mlir", attach, "--tosa-validate=strict-op-spec-alignment", "-o", "valid.mlir"],
    ):
        result = subprocess.run([arm_tool(tool), *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[:500]


def assert_same_fields(ours, theirs):
    for name, value in ours.items():
        if isinstance(value, memoryview | list):
            assert list(value) == theirs.get(name, []), name
        elif isinstance(value, int | float | str) and name in theirs:
            assert value == (pytest.approx(theirs[name]) if isinstance(value, float) else theirs[name]), name


@pytest.mark.parametrize("name", ["squeeze_excite", "transformer_layer", "avg_pool_counted", "deconv", "bilinear"])
@pytest.mark.parametrize("target", ["TOSA-1.0+FP", "TOSA-1.0+INT", "TOSA-0.80+MI", "TOSA-0.80+BI"])
def test_flatc_reads_the_same_tosa_graph(name, target, tmp_path):
    program, schema = compiled(name, target, "int8" if target.endswith(("INT", "BI")) else None), arm_tool("tosa.fbs")
    if "0.80" in target:
        (schema := tmp_path / "tosa.fbs").write_text(tosa_0_80())
    block = read_by_flatc(schema, program.data, tmp_path)["regions"][0]["blocks"][0]
    graph = identify.read_contents(program.data).file.graph
    for ours, theirs in zip(graph.operators, block["operators"], strict=True):
        assert (ours.op, ours.inputs, ours.outputs) == (theirs["op"], theirs["inputs"], theirs["outputs"])
        assert_same_fields(ours.attributes, theirs.get("attribute", {}))
    for theirs in block["tensors"]:
        ours = graph.tensors[theirs["name"]]
        assert (list(ours.shape), ours.dtype) == (theirs["shape"], theirs["type"])
        assert list(ours.data or []) == theirs.get("data", [])


@pytest.mark.parametrize("name", ["squeeze_excite", "embedding", "max_ties"])
def test_flatc_reads_the_same_program_and_blob(name, tmp_path):
    program, shipped = compiled(name, "xnnpack"), distribution("executorch").locate_file
    file = identify.read_contents(program.data).file
    theirs = read_by_flatc(shipped("executorch/schema/program.fbs"), program.data, tmp_path)
    (plan,), (their_plan,) = file.program["execution_plan"], theirs["execution_plan"]
    assert (file.program["segments"], plan["operators"]) == (theirs["segments"], their_plan["operators"])
    blob = file.payload(plan["delegates"][0])
    graph = read_by_flatc(shipped("executorch/backends/xnnpack/serialization/schema.fbs"), blob[32:], tmp_path)
    for ours, node in zip(xnnpack.decode(blob)["xnodes"], graph["xnodes"], strict=True):
        assert ours["xnode_union"][0] == node["xnode_union_type"]
        assert_same_fields(ours["xnode_union"][1], node["xnode_union"])


@pytest.mark.parametrize("name", ["transformer_layer", "embedding", "prelu_constant_slope", "channels_last_conv"])
def test_the_stock_runtime_loads_by_path_and_from_bytes(name, tmp_path):
    from executorch.runtime import Runtime

    model, inputs = CASES[name]()
    program = lowerdeck.compile(model, inputs)
    program.save(tmp_path / "m.pte")
    for source in (tmp_path / "m.pte", bytes(program.data)):
        outputs = Runtime.get().load_program(source).load_method("forward").execute(inputs)
        assert_matches([torch.as_tensor(output) for output in outputs], eager(model, *inputs))
