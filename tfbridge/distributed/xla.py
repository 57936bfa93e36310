"""The ranks of `torch_xla.launch` and `xmp.spawn`, which only torch_xla's runtime knows.

Querying that runtime starts it, and it then takes the devices. So only a process that owns them may
query it.
"""

from __future__ import annotations

import multiprocessing
import os
import sys
from types import ModuleType

import torch.distributed as dist
from torch.utils.data import get_worker_info

from tfbridge.distributed.launchers import Rank
from tfbridge.errors import ArgumentError

_ADVICE = (
    "Create the dataset in the function that torch_xla launches, with rank=xr.global_ordinal() and "
    "world_size=xr.world_size(), where xr is torch_xla.runtime."
)


def spawned_rank() -> Rank | None:
    """Return the rank if torch_xla spawned this process. Raise if it cannot be known here."""
    if not _is_spawned():
        return None
    runtime = _runtime()
    if runtime is None:
        raise ArgumentError(
            "torch_xla started this job, and this process cannot ask it which records are its own. "
            + _ADVICE
        )
    num_devices = runtime.addressable_device_count()
    if num_devices > 1:
        # Any other thread, such as MpDeviceLoader's, is told the rank of the first device.
        raise ArgumentError(
            f"torch_xla runs {num_devices} ranks as threads of this process, so a dataset cannot "
            f"tell which of them reads it. {_ADVICE}"
        )
    return Rank(runtime.global_ordinal(), runtime.world_size(), "torch_xla")


def local_rank() -> Rank | None:
    """Return the rank among those of this host, if torch_xla spawned this process."""
    if not _is_spawned():
        return None
    runtime = _runtime()
    if runtime is None:
        return None
    return Rank(runtime.local_ordinal(), runtime.local_device_count(), "torch_xla's local rank")


def refuse_spmd() -> None:
    """Raise in an SPMD job of several processes, where the right rank depends on the sharding."""
    runtime = _runtime()
    if runtime and runtime.is_spmd() and runtime.process_count() > 1:
        raise ArgumentError(
            "torch_xla's SPMD mode does not say whether each process should read everything. If "
            "each loads the global batch, pass rank=0 and world_size=1. With minibatch=True, pass "
            "rank=xr.process_index() and world_size=xr.process_count()."
        )


def _is_spawned() -> bool:
    """Return whether torch_xla spawned this process as one of its ranks."""
    # A process that imports the main script on its way to being a worker has no parent yet.
    if "PJRT_LOCAL_PROCESS_RANK" not in os.environ or multiprocessing.parent_process() is None:
        return False
    # Under torchrun, torch_xla spawns nothing, and copies torchrun's variables to its own.
    num_processes = os.environ.get("PJRT_LOCAL_PROCESS_COUNT")
    if "TORCHELASTIC_RUN_ID" in os.environ and num_processes == os.environ.get("LOCAL_WORLD_SIZE"):
        return False
    runtime = _runtime()
    return not (runtime and runtime.is_spmd())


def _runtime() -> ModuleType | None:
    """Return torch_xla's runtime if imported, except in a worker that may not have it running."""
    is_inherited = dist.is_available() and dist.is_initialized()  # Only a fork keeps the group.
    if is_inherited or not get_worker_info():
        return sys.modules.get("torch_xla.runtime")
    return None
