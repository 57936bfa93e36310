"""Jobs whose ranks write shards, and checks of what they leave. As a script, it is such a rank.

Each writes what happened to it to RESULTS/RANK, as JSON.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import end_process_group, stored_ids, torchrun

import tfbridge
from tfbridge import ShardedWriter, TFBridgeError
from tfbridge.storage import staging

OLD_IDS = [1000, 1001, 1002, 1003]
COUNTS = [7, 0, 12]  # Of each rank's records.
NEW_IDS = [100 * rank + number for rank, count in enumerate(COUNTS) for number in range(count)]
# Which rank is killed when, and which set must then be there.
KILLS = [
    (2, "opening", "old"),
    (2, "writing", "old"),
    (0, "writing", "old"),
    (2, "delivering", "old"),
    (0, "delivered", "old"),
    (2, "publishing", "new"),
    (0, "publishing", "broken"),
]


def run_job(results, task, *arguments, **options):
    """Run a function of this module on three ranks, and return what each returned."""
    results.mkdir(exist_ok=True)
    finished = torchrun(3, __file__, results, task, *arguments, **options)
    if finished.returncode:
        return None
    return [json.loads((results / str(rank)).read_text()) for rank in range(3)]


def check_sets(results, root):
    """Check that each way to write one set has every record once. Return the sets' paths."""
    outcomes = run_job(results, "write_sets", root)
    assert outcomes[0] == outcomes[1] == outcomes[2]
    sets = outcomes[0]
    for name, paths in sets.items():
        assert sorted(stored_ids(f"{root}/{name}")) == ([] if name == "empty" else NEW_IDS)
        count = len(paths)
        assert paths == [f"{root}/{name}/x-{n:05d}-of-{count:05d}" for n in range(count)]
    assert stored_ids(sets["sized"]) == NEW_IDS
    assert {name: len(paths) for name, paths in sets.items()} == {
        "sized": 7,
        "dealt": 4,
        "merged": 2,
        "empty": 1,
    }
    return sets


def check_kill(results, root, victim, moment, expected):
    with ShardedWriter(f"{root}/x", num_shards=2) as writer:
        writer.write_batch({"id": OLD_IDS})
    assert run_job(results, "write_until_killed", root, victim, moment, check=False) is None
    assert (results / "killed").exists()
    if expected == "broken":
        for open_set in tfbridge.TFRecordShards, stored_ids:
            with pytest.raises(TFBridgeError):
                open_set(str(root))
        assert sorted(stored_ids(f"{root}/x@2")) == OLD_IDS
    else:
        assert sorted(stored_ids(str(root))) == {"old": OLD_IDS, "new": NEW_IDS}[expected]


def write_own_records(prefix, while_writing=lambda: None, group=None, **options):
    rank = dist.get_rank()
    with ShardedWriter(prefix, group=group or dist.group.WORLD, **options) as writer:
        for ids in (100 * rank + torch.arange(COUNTS[rank])).split(5):
            writer.write_batch({"id": ids})
            while_writing()
    assert writer.num_records == COUNTS[rank]
    return writer.paths


