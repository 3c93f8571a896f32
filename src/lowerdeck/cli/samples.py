"""Streams the user's files as the model's inputs, for calibration and for `run`."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lowerdeck.cli import arrays, images, text
from lowerdeck.errors import InputError, naming
from lowerdeck.formats.signature import Signature, TensorSpec
from lowerdeck.runtime.tensors import flatten_arguments, size_ranges


class Sample(NamedTuple):
    """The inputs of one call."""

    origin: str
    tensors: tuple[Tensor, ...]
    rows: int | None = None
    """In a batch that was filled up by repeating its last row, how many rows are real."""


class _Piece(NamedTuple):
    origin: str
    arrays: Sequence[np.ndarray]
    lacks_batch: bool


def read_samples(paths: Sequence[Path], signature: Signature, most: int | None = None) -> Iterator[Sample]:
    specs = signature.inputs
    if not specs:
        raise InputError("the model takes no inputs")
    if len(paths) == len(specs) > 1 and all(path.suffix.lower() == ".npy" for path in paths):
        pieces = _array_pieces(paths, specs)
    else:
        files = [file for path in paths for file in _files(path, signature)]
        # A folder is often sorted by class, so a limit takes files from all over it.
        files = files[:: max(len(files) // most, 1)] if most else files
        pieces = (piece for file in files for piece in _pieces(file, signature))
    count = 0
    for sample in itertools.islice(_batched(pieces, signature), most):
        count += 1
        yield sample
    if not count:
        raise InputError(f"{', '.join(map(str, paths))} holds no samples")


def _files(path: Path, signature: Signature) -> list[Path]:
    if not path.is_dir():
        return [path]
    suffixes = arrays.SUFFIXES + (text.SUFFIXES if signature.preprocessing.tokenizer else images.SUFFIXES)
    files = [
        file
        for file in sorted(path.rglob("*"))
        if file.suffix.lower() in suffixes
        and file.is_file()
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
        and not (file.stem.lower() in ("readme", "license") and file.suffix.lower() in text.SUFFIXES)
    ]
    if not files:
        raise InputError(f"{path} holds no file that can be an input ({', '.join(suffixes)})")
    return files


def _pieces(path: Path, signature: Signature) -> Iterator[_Piece]:
    specs, suffix = signature.inputs, path.suffix.lower()
    if suffix in arrays.SUFFIXES:
        yield from _array_pieces([path], specs)
    elif suffix in images.SUFFIXES:
        if len(specs) > 1:
            raise InputError(f"{path} is one image, and the model takes {', '.join(spec.name for spec in specs)}")
        pixels = images.read_image(path, specs[0], signature.preprocessing)
        yield _Piece(str(path), [pixels], len(specs[0].shape) == 4)
    elif suffix in text.SUFFIXES:
        yield from _text_pieces(path, signature)
    elif suffix in (".pt", ".pth", ".pkl", ".pickle"):
        raise InputError(f"{path} is a pickle, which can run code when read; save the tensors as .npy or .safetensors")
    else:
        raise InputError(f"{path} is not an image, a text file (.txt, .tsv, .csv), or a .npy, .npz or .safetensors")


def _array_pieces(paths: Sequence[Path], specs: Sequence[TensorSpec]) -> Iterator[_Piece]:
    found = arrays.arrays_for(paths, specs)
    counts, lacking, streams = zip(*(arrays.split(path, array, spec) for (path, array), spec in zip(found, specs)))
    origin = ", ".join(map(str, paths))
    if len(set(counts)) > 1:
        held = ", ".join(f"{count} of '{spec.name}'" for count, spec in zip(counts, specs))
        raise InputError(f"{origin} holds unequal numbers of samples: {held}")
    for index, parts in enumerate(zip(*streams)):
        whole = parts if all(lacking) else [part[None] if lacks else part for part, lacks in zip(parts, lacking)]
        yield _Piece(origin + (f"[{index}]" if counts[0] > 1 else ""), whole, all(lacking))


def _text_pieces(path: Path, signature: Signature) -> Iterator[_Piece]:
    specs, name = signature.inputs, signature.preprocessing.tokenizer
    if not name:
        raise InputError(f"{path} is text, and the model has no tokenizer; name one with --tokenizer")
    if any(len(spec.shape) != 2 for spec in specs):
        raise InputError(f"{path} is text, and the model's inputs are not [batch, tokens]")
    tokenizer = text.load_tokenizer(name)
    batch, lengths = size_ranges(specs[0])
    for number, line in text.read_lines(path):
        encoded = text.tokenize(tokenizer, line, lengths[0] if batch[0] == 1 else lengths[-1], lengths[-1])
        keys = [spec.name for spec in specs] if len(specs) > 1 else ["input_ids"]
        if not encoded.keys() >= set(keys):
            raise InputError(f"the tokenizer gives {', '.join(encoded)}, and the model takes {', '.join(keys)}")
        yield _Piece(f"{path}:{number}", [np.array(encoded[key]) for key in keys], True)


def _batched(pieces: Iterable[_Piece], signature: Signature) -> Iterator[Sample]:
    for lacks_batch, group in itertools.groupby(pieces, lambda piece: piece.lacks_batch):
        if not lacks_batch:
            yield from (_sample(piece.origin, piece.arrays, signature) for piece in group)
            continue
        size = size_ranges(signature.inputs[0])[0][0]
        while rows := list(itertools.islice(group, size)):
            filled = [row.arrays for row in rows] + [rows[-1].arrays] * (size - len(rows))
            if len({tuple(part.shape for part in parts) for parts in filled}) > 1:
                raise InputError(f"{rows[0].origin} and the samples after it differ in shape, and share a batch")
            sample = _sample(rows[0].origin, [np.stack(parts) for parts in zip(*filled)], signature)
            yield sample._replace(rows=len(rows)) if len(rows) < size else sample


def _sample(origin: str, parts: Sequence[np.ndarray], signature: Signature) -> Sample:
    with naming(origin):
        return Sample(origin, tuple(flatten_arguments(signature, [*map(_widened, parts, signature.inputs)], {})))


def _widened(part: np.ndarray, spec: TensorSpec) -> np.ndarray:
    """Whole numbers may be saved in either kind. Bytes for a float input are likely raw pixels, and are refused."""
    wants_float = "float" in (spec.torch_dtype or spec.dtype)
    if wants_float and part.dtype.kind == "i":
        return part.astype(np.float64)
    if not wants_float and part.dtype.kind == "f" and np.isfinite(part).all() and (part == np.round(part)).all():
        return part.astype(np.int64)
    return part.astype(part.dtype.newbyteorder("="), copy=False)
