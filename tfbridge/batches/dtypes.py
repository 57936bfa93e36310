"""The dtypes of torch that NumPy lacks."""

from __future__ import annotations

import torch

from tfbridge.arrays import STORED_AS

# Each with the dtype that holds its bits.
LACKED_BY_NUMPY = {
    getattr(torch, name): getattr(torch, bits)
    for name, bits in STORED_AS.items()
    if hasattr(torch, name)
}


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of a tensor in a dtype that NumPy has."""
    return tensor.view(LACKED_BY_NUMPY[tensor.dtype]) if tensor.dtype in LACKED_BY_NUMPY else tensor
