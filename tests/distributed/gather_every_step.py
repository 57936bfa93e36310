"""A torchrun job with a collective at every step, which fails if the ranks' steps differ."""

import datetime
import json
import os
import sys
from pathlib import Path

import torch.distributed as dist
from support import end_process_group, shards
from torch.utils.data import DataLoader


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def steps_of(loader):
    steps = []
    for batch in loader:
        numbers = batch["id"] if isinstance(batch, dict) else batch[0]["id"][batch[1]]
        steps.append(gathered(numbers.tolist()))
    assert gathered("end") == ["end"] * dist.get_world_size()
    return steps


def main(data, output):
    early = shards(data, batch_size=8, shuffle=True)
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    # As under mp.spawn, only the process group knows the rank now.
    del os.environ["RANK"], os.environ["WORLD_SIZE"]

    cases = {}
    for method in "fork", "spawn":
        early.set_epoch(0)
        loader = DataLoader(early, None, num_workers=1, multiprocessing_context=method)
        cases[f"early {method}"] = steps_of(loader)
    for remainder in "repeat", "drop", "mask":
        fast = shards(data, batch_size=8, shuffle=True, remainder=remainder)
        cases[f"fast {remainder}"] = steps_of(DataLoader(fast, None))
        familiar = shards(data, shuffle=True, remainder=remainder)
        cases[f"familiar {remainder}"] = steps_of(DataLoader(familiar, 8, num_workers=2))
    groups = [dist.new_group([rank]) for rank in range(dist.get_world_size())]
    within_group = shards(data, batch_size=200, group=groups[dist.get_rank()])
    cases["own group"] = steps_of(DataLoader(within_group, None, num_workers=1))

    if dist.get_rank() == 0:
        Path(output).write_text(json.dumps(cases))
    end_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
