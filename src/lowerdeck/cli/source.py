"""A model named on the command line, with the inputs to trace it on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from lowerdeck.cli.arguments import InputShape
from lowerdeck.formats.signature import Preprocessing


@dataclass
class ModelSource:
    name: str
    model: nn.Module | ExportedProgram
    inputs: tuple[Any, ...] | None = None
    kwargs: dict[str, Any] | None = None
    dynamic_shapes: Any = None
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    notes: list[str] = field(default_factory=list)


def example_for(shape: InputShape, default_dtype: str = "float32", seed: int = 0) -> Tensor:
    """Seeded noise. Integers are 0 or 1, which suits indices and masks alike."""
    dtype = getattr(torch, shape.dtype or default_dtype)
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point:
        return torch.randn(shape.largest, generator=generator).to(dtype)
    return torch.randint(256 if dtype == torch.uint8 else 2, shape.largest, generator=generator).to(dtype)


def dynamic_axes(shapes: Sequence[InputShape]) -> tuple[dict[int, Any], ...] | None:
    """Inputs that give one axis the same range always have the same size there."""
    axes = tuple(
        {
            axis: Dim(f"axis{axis}_{least}_to_{most}", min=least, max=most)
            for axis, (least, most) in enumerate(shape.sizes)
            if least < most
        }
        for shape in shapes
    )
    return axes if any(axes) else None


def with_shapes(name: str, model: nn.Module, shapes: Sequence[InputShape]) -> ModelSource:
    inputs = tuple(example_for(shape, seed=position) for position, shape in enumerate(shapes))
    return ModelSource(name, model, inputs, dynamic_shapes=dynamic_axes(shapes))
