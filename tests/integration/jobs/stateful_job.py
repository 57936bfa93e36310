"""Under torchrun: every rank resumes a StatefulDataLoader from rank 0's state."""

import json
import sys
from pathlib import Path

import torch.distributed as dist
from support import end_process_group, ids, shards
from torchdata.stateful_dataloader import StatefulDataLoader


def new_loader(data):
    dataset = shards(data, batch_size=4, shuffle=True)
    dataset.set_epoch(1)
    return StatefulDataLoader(dataset, None, num_workers=2)


def main(data, output):
    dist.init_process_group("gloo")
    first, second = new_loader(data), new_loader(data)
    steps = [ids([batch]) for _, batch in zip(range(3), first)]
    state = [first.state_dict()]
    dist.broadcast_object_list(state)
    second.load_state_dict(state[0])
    for batch in second:
        steps.append(ids([batch]))
        dist.barrier()
    (output / f"rank-{dist.get_rank()}").write_text(json.dumps(steps))
    end_process_group()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
