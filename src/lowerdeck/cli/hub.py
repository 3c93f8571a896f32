"""Pretrained models, with inputs and preprocessing from their own configuration. No hub's code is ever run."""

import difflib
import inspect
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from lowerdeck.cli.arguments import InputShape
from lowerdeck.cli.source import ModelSource, dynamic_axes, example_for, with_shapes
from lowerdeck.cli.text import import_transformers, load_tokenizer, tokenize
from lowerdeck.errors import InputError, explained, require_extra
from lowerdeck.formats.signature import Preprocessing
from lowerdeck.frontend.capture import quietly

_TOKENS = 128
_SENTENCE = "A compiler turns a trained model into a file that a small device can run."


def from_timm(name: str, shapes: Sequence[InputShape]) -> ModelSource:
    require_extra("timm", "hub", "A timm model")
    import timm

    if ":" not in name and not timm.is_model(name):
        close = difflib.get_close_matches(name.partition(".")[0], timm.list_models(), n=3)
        raise InputError(f"timm has no model '{name}'" + (f". Did you mean {' or '.join(close)}?" if close else ""))
    with explained(f"cannot load timm:{name}"), quietly():
        model = timm.create_model(name, pretrained=True).eval()
    config = timm.data.resolve_model_data_config(model)
    source = with_shapes(Path(name).name, model, shapes or [InputShape.fixed(1, *config["input_size"])])
    source.preprocessing = Preprocessing(
        tuple(config["mean"]),
        tuple(config["std"]),
        config["crop_pct"],
        config["interpolation"],
        keep_aspect=config["crop_mode"] != "squash",
    )
    return source


def from_transformers(name: str, shapes: Sequence[InputShape]) -> ModelSource:
    transformers = import_transformers("A Transformers model")
    folder = Path(name)
    if folder.is_dir() and not (folder / "config.json").is_file():
        raise InputError(f"{name} has no config.json, so it is not a Transformers model")
    with explained(f"cannot load {name}"), quietly():
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        architecture = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
        torch.manual_seed(0)  # weights that the checkpoint lacks are drawn
        model = architecture.from_pretrained(name, dtype=torch.float32, trust_remote_code=False, use_safetensors=True)
    source = ModelSource(folder.resolve().name, model.eval())
    model.config.use_cache = False
    main_input = model.main_input_name
    if config.is_encoder_decoder and main_input != "pixel_values":
        source.model = model.get_encoder()
        source.notes.append("This is the model's encoder only. Compile its decoder from Python.")
    if main_input == "input_ids":
        return _with_text_inputs(source, name, config, shapes)
    if main_input == "pixel_values":
        default, source.preprocessing = _image_settings(name, config)
    elif hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        default = InputShape.fixed(1, config.num_mel_bins, 2 * config.max_source_positions)
    elif main_input == "input_values":
        default = InputShape.fixed(1, 16000)
    elif not shapes:
        raise InputError(f"{name} does not state the shape of '{main_input}'; give it with --input")
    if len(shapes) > 1:
        raise InputError(f"{name} takes one input, '{main_input}', and --input gives {len(shapes)}")
    shapes = shapes or [default]
    return replace(source, kwargs={main_input: example_for(shapes[0])}, dynamic_shapes=dynamic_axes(shapes))


def _with_text_inputs(source: ModelSource, name: str, config: Any, shapes: Sequence[InputShape]) -> ModelSource:
    tokenizer = load_tokenizer(name)
    assert isinstance(source.model, torch.nn.Module)
    names = [p for p in inspect.signature(source.model.forward).parameters if p in tokenizer.model_input_names]
    shapes = shapes or [InputShape.fixed(1, min(_TOKENS, getattr(config, "max_position_embeddings", _TOKENS)))]
    if len(shapes) > len(names) or len({shape.sizes for shape in shapes}) > 1 or len(shapes[0].sizes) != 2:
        raise InputError(f"{name} takes {', '.join(names)}; give one --input BATCHxTOKENS for all, such as 1x64")
    shape = shapes[0]
    batch, length = shape.largest
    encoded = tokenize(tokenizer, _SENTENCE, length, length)
    dtype = getattr(torch, shape.dtype or "int64")
    return replace(
        source,
        kwargs={key: torch.tensor([encoded[key]] * batch, dtype=dtype) for key in names},
        dynamic_shapes=dynamic_axes([shape] * len(names)),
        preprocessing=Preprocessing(tokenizer=name),
    )


def _image_settings(name: str, config: Any) -> tuple[InputShape, Preprocessing]:
    with explained(f"cannot load the image processor of {name}"), quietly():
        loader = import_transformers("An image processor").AutoImageProcessor
        settings = loader.from_pretrained(name, trust_remote_code=False).to_dict()
    resized = dict(settings.get("size") or {})
    final = dict(settings["crop_size"]) if settings.get("do_center_crop") else resized
    edge = resized.get("shortest_edge") or resized.get("height") or getattr(config, "image_size", 224)
    height, width = final.get("height") or edge, final.get("width") or edge
    normalizes = settings.get("do_normalize", False)
    return InputShape.fixed(1, getattr(config, "num_channels", 3), height, width), Preprocessing(
        tuple(settings["image_mean"]) if normalizes else (0.0,),
        tuple(settings["image_std"]) if normalizes else (1.0,),
        settings.get("crop_pct") or min(height / edge, 1.0),
        Image.Resampling(settings.get("resample", Image.Resampling.BILINEAR)).name.lower(),
        keep_aspect=bool(resized.get("shortest_edge")),
    )
