"""Pinned memory, from which a GPU fetches a batch without holding up the host."""

from __future__ import annotations

import numpy as np
import torch

from tfbridge.arrays import Bytes
from tfbridge.batches.dtypes import as_bits, is_numpy_like
from tfbridge.host.buffers import HostMemory


class PinnedMemory(HostMemory):
    """Memory that decoders fill, and from which a GPU copies with no step in between.

    PyTorch does not know the arrays that are made of it. So whoever starts a copy from one must
    keep it until the copy has ended.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def allocate(self, size: int) -> Bytes:
        with torch.cuda.device(self._device):  # Or it would open a context on GPU 0.
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()

    def footprint(self, size: int) -> int:
        return 1 << (size - 1).bit_length()  # PyTorch rounds up to a power of two.


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    """Return a CPU tensor's values in pinned memory, with its class and its order of axes."""
    # For a crop or a column, the same strides would pin all that lies between the values.
    is_compact = _fills_its_span(tensor)
    if is_compact and tensor.is_pinned():
        return tensor
    source = as_bits(tensor.as_subclass(torch.Tensor))
    if is_numpy_like(source):  # torch would copy on its own threads, which then spin.
        strides = (
            tensor.stride() if is_compact else torch.empty_like(source, device="meta").stride()
        )
        result = torch.empty_strided(
            tensor.shape, strides, dtype=tensor.dtype, device="cpu", pin_memory=True
        )
        np.copyto(as_bits(result).numpy(), source.numpy())
    else:
        result = (tensor if is_compact else tensor.clone()).pin_memory()
    if type(result) is not type(tensor):  # As with ours, and the boxes of older torchvision.
        result = result.as_subclass(type(tensor))
        vars(result).update(vars(tensor))
    return result


def _fills_its_span(tensor: torch.Tensor) -> bool:
    """Whether its values lie side by side in memory, each once, in some order of the axes."""
    if tensor.is_contiguous():
        return True
    axes_by_stride = sorted(range(tensor.ndim), key=tensor.stride)[::-1]
    return tensor.permute(axes_by_stride).is_contiguous()


def is_pinned(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is pinned. Asking the tensor alone may start CUDA."""
    return torch.cuda.is_initialized() and tensor.is_pinned()  # type: ignore[no-untyped-call]
