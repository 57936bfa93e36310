"""Which tensors NumPy can work on, and the dtypes of torch that it lacks."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from tfbridge.arrays import STORED_AS
from tfbridge.host.buffers import empty_reused

# Each with the dtype that holds its bits.
LACKED_BY_NUMPY = {
    getattr(torch, name): getattr(torch, bits)
    for name, bits in STORED_AS.items()
    if hasattr(torch, name)
}


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of a tensor in a dtype that NumPy has."""
    return tensor.view(LACKED_BY_NUMPY[tensor.dtype]) if tensor.dtype in LACKED_BY_NUMPY else tensor


def is_numpy_like(tensor: object) -> bool:
    """Return whether something is a plain tensor of which `numpy()` gives a view."""
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.dtype not in LACKED_BY_NUMPY
        and tensor.layout == torch.strided
        and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)
        and not (tensor.is_conj() or tensor.is_neg())
    )


def cat_on_this_thread(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Do what `torch.cat` does to tensors of one dtype, by NumPy if it can.

    torch would start its own threads, which then spin on the cores that load the next batch.
    """
    if not all(map(is_numpy_like, tensors)):
        return torch.cat(list(tensors))
    arrays = [tensor.numpy() for tensor in tensors]
    shape = (sum(map(len, arrays)), *arrays[0].shape[1:])
    out = empty_reused(shape, np.result_type(*{array.dtype for array in arrays}))
    return torch.from_numpy(np.concatenate(arrays, out=out))
