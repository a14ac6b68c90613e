"""Batches of a split's images or masks, on the training device."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

# An array is kept on a GPU if it takes at most this fraction of the free memory. The rest is for
# the model, and for the other trials on that GPU.
_MAX_RESIDENT_FRACTION = 1 / 16


@dataclass(frozen=True)
class Batches:
    """A split's images or masks, indexed like a tensor. CPU indices do not wait for the GPU."""

    array: Tensor  # on the device, or else the node's shared array, from which batches are copied
    rows: Tensor | None  # indices into `array`, if the split is only a part of it
    device: torch.device

    @classmethod
    def from_array(cls, array: Tensor, rows: Tensor | None, device: torch.device) -> "Batches":
        """Return batches of `array[rows]`, kept on `device` if it is a GPU and `array` is small."""
        if (
            device.type == "cuda"
            and array.nbytes <= _MAX_RESIDENT_FRACTION * torch.cuda.mem_get_info()[0]
        ):
            return cls((array if rows is None else array[rows]).to(device), None, device)
        return cls(array, rows, device)

    def __len__(self) -> int:
        return len(self.array if self.rows is None else self.rows)

    def __getitem__(self, index: slice | Tensor) -> Tensor:
        if isinstance(index, Tensor) and not self.array.is_cuda:
            index = index.cpu()  # a blocking copy, since the values are read next
        index = index if self.rows is None else self.rows[index]
        if isinstance(index, Tensor):
            index = index.to(self.array.device, non_blocking=True)
        return self.array[index].to(self.device, non_blocking=True)

    def iter_chunks(self, size: int) -> Iterator[Tensor]:
        """Yield consecutive batches, each with up to `size` slices."""
        return (self[start : start + size] for start in range(0, len(self), size))
