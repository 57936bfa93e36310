"""Refusing wrappers that would silently reshape or lose the data.

A dataset is not told how it is loaded, so these look for the wrapper on the call stack.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType

from torch.utils.data import ChainDataset

from tfbridge.errors import ArgumentError


def refuse_batching_again(dataset: object) -> None:
    """Raise if the caller is a DataLoader that is about to stack this dataset's batches.

    A marked batch type could not cover what a `collate_fn` returns, and would leak into user code.
    """
    for frame in _callers():
        fetcher = frame.f_locals.get("self") if frame.f_code.co_name == "fetch" else None
        if getattr(fetcher, "auto_collation", False):
            source = getattr(fetcher, "dataset", None)
            members = source.datasets if isinstance(source, ChainDataset) else [source]
            if any(member is dataset for member in members):
                raise ArgumentError(
                    "this TFRecordShards has batch_size set and yields whole batches, which the "
                    "DataLoader would batch again. Use DataLoader(dataset, batch_size=None)."
                )


def is_called_by_accelerate() -> bool:
    return any(frame.f_globals.get("__name__") == "accelerate.data_loader" for frame in _callers())


def refuse_sharding_again(world_size: int) -> None:
    if world_size > 1 and is_called_by_accelerate():
        raise ArgumentError(
            f"accelerate's prepare() would divide this rank's share among the {world_size} ranks "
            "again, and lose the rest of the data. In place of the DataLoader, use "
            "tfbridge.Loader(dataset, device=accelerator.device), with batch_size on the dataset."
        )


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)  # Not this frame, which would refer to itself.
    while frame is not None:
        yield frame
        frame = frame.f_back