def outcome_of(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def write_sets(root):
    write_own_records(f"{root}/sized/x", num_shards=9)
    with ShardedWriter(f"{root}/empty/x", max_shard_bytes=100, group=dist.group.WORLD) as empty:
        pass
    return {
        "sized": write_own_records(f"{root}/sized/x", max_shard_bytes=100, overwrite=True),
        "dealt": write_own_records(f"{root}/dealt/x", num_shards=4, compression="gzip"),
        "merged": write_own_records(f"{root}/merged/x", num_shards=2, compression="zlib"),
        "empty": empty.paths,
    }


def write_until_killed(root, victim, moment):
    results = Path(sys.argv[1])
    pids = [None] * 3
    dist.all_gather_object(pids, os.getpid())

    def reach(now, rank=victim):
        if now == moment and dist.get_rank() == int(rank):
            (results / "killed").touch()
            os.kill(pids[int(victim)], signal.SIGKILL)
            time.sleep(2)  # In which torchrun notices, and tells this rank to stop.

    def place_one_by_one(place):
        def placing(output, moves):
            for source, path in moves:
                place(output, [(source, path)])
                if path.name.startswith("rank-"):
                    reach("delivering")
                elif path.name.startswith("x-00001"):
                    reach("publishing", rank=0)
            if moves and moves[0][1].name.endswith("-0"):
                reach("delivered")

        return placing

    for output_class in staging.OutputSet, staging._UploadedSet:
        output_class._place = place_one_by_one(output_class._place)
    reach("opening")
    write_own_records(f"{root}/x", lambda: reach("writing"), max_shard_bytes=100, overwrite=True)


def write_with_mistakes(root):
    """Return each mistake's outcome. A barrier after each shows that the group is still in step."""
    rank = dist.get_rank()

    def fail_on(failing_rank):
        if rank == failing_rank:
            raise KeyError("no such column")

    def change_type():
        with ShardedWriter(f"{root}/types/x", num_shards=3, group=dist.group.WORLD) as writer:
            writer.write({"score": 0.5 if rank == 2 else 1})

    def write_on_own_disk():
        find_inbox = staging.OutputSet.find_inbox
        if rank == 2:
            staging.OutputSet.find_inbox = lambda output, _: find_inbox(output, "elsewhere")
        try:
            return write_own_records(f"{root}/unshared/x", num_shards=3)
        finally:
            staging.OutputSet.find_inbox = find_inbox

    def write_in_turn(write):
        for turn in range(3):
            if turn == rank:
                outcome = outcome_of(write)
            dist.barrier()
        return outcome

    def write_alone(prefix):
        with ShardedWriter(prefix, num_shards=1, overwrite=True) as writer:
            writer.write({"id": rank})

    def write_file():
        with tfbridge.RecordWriter(f"{root}/file") as writer:
            writer.write({"id": rank})

    pair, single = dist.new_group([0, 2]), dist.new_group([1])
    old = f"{root}/old/x"
    replacing = {"max_shard_bytes": 100, "overwrite": True}
    rows = [{"id": rank}]
    episodes = [{"steps": {"id": [rank]}}]
    mistakes = {
        "a follower fails": lambda: write_own_records(old, lambda: fail_on(2), **replacing),
        "the leader fails": lambda: write_own_records(old, lambda: fail_on(0), **replacing),
        "it exists": lambda: write_own_records(old, num_shards=3),
        "other prefixes": lambda: write_own_records(f"{root}/own-{rank}/x", num_shards=3),
        "other types": change_type,
        "other disks": write_on_own_disk,
        "subgroups": lambda: write_own_records(
            f"{root}/group-{rank % 2}/x", group=[pair, single][rank % 2], num_shards=1
        ),
        "local": lambda: write_own_records(f"{root}/local/x", group="local", num_shards=3),
        "no group": lambda: write_in_turn(lambda: write_alone(f"{root}/alone/x")),
        "one file": lambda: write_in_turn(write_file),
        "write_records": lambda: write_in_turn(
            lambda: tfbridge.write_records(rows, f"{root}/rows/x", overwrite=True)["records"]
        ),
        "write_episodes": lambda: write_in_turn(
            lambda: tfbridge.write_episodes(episodes, f"{root}/robot", overwrite=True)["steps"]
        ),
        "own names": lambda: write_alone(f"{root}/names/rank{rank}"),
        "rank 0 twice": lambda: rank or [write_alone(f"{root}/twice/x") for _ in range(2)],
        "a copy": lambda: (
            rank
            or tfbridge.write_records(tfbridge.TFRecordShards(f"{root}/old"), f"{root}/copy/x")[
                "records"
            ]
        ),
    }
    outcomes = {}
    for name, mistake in mistakes.items():
        outcomes[name] = outcome_of(mistake)
        dist.barrier()
    return outcomes


if __name__ == "__main__":
    dist.init_process_group("gloo")
    outcome = globals()[sys.argv[2]](*sys.argv[3:])
    Path(sys.argv[1], os.environ["RANK"]).write_text(json.dumps(outcome))
    end_process_group()
