"""A job of 2 ranks that tries ways to agree and to differ, and writes each rank's errors."""

import functools
import json
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from support import end_process_group, ids, shards
from torch.utils.data import DataLoader

from tfbridge import Loader, Mix, TFBridgeError

DATA, OUTPUT = map(Path, sys.argv[1:])
FORMS = {
    "Loader": Loader,
    "DataLoader": lambda dataset: DataLoader(dataset, None),
    "workers": lambda dataset: DataLoader(dataset, None, num_workers=1),
    "persistent": lambda dataset: DataLoader(dataset, None, num_workers=1, persistent_workers=True),
}


def new(paths=DATA / "part-0", **options):
    return shards(paths, **{"batch_size": 2, "shuffle": True, **options})


def train(loader):
    """Take steps that a collective joins, until any rank meets an error. Return this rank's."""
    for _ in range(2):
        batches, error = iter(loader), None
        for _ in range(12):
            try:
                next(batches)
            except TFBridgeError as raised:
                error = str(raised).splitlines()[-1]
                traceback.clear_frames(raised.__traceback__)  # Or workers take 5 s to end.
            dist.all_reduce(failures := torch.tensor(int(error is not None)))
            if failures:
                return error
    return None


def other_epochs(form, rank):
    dataset = new()
    dataset.set_epoch(rank)
    return train(form(dataset))


def extra_pass(form, rank, shuffle=True, sets_epoch=False):
    loader = form(new(shuffle=shuffle))
    if rank == 0:
        list(loader)
    if sets_epoch:
        loader.dataset.set_epoch(4)
    return train(loader)


def one_peeks(form, rank):
    if rank == 0:  # A dataset of its own must not be taken for the next one.
        next(iter(form(new(DATA / "part-1", seed=9))))
    loader = form(new())
    if rank == 0:
        next(iter(loader))
    return train(loader)


def one_resumes(rank):
    loader = Loader(new())
    if rank == 0:
        loader.load_state_dict({**loader.state_dict(), "position": 8})
    return train(loader)


def unjoined(rank):
    dataset = new()
    for _ in range(1 + 2 * rank):
        list(dataset)


def meshes(rank):
    from torch.distributed.device_mesh import init_device_mesh

    found = {}
    for shape in (2, 1), (1, 2):
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
        mix = Mix([shards(DATA / "part-0", group=mesh["dp"])], [1], batch_size=2)
        found[f"dp={shape[0]}"] = ids(mix)
    try:
        new(group=mesh)
    except TFBridgeError as error:
        found["whole"] = str(error)
    return found


CASES = {
    "seed": lambda form, rank: train(form(new(seed=42 + rank))),
    "epoch": other_epochs,
    "extra pass": extra_pass,
    "extra pass, then set_epoch": functools.partial(extra_pass, sets_epoch=True),
    "extra pass, unshuffled": functools.partial(extra_pass, shuffle=False),
    "one peeks": one_peeks,
}
OTHERS = {
    "data": lambda rank: train(new(DATA / f"part-{rank}")),
    "batch size": lambda rank: train(new(batch_size=2 + rank)),
    "loader's batch size": lambda rank: train(DataLoader(new(batch_size=None), 2 + rank)),
    "selection": lambda rank: train(new().select(range(rank, 100 + rank))),
    "seed, with numbers": lambda rank: train(new(seed=rank, rank=rank, world_size=2)),
    "position": one_resumes,
    "seed, unshuffled": lambda rank: train(new(seed=rank, shuffle=False)),
    "data of its own": lambda rank: train(new(DATA / f"part-{rank}", rank=0, world_size=1)),
    "unjoined": unjoined,
}

if __name__ == "__main__":
    torch.multiprocessing.set_start_method("fork")
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    results = {
        f"{case} {name}": run(form, rank)
        for case, run in CASES.items()
        for name, form in FORMS.items()
    }
    results.update({case: run(rank) for case, run in OTHERS.items()})
    if hasattr(dist, "device_mesh"):
        results["meshes"] = meshes(rank)
    (OUTPUT / f"rank-{rank}").write_text(json.dumps(results))
    end_process_group()
