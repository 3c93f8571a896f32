"""Lines of text as tokens."""

import csv
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from lowerdeck.errors import explained, require_extra
from lowerdeck.frontend.capture import quietly

SUFFIXES = (".txt", ".tsv", ".csv")


def import_transformers(purpose: str) -> Any:
    require_extra("transformers", "hub", purpose)
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


@cache
def load_tokenizer(name: str) -> Any:
    transformers = import_transformers("Tokenizing text")
    with explained(f"cannot load the tokenizer of {name}"), quietly():
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token
    return tokenizer


def tokenize(tokenizer: Any, text: str, fewest: int, most: int) -> dict[str, list[int]]:
    encoded = tokenizer(text, truncation=True, max_length=most)
    return dict(tokenizer.pad(encoded, padding="max_length", max_length=fewest))


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number. Of a table's row, the longest cell is the text."""
    with explained(f"cannot read {path} as UTF-8 text"), path.open(encoding="utf-8-sig") as file:
        suffix = path.suffix.lower()
        rows = csv.reader(file) if suffix == ".csv" else (s.split("\t") if suffix == ".tsv" else [s] for s in file)
        for number, cells in enumerate(rows, 1):
            if text := max(cells, key=len, default="").strip():
                yield number, text
