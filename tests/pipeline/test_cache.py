import gc
import os
import sys
import tempfile

import pytest
import torch
from prepared import features_dict, image, prepare, sequence, tensor
from support import (
    encoded,
    fork_code,
    ids,
    numbered,
    picture,
    plain,
    shards,
    torchrun,
    write,
)
from torch.utils.data import DataLoader

import tfbridge
from tfbridge import CorruptRecordError, FixedLen, ImageNet, Tokens, VarLen
from tfbridge.features import cache as cache_module
from tfbridge.pipeline.wrappers import cache_budget
from tfbridge.records.sources.fetch import Fetcher

SPECS = {
    "id": FixedLen((), "int64"),
    "pair": FixedLen((2,), "bytes"),
    "words": VarLen("bytes"),
    "input_ids": VarLen("int64"),
}
DECLARED = {
    "id": tensor("uint8"),
    "image/encoded": image(-1, -1, 3),
    "steps": sequence(features_dict(view=image(-1, -1, 1)), "Dataset"),
}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="sharing needs /proc")


def records():
    for n in range(24):
        yield {
            "id": n,
            "pair": [b"\0" * (n % 3), b"x"],
            "words": [b"w" * k for k in range(n % 4)],
            "input_ids": list(range(n % 5 + 1)),
            "image/encoded": encoded(picture(20 + n, 30, n), "PNG" if n % 4 else "JPEG"),
            "image/class/label": n + 1,
            **{f"image/object/bbox/{s}": [n / 50] * (n % 2) for s in ("ymin", "xmin")},
            **{f"image/object/bbox/{s}": [0.9] * (n % 2) for s in ("ymax", "xmax")},
            "steps/view": [encoded(picture(3 + k, 4, n), "PNG") for k in range(n % 3)],
        }


def noisy(example):
    """Writes to what it is given, which must not reach the cache."""
    example["image/encoded"] += torch.randint(1, 9, (), dtype=torch.uint8)
    return example["image/encoded"][:9]


KINDS = {
    "raw": {"features": "raw"},
    "all keys": {"features": None},
    "specs": {"features": SPECS},
    "tokens": {"features": None, "transform": Tokens(8)},
    "training": {"features": None, "transform": ImageNet(train=True, size=16)},
    "evaluation": {"features": None, "transform": ImageNet(size=16)},
    "tfds": {},
    "tfds, augmented in place": {"transform": noisy},
}


@pytest.fixture(params=KINDS)
def opened(request, tmp_path):
    directory = prepare(tmp_path / "1.0.0", DECLARED, {"train": [list(records())]})
    options = {"shuffle": True, **KINDS[request.param]}
    if "tfds" in request.param:
        return lambda **more: tfbridge.TFDSDataset(
            directory, as_supervised=False, **options, **more
        )
    return lambda **more: shards(directory / "toy-*", **options, **more)


def epoch(dataset, number):
    dataset.set_epoch(number)
    return plain(dataset)


def never(*_):
    raise AssertionError("a record was read")


@pytest.mark.parametrize("batch_size", [None, 5])
def test_later_epochs_read_nothing_and_change_nothing(opened, batch_size, monkeypatch):
    expected = [epoch(opened(cache=None, batch_size=batch_size), number) for number in range(3)]
    dataset = opened(cache=1 << 20, batch_size=batch_size)
    assert epoch(dataset, 0) == expected[0]
    monkeypatch.setattr(Fetcher, "fetch", never)
    assert [epoch(dataset, 1), epoch(dataset, 2)] == expected[1:]


def test_a_limit_is_kept_and_changes_nothing(opened):
    whole = opened(cache=1 << 20, batch_size=5)
    expected = [epoch(whole, number) for number in range(3)]
    for limit in 1, 100, whole.cached_bytes // 2:
        dataset = opened(cache=limit, batch_size=5)
        assert [epoch(dataset, number) for number in range(3)] == expected
        assert dataset.cached_bytes <= limit
    assert dataset.cached_bytes > limit * 0.7


