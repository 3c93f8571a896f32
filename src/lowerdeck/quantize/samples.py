"""Calibration data: checked, streamed once, and thinned to a bounded set for the passes that follow."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from lowerdeck.errors import InputError
from lowerdeck.formats.signature import Signature
from lowerdeck.runtime.tensors import flatten_arguments, torch_shape
from lowerdeck.transforms.boundary import in_graph_order

Sample = list[Tensor]

_MOST_KEPT = 32
_MOST_KEPT_BYTES = 256 << 20


class Calibration:
    def __init__(
        self, data: Iterable[Any] | None, signature: Signature, example: Sample, progress: Callable[[str], None]
    ) -> None:
        self._data = data
        self._signature = signature
        self.example = example
        self.progress = progress
        self.count = 0
        self.kept: list[Sample] = []
        """An even draw from the samples streamed so far."""
        self.kept_indices: list[int] = []

    @property
    def is_given(self) -> bool:
        return self._data is not None

    def in_graph_order(self, sample: Sample) -> Sample:
        return in_graph_order(self._signature.inputs, sample)

    def stream(self) -> Iterator[Sample]:
        """Each sample, as the graph takes it."""
        draw = random.Random(0)
        for sample in self._samples():
            self.count += 1
            room = min(_MOST_KEPT, max(1, _MOST_KEPT_BYTES // max(sum(x.nbytes for x in sample), 1)))
            slot = len(self.kept) if len(self.kept) < room else draw.randrange(self.count)
            if slot < room:  # a copy, since a loader may reuse its buffers
                self.kept[slot : slot + 1] = [[x.clone() for x in sample]]
                self.kept_indices[slot : slot + 1] = [self.count - 1]
            self.progress(f"Calibrating on sample {self.count}")
            yield self.in_graph_order(sample)
        if not self.count:
            raise InputError("the calibration data is empty (a generator can be used only once)")

    def _samples(self) -> Iterator[Sample]:
        if not isinstance(self._data, Iterable) or isinstance(self._data, str | bytes | Mapping):
            raise InputError(f"calibration must be an iterable of inputs, not a {type(self._data).__name__}")
        for index, item in enumerate(self._data):
            try:
                for sample in self._unbatched(item):
                    for spec, x in zip(self._signature.inputs, sample):
                        # Minus infinity is how a mask hides a position.
                        if x.is_floating_point() and x.numel() and not x.max() < float("inf"):
                            raise InputError(f"input '{spec.name}' holds NaN or infinity")
                    yield sample
            except InputError as error:
                raise InputError(f"calibration sample {index}: {error}") from error

    def _unbatched(self, item: Any) -> Iterator[Sample]:
        """A loader's batches, of any size or none, become batches of the model's size."""
        specs = self._signature.inputs
        args = [] if isinstance(item, Mapping) else list(item) if isinstance(item, tuple | list) else [item]
        kwargs = dict(item) if isinstance(item, Mapping) else {}
        # A dataset's items end with labels, which the model does not take.
        if len(args) == len(specs) + 1 and not self._signature.constants and len(getattr(args[-1], "shape", ())) <= 1:
            args.pop()
        try:
            yield flatten_arguments(self._signature, args, kwargs)
            return
        except InputError:
            given = [*args, *kwargs.values()]
            shapes = [torch_shape(spec) for spec in specs]
            if len(given) != len(specs) or not all(hasattr(x, "shape") for x in given) or not all(shapes):
                raise
            if all(len(x.shape) == len(shapes[0]) - 1 for x in given[:1]):
                given = [x[None] for x in given]
            sizes = {x.shape[0] if len(x.shape) else 0 for x in given}
            if len(sizes) != 1 or 0 in sizes or len({shape[0] for shape in shapes}) != 1:
                raise
        size, wanted = sizes.pop(), shapes[0][0]
        for start in range(0, size, wanted):
            rows = [(start + offset) % size for offset in range(wanted)]
            batch = [x[rows] for x in given]
            yield flatten_arguments(self._signature, batch[: len(args)], dict(zip(kwargs, batch[len(args) :])))
