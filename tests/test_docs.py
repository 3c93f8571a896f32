"""A page's Python blocks run in order. `<!-- fragment -->` or `<!-- download -->` before a block marks it."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"(?:<!-- (\w+) -->\s*)?^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(page.read_text())]


@pytest.mark.parametrize("downloads", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, downloads, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for marker, source in BLOCK.findall(page.read_text()):
        assert marker in ("", "fragment", "download")
        code = compile(source, page.name, "exec")
        if not marker or (marker == "download" and downloads):
            exec(code, namespace)
