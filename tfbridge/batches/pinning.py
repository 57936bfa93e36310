"""Copying a tensor into pinned memory, from which a GPU fetches it without holding up the host."""

from __future__ import annotations

import torch


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    """Return a CPU tensor's values in pinned memory, with its class and its order of axes."""
    # pin_memory() keeps the strides. So it fails on an expanded tensor, and for a crop or a column
    # it pins all that lies between the values.
    compact = tensor if _fills_its_span(tensor) else tensor.clone()
    result = compact.pin_memory()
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
