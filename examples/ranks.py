"""Joining torchrun's process group, or a group of one when the script was started without it."""

from __future__ import annotations

import os

import torch
import torch.distributed as dist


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