def test_an_error_among_cached_records_names_its_own(tmp_path):
    path = write(tmp_path / "f", [{"id": 0}, {"id": 1}, {"id": 2}, {"id": [3, 3]}])
    first = shards(path, cache=1000, batch_size=2, rank=0, world_size=2)
    assert ids(first) == [0, 1]
    with pytest.raises(tfbridge.FeatureError, match="record 3 at"):
        list(shards(path, cache=1000, batch_size=4))


def test_other_data_or_features_get_a_cache_of_their_own(tmp_path):
    path = write(tmp_path / "f", [{"id": 1, "other": 2}])
    kept = shards(path, cache=1000)
    assert ids(kept) == [1]
    assert plain(shards(path, {"other": FixedLen((), "int64")}, cache=1000)) == [{"other": 2}]
    assert ids(shards(write(path, [{"id": 3, "other": 2}]), cache=1000)) == [3]


def test_damage_is_never_cached(tmp_path):
    path = numbered(tmp_path, 3) / "part-0"
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    dataset = shards(path, cache=1000)
    for _ in range(2):
        with pytest.raises(CorruptRecordError, match="record 2"):
            list(dataset)


def test_auto_caches_all_or_nothing(opened, monkeypatch):
    dataset = opened(cache="auto")
    list(dataset)
    assert dataset.cached_bytes > 0
    monkeypatch.setattr(cache_budget, "total_memory", lambda: dataset.cached_bytes)
    assert opened(cache="auto").cached_bytes == 0


def test_auto_stops_growing_when_memory_is_short(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_module, "_HEADROOM_CHECK_BITS", 1)
    monkeypatch.setattr(cache_module, "free_memory", lambda: 0)
    dataset = shards(numbered(tmp_path, 5), cache="auto")
    assert ids(dataset) == list(range(5))
    monkeypatch.setattr(Fetcher, "fetch", never)
    with pytest.raises(AssertionError, match="was read"):
        list(dataset)


@pytest.mark.slow
@on_linux
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_what_workers_cached_outlives_them(tmp_path, context):
    dataset = shards(numbered(tmp_path, 40), cache=10_000, batch_size=4)
    loader = DataLoader(dataset, None, num_workers=2, multiprocessing_context=context)
    assert ids(loader) == list(range(40))
    (tmp_path / "part-0").unlink()
    assert ids(dataset) == list(range(40))


@pytest.mark.slow
@on_linux
def test_ranks_read_what_the_others_cached(tmp_path):
    (script := tmp_path / "job.py").write_text(
        """
import os, sys
import torch.distributed as dist
from support import end_process_group, ids, shards

dist.init_process_group("gloo")
dataset = shards(sys.argv[1], cache=10_000, batch_size=5, shuffle=True)
first = ids(dataset)
dist.barrier()
if dist.get_rank() == 0:
    os.unlink(sys.argv[1])
dist.barrier()
dataset.set_epoch(1)
second = [None, None]
dist.all_gather_object(second, ids(dataset))
assert sorted(second[0] + second[1]) == list(range(100))
assert set(second[dist.get_rank()]) - set(first)
end_process_group()
"""
    )
    torchrun(2, script, numbered(tmp_path, 100) / "part-0")
    assert not (tmp_path / "part-0").exists()


@pytest.mark.slow
@on_linux
def test_nothing_outlives_its_last_holder(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    path = numbered(tmp_path, 5) / "part-0"
    code = """
        import os, sys
        from support import shards
        list(dataset := shards(sys.argv[1], cache=1000))
        os.kill(os.getpid(), 9)
    """
    assert fork_code(code, path, env={"TMPDIR": str(scratch)}, check=False).returncode == -9
    assert len(list(scratch.glob("tfbridge-*/*.*"))) == 1
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    gc.collect()
    descriptors = len(os.listdir("/proc/self/fd"))
    dataset = shards(path, cache=1000)
    empty = dataset.cached_bytes
    assert ids(dataset) == list(range(5)) and dataset.cached_bytes > empty
    del dataset
    gc.collect()
    assert list(scratch.glob("tfbridge-*/*.*")) == []
    assert len(os.listdir("/proc/self/fd")) <= descriptors
