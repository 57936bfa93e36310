import json
import sys
from pathlib import Path

import numpy as np
import pytest
from support import ids, numbered, plain, shards, write
from torch.utils.data import DataLoader

from tfbridge import CorruptRecordError, Loader
from tfbridge.records.sources import slow_storage
from tfbridge.records.sources.sequential import Cursor
from tfbridge.storage import mounts
from tfbridge.storage.compression import Inflater

SIZES = 13, 0, 30, 7, 21, 9


def streamed(paths, **options):
    return shards(paths, **{"shuffle": "stream", "shuffle_window": 12, "batch_size": 4, **options})


@pytest.fixture(params=[None, "gzip"])
def data(request, tmp_path):
    return numbered(tmp_path / "data", *SIZES, compression=request.param)


def test_ranks_take_equal_steps_and_new_records_each_epoch(data):
    ranks, epochs = [streamed(data, rank=r, world_size=3, remainder="mask") for r in range(3)], []
    for epoch in range(2):
        for dataset in ranks:
            dataset.set_epoch(epoch)
        batches = list(map(list, ranks))
        assert list(map(len, batches)) == list(map(len, ranks)) == [7] * 3
        epochs.append(
            [
                {n for b, valid in rank_batches for n in b["id"][valid].tolist()}
                for rank_batches in batches
            ]
        )
        assert sum(map(len, epochs[-1])) == len(set().union(*epochs[-1])) == 80
    assert epochs[0][0] != epochs[1][0]


def test_workers_threads_and_the_cache_change_nothing(data, monkeypatch):
    expected = plain(streamed(data, num_threads=1))
    assert plain(DataLoader(streamed(data, num_threads=3), None, num_workers=3)) == expected
    assert ids(streamed(data, batch_size=None)) == [n for batch in expected for n in batch["id"]]
    cached = streamed(data, cache=10_000)
    assert plain(cached) == expected
    monkeypatch.delattr(Cursor, "read")
    cached.set_epoch(0)
    assert plain(cached) == expected


@pytest.mark.parametrize("shuffle", [False, True, "stream"])
def test_compressed_shards_equal_their_twins_and_are_inflated_once(tmp_path, shuffle, monkeypatch):
    options = {"shuffle": shuffle, "shuffle_window": 12 if shuffle == "stream" else None}
    twin = Loader(streamed(numbered(tmp_path / "plain", *SIZES), **options))
    packed = Loader(streamed(numbered(tmp_path / "packed", *SIZES, compression="zlib"), **options))
    expected, opened, start = plain(twin), [], Inflater.__init__
    monkeypatch.setattr(Inflater, "__init__", lambda *a, **k: opened.append(1) or start(*a, **k))
    assert plain(packed) == expected and len(opened) == 5
    twin.set_epoch(0)
    for step, _ in enumerate(twin, 1):
        packed.load_state_dict(json.loads(json.dumps(twin.state_dict())))
        assert step == len(expected) or plain(packed) == expected[step:]


def test_resuming_on_4_then_2_then_8_ranks(data):
    seen, state = [], None
    for world_size, batch_size, steps in (4, 2, 3), (2, 5, 2), (8, 1, None):
        options = {"world_size": world_size, "batch_size": batch_size, "remainder": "uneven"}
        loaders = [Loader(streamed(data, rank=rank, **options)) for rank in range(world_size)]
        for loader in loaders:
            if state:
                loader.load_state_dict(state)
            seen += ids(batch for _, batch in zip(range(steps or 99), loader))
        state = json.loads(json.dumps(loaders[0].state_dict()))
        assert all(loader.state_dict() == state for loader in loaders)
    assert sorted(seen) == list(range(80))


def test_states_that_mean_another_order_are_refused(data):
    loader = Loader(streamed(data))
    next(iter(loader))
    state = loader.state_dict()
    for other, message in (
        (streamed(data, shuffle_window=13), "shuffle_window=12"),
        (shards(data, batch_size=4), "'stream'"),
    ):
        with pytest.raises(ValueError, match=message):
            Loader(other).load_state_dict(state)
    for divisions in None, [], [[0, 3]], [[1, 1]], [[0, 0]], [[0, 1], [8, 1]]:
        with pytest.raises(ValueError, match="damaged: divisions"):
            loader.load_state_dict({**state, "divisions": divisions})


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="counts bytes through /proc")
@pytest.mark.parametrize(
    ("shuffle", "compression"), [(False, None), (True, None), ("stream", None), ("stream", "gzip")]
)
def test_each_of_8_ranks_reads_about_its_share(tmp_path, shuffle, compression):
    rng = np.random.default_rng(0)
    for shard in range(67):
        write(tmp_path / f"part-{shard}", (rng.bytes(100_000) for _ in range(10)), compression)
    options = {"shuffle": shuffle, "batch_size": 4, "world_size": 8, "backend": "python"}
    shards(tmp_path, "raw")

    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    for rank in range(8):
        before = bytes_read()
        assert sum(map(len, shards(tmp_path, "raw", rank=rank, **options))) == 84
        assert 0.99 < (bytes_read() - before) / (67e6 / 8) < 1.3


@pytest.mark.parametrize("shuffle", [False, True, "stream"])
@pytest.mark.parametrize("change", ["replaced", "rewritten", "shortened", "removed"])
def test_a_shard_that_changes_mid_epoch_is_an_error(tmp_path, shuffle, change):
    path = write(tmp_path / "f", ({"id": n} for n in range(50)))
    other = write(tmp_path / "g", ({"id": n} for n in range(50, 100)))
    window = 2 if shuffle == "stream" else None
    batches = iter(
        streamed(path, shuffle=shuffle, shuffle_window=window, batch_size=1, num_threads=1)
    )
    seen = ids([next(batches)])
    if change in ("replaced", "removed"):
        other.replace(path) if change == "replaced" else path.unlink()
    else:
        path.write_bytes(other.read_bytes()[: 99 if change == "shortened" else None])
    with pytest.raises(CorruptRecordError, match="f has changed"):
        seen.extend(number for batch in batches for number in ids([batch]))
    assert max(seen) < 50


def test_the_global_shuffle_warns_of_a_network_mount_that_exceeds_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(slow_storage, "total_memory", lambda: 10)
    monkeypatch.setattr(mounts, "_NETWORKS", ("",))
    with pytest.warns(UserWarning, match=r'round trip\. shuffle="stream"'):
        shards(numbered(tmp_path, 5), shuffle=True)
