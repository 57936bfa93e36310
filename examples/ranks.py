"""Joining torchrun's process group, or a group of one when the script was started without it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist

# Optimizers, DDP and timm import this. Imported once a group exists, it holds that group for good,
# and Gloo's threads then outlive Python, which can abort the process as it exits.
import torch.distributed.nn

from tfbridge import TFBridgeError


@contextlib.contextmanager
def among_ranks() -> Iterator[torch.device]:
    """Membership of the group, with this rank's device. tfbridge's errors end it in one line."""
    device = join_ranks()
    try:
        yield device
        # Held to the end: torch 2.1 can hang if Gloo's own thread frees the last tensors.
        barrier = dist.barrier(async_op=True)
        barrier.wait()
    except TFBridgeError as error:
        raise SystemExit(f"error: {error}") from None
    finally:
        dist.destroy_process_group()


def join_ranks() -> torch.device:
    if "RANK" not in os.environ:  # Started without torchrun.
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
        alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    else:
        alone = {}
    # NCCL refuses ranks that share a GPU.
    if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        dist.init_process_group("gloo", **alone)
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", **alone)
    return device


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)
