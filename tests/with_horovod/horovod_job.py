"""Two Horovod ranks with a collective at every step, which then swap ranks and shrink to one."""

import json
import sys
from pathlib import Path

import horovod.torch as hvd
from mpi4py import MPI  # It owns MPI, so that Horovod can be shut down and started again.
from support import ids, shards
from torch.utils.data import DataLoader

from tfbridge import Loader, ShardedWriter


def steps_of(loader, limit=None):
    steps = []
    for batch in loader:
        steps.append(ids([batch]))
        assert hvd.allgather_object(len(steps)) == [len(steps)] * hvd.size()
        if len(steps) == limit:
            break
    assert hvd.allgather_object("end") == ["end"] * hvd.size()
    return steps


def write_in_turn(prefix):
    """Return the error that this rank gets when it writes what another rank may have written."""
    message = None
    for turn in range(hvd.size()):
        if turn == hvd.rank():
            try:
                with ShardedWriter(prefix, num_shards=1, overwrite=True) as writer:
                    writer.write({"id": turn})
            except ValueError as error:
                message = str(error)
        hvd.allgather_object(turn)
    return message


def main(data, output):
    process = MPI.COMM_WORLD.rank
    dataset = shards(data, batch_size=4, shuffle=True)
    persistent = DataLoader(dataset, None, num_workers=2, persistent_workers=True)
    loader = Loader(shards(data, batch_size=4, shuffle=True))
    results = {"before init": dataset.rank_info}

    hvd.init()
    results["after init"] = dataset.rank_info
    results["local"] = shards(data, group="local").rank_info
    results["first"] = [steps_of(persistent), steps_of(loader)]
    results["writing"] = write_in_turn(output / "written" / "x")

    hvd.shutdown()
    hvd.init(MPI.COMM_WORLD.Split(0, -process))
    dataset.set_epoch(1)
    results["swapped"] = [steps_of(persistent), steps_of(loader)]

    results["before shrinking"] = steps_of(loader, 2)
    state = loader.state_dict()
    hvd.shutdown()
    hvd.init(MPI.COMM_WORLD.Split(process, 0))
    loader.load_state_dict(state)
    results["alone"] = steps_of(loader)
    hvd.shutdown()
    (output / f"process-{process}").write_text(json.dumps(results))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
