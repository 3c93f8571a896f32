"""Finds the model that MODEL names, or says what the file is instead."""

import importlib.util
import sys
import traceback
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from lowerdeck.cli import hub
from lowerdeck.cli.arguments import InputShape
from lowerdeck.cli.source import ModelSource, with_shapes
from lowerdeck.errors import InputError, explained
from lowerdeck.frontend.capture import quietly
from lowerdeck.options import unknown

_FORMS = "MODEL is model.pt2, file.py:function, timm:NAME, hf:NAME or a Transformers folder"
_BUILD_IT = (
    "Write a function that builds the nn.Module and loads its weights, and pass it as file.py:function; "
    "or save the model with torch.export.save."
)


def load_model(text: str, shapes: Sequence[InputShape]) -> ModelSource:
    scheme, _, name = text.partition(":")
    if loader := {"timm": hub.from_timm, "hf": hub.from_transformers}.get(scheme.lower()):
        return loader(name, shapes)
    file, _, function = text.rpartition(":")
    if file.endswith(".py"):
        return _from_function(Path(file), function, shapes)
    path = Path(text)
    if path.is_dir():
        return hub.from_transformers(text, shapes)
    if not path.is_file():
        raise InputError(f"{text} does not exist. {_FORMS}.")
    if advice := _why_not_exported(path):
        raise InputError(f"{path} is {advice}")
    if shapes:
        raise InputError("a .pt2 has its shapes already; leave out --input, or export the model again")
    with explained(f"cannot load {path}"), quietly(), path.open("rb") as archive:
        return ModelSource(path.stem, torch.export.load(archive))


def _why_not_exported(path: Path) -> str | None:
    """Judged by the names of an archive's members and by first bytes: nothing is unpickled."""
    with explained(f"cannot read {path}"), path.open("rb") as file:
        head = file.read(16)
        members = {Path(name).name for name in zipfile.ZipFile(file).namelist()} if zipfile.is_zipfile(file) else set()
    suffix = path.suffix.lower()
    if members & {"archive_format", "serialized_exported_program.json"}:
        return None
    if "constants.pkl" in members:
        return f"a TorchScript file, which torch.export cannot read. {_BUILD_IT}"
    if "data.pkl" in members or head[:1] == b"\x80" or suffix == ".safetensors":
        return f"a state dict or checkpoint: it has weights, but not the model's code. {_BUILD_IT}"
    if suffix == ".onnx" or (head[:1] == b"\x08" and head[2:3] in (b"\x12", b"\x3a")):
        return f"an ONNX file, and lowerdeck starts from PyTorch. {_BUILD_IT}"
    if head[4:8] in (b"ET12", b"TOSA"):
        return "compiled already; `lowerdeck inspect` and `lowerdeck run` take it"
    if suffix == ".py":
        return f"Python source; name the function that returns the model, as in {path}:build"
    return f"damaged, or not a model that torch.export.save wrote. {_FORMS}."


def _call(path: Path, function: str) -> Any:
    if not path.is_file():
        raise InputError(f"{path} does not exist")
    # As when Python runs a script, the files beside it can be imported.
    sys.path.append(str(path.resolve().parent))
    spec = importlib.util.spec_from_file_location(f"_lowerdeck_model_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    torch.manual_seed(0)  # the same file gives the same bytes, even if it draws weights or inputs
    try:
        spec.loader.exec_module(module)
        if callable(build := getattr(module, function, None)):
            return build()
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == spec.origin]
        place = f" at line {frames[-1].lineno}" if frames else ""
        raise InputError(f"{path} failed{place}: {type(error).__name__}: {error}") from error
    own = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == spec.name]
    raise unknown(f"function of {path}", function, own)


def _from_function(path: Path, function: str, shapes: Sequence[InputShape]) -> ModelSource:
    result = _call(path, function)
    model, inputs = result if isinstance(result, tuple | list) and len(result) == 2 else (result, None)
    if not isinstance(model, nn.Module | ExportedProgram):
        raise InputError(
            f"{path}:{function} returns a {type(model).__name__}; "
            "it must return an nn.Module, (module, example_inputs) or an ExportedProgram"
        )
    if shapes and isinstance(model, nn.Module):
        return with_shapes(path.stem, model, shapes)
    if shapes:
        raise InputError("an ExportedProgram has its shapes already; leave out --input")
    if inputs is None and isinstance(model, nn.Module):
        raise InputError(
            f"{path}:{function} returns no example inputs; give each input's shape, as in --input 1x3x224x224"
        )
    if isinstance(inputs, Mapping):
        return ModelSource(path.stem, model, kwargs=dict(inputs))
    return ModelSource(path.stem, model, inputs)
