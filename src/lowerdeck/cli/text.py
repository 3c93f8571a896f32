"""Lines of text as tokens."""

import csv
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, TextIO

from lowerdeck.errors import InputError, explained, require_extra
from lowerdeck.frontend.capture import quietly

SUFFIXES = (".txt", ".tsv", ".csv")
_TEXT_COLUMNS = ("text", "sentence")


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
    """Each line that is not blank, or each cell of a table's text column, with its number."""
    with explained(f"cannot read {path} as UTF-8 text"), path.open(encoding="utf-8-sig") as file:
        lines = enumerate(file, 1) if path.suffix.lower() == ".txt" else _text_column(path, file)
        yield from ((number, text.strip()) for number, text in lines if text.strip())


def _text_column(path: Path, file: TextIO) -> Iterator[tuple[int, str]]:
    rows = enumerate(csv.reader(file, delimiter="," if path.suffix.lower() == ".csv" else "\t", strict=True), 1)
    for _, header in rows:
        if found := [at for at, cell in enumerate(header) if cell.strip().lower() in _TEXT_COLUMNS]:
            return ((number, cells[found[0]]) for number, cells in rows if len(cells) > found[0])
    raise InputError(
        f"{path} has no column headed {' or '.join(map(repr, _TEXT_COLUMNS))}. A .csv is split at commas, and a "
        ".tsv at tabs. Add that header, or save one sample a line as .txt."
    )
