"""Array files, cut into the samples that they hold. Nothing is ever unpickled."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import safetensors.torch

from lowerdeck.errors import InputError, explained
from lowerdeck.formats.signature import TensorSpec
from lowerdeck.runtime.tensors import describe_shape, size_ranges

SUFFIXES = (".npy", ".npz", ".safetensors")


def _load(path: Path) -> dict[str, np.ndarray]:
    with explained(f"cannot read {path}"):
        if path.suffix.lower() == ".safetensors":
            tensors = safetensors.torch.load_file(path)
            return {key: (x.float() if x.dtype.is_floating_point else x).numpy() for key, x in tensors.items()}
        with path.open("rb") as file:
            if not file.read(6).startswith((b"\x93NUMPY", b"PK")):
                raise InputError(f"{path} is not a NumPy file")
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        return {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)


def arrays_for(paths: Sequence[Path], specs: Sequence[TensorSpec]) -> list[tuple[Path, np.ndarray]]:
    """One array for each input: by name, or else by position where the order is beyond doubt."""
    found = [(key, path, array) for path in paths for key, array in _load(path).items()]
    by_name = {key or path.stem: (path, array) for key, path, array in found}
    if all(spec.name in by_name for spec in specs):
        return [by_name[spec.name] for spec in specs]
    ordered = len(found) == len(paths) or all(key.startswith("arr_") for key, _, _ in found)
    if len(found) == len(specs) and ordered:
        return [(path, array) for _, path, array in found]
    held = ", ".join(key or "one array" for key, _, _ in found) or "nothing"
    raise InputError(
        f"{', '.join(map(str, paths))} holds {held}; the model takes {', '.join(spec.name for spec in specs)}"
    )


def _fits(shape: Sequence[int], ranges: Sequence[range]) -> bool:
    return len(shape) == len(ranges) and all(size in allowed for size, allowed in zip(shape, ranges))


def split(path: Path, array: np.ndarray, spec: TensorSpec) -> tuple[int, bool, Iterator[np.ndarray]]:
    """How many pieces the array holds, whether they lack the batch axis, and the pieces."""
    ranges = size_ranges(spec)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{path} holds {array.dtype} values, not real numbers")
    for lacks_batch, wanted in ((False, ranges), (True, ranges[1:])):
        if _fits(array.shape, wanted):
            return 1, lacks_batch, iter([array])
        if array.ndim and _fits(array.shape[1:], wanted):
            return len(array), lacks_batch, iter(array)
    channels_last = len(ranges) == 4 and _fits(array.shape[-3:], [*ranges[2:], ranges[1]])
    raise InputError(
        f"{path} has shape {list(array.shape)}; input '{spec.name}' expects {describe_shape(spec)}, or a stack of them"
        + (". Its channels come last: move them before the height" if channels_last else "")
    )
