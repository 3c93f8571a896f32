"""A tensor as bytes for a file, without a copy before the file's buffer exists."""

from functools import cached_property

import torch
import xxhash
from torch import Tensor


class TensorData:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __len__(self) -> int:
        return self.tensor.numel() * self.tensor.element_size()

    def write_into(self, destination: memoryview) -> None:
        if len(self):
            torch.frombuffer(destination, dtype=self.tensor.dtype).view(self.tensor.shape).copy_(self.tensor)

    @cached_property
    def key(self) -> str:
        """A hash of the contents. XNNPACK's weight cache shares entries by name across a whole app."""
        tensor = self.tensor.squeeze()
        order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        # Hashing in memory order, and naming that order, avoids transposing a large weight twice.
        arrangement = "" if order == sorted(order) else f"{order}{tuple(tensor.shape)}"
        dense = tensor.permute(order).contiguous().reshape(-1).view(torch.uint8) if len(self) else b""
        digest = xxhash.xxh3_128(f"{arrangement}{tensor.dtype}".encode())
        digest.update(dense if isinstance(dense, bytes) else dense.numpy())  # type: ignore[arg-type]
        return digest.hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorData) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)
