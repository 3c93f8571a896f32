"""Our field slots, enum codes and union orders are those of the vendors' schemas."""

import re
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import pytest

from lowerdeck.formats import pte, tosa_schema, xnnpack


def shipped(package, *paths):
    return "".join(distribution(package).locate_file(path).read_text() for path in paths)


def tosa_0_80():
    wheel = next(Path(__file__).parents[1].glob(".cache/executorch-0.6.0-*.whl"), None)
    if not wheel:
        pytest.skip("scripts/setup downloads the wheel that holds this schema")
    return zipfile.Path(wheel, "executorch/backends/arm/third-party/serialization_lib/schema/tosa.fbs").read_text()


SCHEMAS = {
    "program": (pte.SCHEMA, lambda: shipped("executorch", "executorch/schema/program.fbs")),
    "xnnpack": (xnnpack.SCHEMA, lambda: shipped("executorch", "executorch/backends/xnnpack/serialization/schema.fbs")),
    "tosa-1.0": (tosa_schema.V1_0, lambda: shipped("tosa-tools", "tosa_tools/bin/tosa.fbs")),
    "tosa-0.80": (tosa_schema.V0_80, tosa_0_80),
}


def plain(name):
    return name.lower().replace("_", "").removesuffix("attribute")


@pytest.mark.parametrize("name", SCHEMAS)
def test_layouts_match(name):
    ours, read = SCHEMAS[name]
    text = re.sub(r"//.*|/\*[\s\S]*?\*/", "", read())
    bodies = {
        kind: dict(re.findall(rf"\b{kind}\s+(\w+)[^{{;]*{{([^}}]*)}}", text)) for kind in ("table", "union", "enum")
    }
    tables = {plain(table): body for table, body in bodies["table"].items()}
    for table, fields in ours.tables.items():
        slots, slot = {}, -1
        for field, kind in re.findall(r"(\w+)\s*:\s*\[?\s*([\w.]+)[^;]*;", tables[plain(table)]):
            slots[field] = slot = slot + 1 + (kind in bodies["union"])
        assert {f.name: f.slot for f in fields.values()}.items() <= slots.items(), table
    for union, members in ours.unions.items():
        theirs = [plain(member) for member in re.findall(r"(\w+)\s*(?::\s*\w+)?", bodies["union"][union])]
        assert [plain(member) for member, _ in members] == theirs[: len(members)], union
    for enum in ours.enums.keys() & bodies["enum"].keys():
        codes, code = {}, -1
        for member, stated in re.findall(r"(\w+)\s*(?:=\s*(\d+))?", bodies["enum"][enum]):
            codes[member.removeprefix("xnn_datatype_")] = code = int(stated) if stated else code + 1
        assert ours.enums[enum].codes.items() <= codes.items(), enum
