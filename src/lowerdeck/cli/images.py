"""Image files as tensors, resized and normalized as the model expects."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from lowerdeck.errors import InputError, explained
from lowerdeck.formats.signature import Preprocessing, TensorSpec
from lowerdeck.runtime.tensors import describe_shape, torch_shape

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff", ".ppm", ".pgm")
_MODES = {1: "L", 3: "RGB"}


def read_image(path: Path, spec: TensorSpec, settings: Preprocessing) -> np.ndarray:
    """One image, without a batch axis."""
    shape = torch_shape(spec)[-3:]
    if len(spec.shape) not in (3, 4) or not (shape[0] in _MODES or shape[2] in _MODES):
        raise InputError(f"{path} is an image, and input '{spec.name}' has shape {describe_shape(spec)}")
    channels_first = shape[0] in _MODES
    channels, height, width = shape if channels_first else (shape[2], shape[0], shape[1])
    if not {len(settings.mean), len(settings.std)} <= {1, channels} or not all(settings.std):
        raise InputError(f"--mean and --std each need one number or {channels}, and --std cannot be 0")
    with explained(f"cannot read the image {path}"), warnings.catch_warnings(action="ignore"), Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I"):  # `convert` would clip 16 bits to 8, where they need scaling
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        image = _fitted(image.convert(_MODES[channels]), width, height, settings)
    pixels = np.asarray(image).reshape(height, width, channels)
    if "float" in (spec.torch_dtype or spec.dtype):
        pixels = (pixels / np.float32(255) - np.array(settings.mean, "float32")) / np.array(settings.std, "float32")
    return pixels.transpose(2, 0, 1) if channels_first else pixels


def _fitted(image: Image.Image, width: int, height: int, settings: Preprocessing) -> Image.Image:
    """Resizes and crops the centre, rounding as torchvision does."""
    size = int(width / settings.crop_fraction), int(height / settings.crop_fraction)
    if settings.keep_aspect:
        size = (
            max(size[0], size[1] * image.width // image.height),
            max(size[1], size[0] * image.height // image.width),
        )
    left, top = round((size[0] - width) / 2), round((size[1] - height) / 2)
    resized = image.resize(size, Image.Resampling[settings.interpolation.upper()])
    return resized.crop((left, top, left + width, top + height))
