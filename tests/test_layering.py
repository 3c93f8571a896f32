"""Imports point one way, down the pipeline."""

import ast
from pathlib import Path

import lowerdeck

ROOT = Path(lowerdeck.__file__).parent
LOWEST_FIRST = (
    "errors files options formats ir ops transforms frontend runtime quantize lowering pte report targets program"
    " collect verify divergence compiler __init__ cli __main__"
).split()


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_imports_point_down():
    upward = [
        (str(path.relative_to(ROOT)), name)
        for path in ROOT.rglob("*.py")
        for name in imports(path)
        if name.startswith("lowerdeck.")
        and LOWEST_FIRST.index(name.split(".")[1]) > LOWEST_FIRST.index(Path(path.relative_to(ROOT).parts[0]).stem)
    ]
    assert upward == []


def test_the_peers_compiler_is_not_imported():
    names = {name for path in ROOT.rglob("*.py") for name in imports(path)}
    assert [name for name in names if name.startswith(("executorch.exir", "executorch.backends"))] == []
