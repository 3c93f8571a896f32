"""Between the tensors that PyTorch's model takes and returns, and those that a file stores."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from lowerdeck.errors import InputError
from lowerdeck.formats.signature import Signature, TensorSpec
from lowerdeck.ir.node import dtype_name
from lowerdeck.ir.quant import Quant


def torch_shape(spec: TensorSpec) -> tuple[int, ...]:
    return tuple(spec.shape[axis] for axis in (0, 3, 1, 2)) if spec.layout == "nhwc" else spec.shape


def size_ranges(spec: TensorSpec) -> list[range]:
    """The sizes that each axis may have, in PyTorch's order."""
    lowest = {axis.axis: axis.minimum for axis in spec.dynamic}
    return [range(lowest.get(axis, size), size + 1) for axis, size in enumerate(torch_shape(spec))]


def as_numpy(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).contiguous().numpy()


def describe_shape(spec: TensorSpec) -> str:
    sizes = (f"{sizes[0]}..{sizes[-1]}" if len(sizes) > 1 else str(sizes.stop - 1) for sizes in size_ranges(spec))
    return f"[{', '.join(sizes)}]"


def flatten_arguments(signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The tensors among a call's arguments, checked against the signature. Constants may be left out."""
    names = [spec.name for spec in signature.inputs]
    order = [name for name in dict.fromkeys([*names, *signature.keywords]) if name in kwargs]
    order = signature.keywords if set(kwargs) == set(signature.keywords) else order
    if strangers := sorted(set(kwargs) - set(order)):
        raise InputError(f"the model has no input '{strangers[0]}'; its inputs are {', '.join(names)}")
    leaves = pytree.tree_leaves([*args, *(kwargs[name] for name in order)])
    if order != signature.keywords and order != names[len(names) - len(order) :]:
        raise InputError(f"the model takes {', '.join(names)}; some are missing or given twice")
    if signature.constants and len(leaves) == len(names) + len(signature.constants):
        for position, value in reversed(signature.constants):
            given = leaves.pop(position)
            if isinstance(given, Tensor | np.ndarray) or given != value:
                raise InputError(f"argument {position} was compiled in as {value!r}, and cannot be {given!r}")
    if len(leaves) != len(names):
        raise InputError(f"the model takes {len(names)} tensors ({', '.join(names)}), not {len(leaves)}")
    symbols: dict[str, int] = {}
    return [_checked(spec, leaf, symbols) for spec, leaf in zip(signature.inputs, leaves)]


def _checked(spec: TensorSpec, given: Any, symbols: dict[str, int]) -> Tensor:
    if not isinstance(given, Tensor | np.ndarray | np.generic | int | float):
        raise InputError(f"input '{spec.name}' must be a tensor, not a {type(given).__name__}")
    tensor = given.detach().cpu() if isinstance(given, Tensor) else torch.from_numpy(np.array(given, order="C"))
    expected = list(torch_shape(spec))
    for axis in spec.dynamic if tensor.dim() == len(expected) else ():
        size = tensor.shape[axis.axis]
        if axis.minimum <= size <= expected[axis.axis]:
            symbol = symbols.setdefault(axis.symbol, (size - axis.offset) // axis.factor)
            expected[axis.axis] = symbol * axis.factor + axis.offset
    if list(tensor.shape) != expected:
        tied = f" ({expected} here: its sizes are tied)" if spec.dynamic and expected != list(torch_shape(spec)) else ""
        raise InputError(f"input '{spec.name}' has shape {list(tensor.shape)}, expected {describe_shape(spec)}{tied}")
    return _as_dtype(spec, tensor, getattr(torch, spec.torch_dtype or spec.dtype))


def _as_dtype(spec: TensorSpec, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts between floats, and between integers that fit."""
    converted = tensor.to(dtype)
    if tensor.is_floating_point() != dtype.is_floating_point:
        raise InputError(f"input '{spec.name}' is {dtype_name(tensor.dtype)}, expected {dtype_name(dtype)}")
    if converted is not tensor and not dtype.is_floating_point and not torch.equal(converted.long(), tensor.long()):
        raise InputError(f"input '{spec.name}' holds values that do not fit {dtype_name(dtype)}")
    return converted


def _grid(spec: TensorSpec) -> Quant | None:
    return None if spec.scale is None else Quant(spec.scale, spec.zero_point or 0, 8 if spec.dtype == "int8" else 16)


def to_stored(spec: TensorSpec, tensor: Tensor) -> Tensor:
    tensor = tensor.permute(0, 2, 3, 1) if spec.layout == "nhwc" else tensor
    grid = _grid(spec)
    return grid.quantize(tensor.float()) if grid else _as_dtype(spec, tensor, getattr(torch, spec.dtype))


def from_stored(spec: TensorSpec, tensor: Tensor) -> Tensor:
    grid = _grid(spec)
    tensor = (grid.dequantize(tensor) if grid else tensor).to(getattr(torch, spec.torch_dtype or spec.dtype))
    return tensor.contiguous(memory_format=torch.channels_last) if spec.layout == "channels_last" else tensor


def synthetic_inputs(signature: Signature) -> list[Tensor]:
    """Seeded noise for floats; zeros for integers, which may be indices; True for masks."""
    generator = torch.Generator().manual_seed(0)
    tensors = []
    for spec in signature.inputs:
        dtype = getattr(torch, spec.torch_dtype or spec.dtype)
        noise = torch.randn(torch_shape(spec), generator=generator)
        tensors.append((noise if dtype.is_floating_point else torch.full_like(noise, dtype == torch.bool)).to(dtype))
    return tensors
