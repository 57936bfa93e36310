"""A host decompresses a globally shuffled dataset once."""

import errno
import gc
import os
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import fork_code, ids, numbered, plain, run_code, shards, write
from torch.utils.data import DataLoader

from tfbridge import CorruptRecordError
from tfbridge.host.shared_memory import SharedFile
from tfbridge.records.format.shard import Shard

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="other processes are found in /proc")


def test_workers_and_epochs_share_it(tmp_path, monkeypatch):
    for name, compression in ("packed", "gzip"), ("plain", None):
        numbered(tmp_path / name, 9, 0, 14, 7, compression=compression)
        write(tmp_path / name / "part-1", [{"id": 30}])  # A plain one among them.
    log, inflate_into = tmp_path / "log", Shard.inflate_into

    def logged(shard, *arguments):
        with open(log, "a") as file:
            print(shard.path.name, file=file)
        return inflate_into(shard, *arguments)

    monkeypatch.setattr(Shard, "inflate_into", logged)
    datasets = [shards(tmp_path / name, shuffle=True, batch_size=4) for name in ("packed", "plain")]
    for epoch in range(2):
        for dataset in datasets:
            dataset.set_epoch(epoch)
        loader = DataLoader(datasets[0], None, num_workers=2, multiprocessing_context="fork")
        assert plain(loader) == plain(datasets[1])
    assert Counter(log.read_text().split()) == {"part-0": 1, "part-2": 1, "part-3": 1}


@pytest.mark.slow
@on_linux
def test_ranks_share_it_and_one_that_is_killed_half_way_does_no_harm(tmp_path):
    data = numbered(tmp_path / "data", *[10] * 6, compression="gzip")
    code = """
        import os, sys
        from support import fork_code, ids, shards
        from tfbridge.records.format.shard import Shard

        def logged(shard, spool, *arguments, real=Shard.inflate_into):
            if sys.argv[2] == "killed":
                spool.write(b"half")
                os.kill(os.getpid(), 9)
            os.write(2, b"inflating\\n")
            return real(shard, spool, *arguments)

        Shard.inflate_into = logged
        options = {"rank": int(sys.argv[2] == "1"), "world_size": 2, "backend": "python"}
        print(*ids(shards(sys.argv[1], shuffle=True, batch_size=5, **options)))
    """
    held = shards(data, shuffle=True)
    assert fork_code(code, data, "killed", check=False).returncode == -9
    with ThreadPoolExecutor(2) as pool:
        ranks = list(pool.map(lambda rank: run_code(code, data, rank), range(2)))
    assert sorted(int(n) for rank in ranks for n in rank.stdout.split()) == list(range(60))
    assert sum(rank.stderr.count("inflating") for rank in ranks) == 6
    assert sorted(ids(held)) == list(range(60))


def test_a_shard_that_is_replaced_between_epochs_is_still_an_error(tmp_path):
    dataset = shards(numbered(tmp_path, 5, 5, compression="gzip"), shuffle=True)
    list(dataset)
    dataset.set_epoch(1)
    write(tmp_path / "part-1", ({"id": n} for n in range(20, 25)), "gzip")
    with pytest.raises(CorruptRecordError, match="part-1 has changed"):
        list(dataset)
    assert sorted(ids(shards(tmp_path, shuffle=True))) == [*range(5), *range(20, 25)]


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("step", ["_new_file", "write"])
def test_a_full_tmpdir_is_not_damage(tmp_path, monkeypatch, on_error, step):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(SharedFile, step, full)
        dataset = shards(numbered(tmp_path, 5, compression="gzip"), shuffle=True, on_error=on_error)
        with pytest.raises(OSError, match=r"No space left.*TMPDIR"):
            list(dataset)
    dataset.set_epoch(1)
    assert sorted(ids(dataset)) == list(range(5))


@on_linux
def test_spawned_workers_fill_it_for_the_main_process(tmp_path, monkeypatch):
    data = numbered(tmp_path, 6, 6, compression="gzip")
    dataset = shards(data, shuffle=True, batch_size=4, backend="python")
    loader = DataLoader(dataset, None, num_workers=1, multiprocessing_context="spawn")
    assert sorted(ids(loader)) == list(range(12))
    monkeypatch.delattr(Shard, "inflate_into")
    dataset.set_epoch(1)
    assert sorted(ids(dataset)) == list(range(12))


@on_linux
def test_it_ends_with_the_dataset(tmp_path):
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    list(dataset := shards(numbered(tmp_path, 5, compression="gzip"), shuffle=True))
    assert len(os.listdir("/proc/self/fd")) > before
    del dataset
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) == before
