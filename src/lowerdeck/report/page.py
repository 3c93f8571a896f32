"""The report as one self-contained page. The model's names reach it only as JSON, and its script only as text."""

import json
from html import escape
from importlib.resources import files
from string import Template

from lowerdeck.report.data import Report


def html_page(report: Report, title: str) -> str:
    folder = files(__package__)
    return Template((folder / "page.html").read_text("utf-8")).substitute(
        title=escape(title),
        summary=escape(str(report)),
        style=(folder / "page.css").read_text("utf-8"),
        script=(folder / "page.js").read_text("utf-8"),
        report=json.dumps(report.to_dict(), separators=(",", ":")).replace("<", "\\u003c"),
    )
