"""Refusing wrappers that would silently reshape or lose the data.

A dataset is not told how it is loaded, so these look for the wrapper on the call stack.
"""

from __future__ import annotations

from torch.utils.data import ChainDataset

from tfbridge.errors import ArgumentError
from tfbridge.host import upstream


def refuse_batching_again(dataset: object) -> None:
    """Raise if the caller is a DataLoader that is about to stack this dataset's batches.

    A marked batch type could not cover what a `collate_fn` returns, and would leak into user code.
    """
    for source in upstream.datasets_being_batched():
        members = source.datasets if isinstance(source, ChainDataset) else [source]
        if any(member is dataset for member in members):
            raise ArgumentError(
                "this TFRecordShards has batch_size set and yields whole batches, which the "
                "DataLoader would batch again. Use DataLoader(dataset, batch_size=None)."
            )


def refuse_sharding_again(world_size: int) -> None:
    if world_size > 1 and upstream.is_called_by_accelerate():
        raise ArgumentError(
            f"accelerate's prepare() would divide this rank's share among the {world_size} ranks "
            "again, and lose the rest of the data. In place of the DataLoader, use "
            "tfbridge.Loader(dataset, device=accelerator.device), with batch_size on the dataset."
        )
