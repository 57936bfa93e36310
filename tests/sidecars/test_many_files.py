"""Datasets of very many small files, whose indexes are evident or are kept in bundles."""

import gzip
import os
import pickle
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ROOT, framed, ids, shards

import tfbridge
from tfbridge import CorruptRecordError, Loader
from tfbridge.records.format import index
from tfbridge.records.format.shard import Shard
from tfbridge.records.sources import offset_index
from tfbridge.sidecars import index_cache, stat_cache

FIXTURE = ROOT / "tests" / "fixtures" / "bundle-v1"
MANY = 20


@pytest.fixture(autouse=True)
def few_are_many(monkeypatch):
    monkeypatch.setattr(index_cache, "MANY_SHARDS", MANY)


@pytest.fixture
def scans(monkeypatch):
    scanned, scan = [], index.scan
    monkeypatch.setattr(index, "scan", lambda shard: scanned.append(shard.path.name) or scan(shard))
    return scanned


def files(directory, counts, pack=bytes):
    """Ids run on from file to file."""
    directory.mkdir(exist_ok=True)
    first = 0
    for number, count in enumerate(counts):
        frames = (framed({"id": n, "x": bytes(n % 3 * 3000)}) for n in range(first, first + count))
        (directory / f"s-{number}").write_bytes(pack(b"".join(frames)))
        first += count
    return directory


def stored(directory):
    """The bundles, and the indexes that have a file of their own."""
    names = [path.name for path in directory.rglob("*") if path.is_file()]
    return [n for n in names if n.startswith("bundle-")], [n for n in names if n[:7] != "bundle-"]


@pytest.mark.parametrize("backend", ["python", "numba"])
@pytest.mark.parametrize("shuffle", [False, True, "stream"])
def test_files_of_one_record_need_no_index(tmp_path, cache, scans, backend, shuffle):
    data = files(tmp_path / "data", [1] * MANY)
    dataset = shards(data, shuffle=shuffle, backend=backend, batch_size=3)
    assert sorted(ids(dataset)) == list(range(MANY))
    assert tfbridge.build_indexes(data)["records"] == MANY
    assert not scans and stored(cache) == ([], [])


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: data + b"\0", lambda data: b"\1" + data[1:]]
)
def test_damage_is_not_taken_for_one_record(tmp_path, damage):
    path = files(tmp_path / "data", [1] * MANY) / "s-7"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(CorruptRecordError, match="s-7"):
        shards(path.parent)
    found = ids(shards(path.parent, on_error="skip", remainder="uneven"))
    assert set(range(MANY)) - {7} <= set(found) and len(found) == len(set(found))
    with pytest.raises(CorruptRecordError, match="s-7"):
        shards(path.parent)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_each_file_is_scanned_once_however_it_is_named_later(tmp_path, cache, scans, pack):
    counts = [2, 0, 3, 1] * 100 + [300]
    data = files(tmp_path / "data", counts, pack)
    assert ids(shards(data, batch_size=64)) == list(range(900))
    bundles, separate = stored(cache)
    assert len(bundles) <= 256 and [name.split(".")[0] for name in separate] == ["s-400"]
    scans.clear()
    moved = shutil.move(data, tmp_path / "moved")
    dataset = shards(moved, batch_size=64, shuffle=True)
    assert sorted(ids(pickle.loads(pickle.dumps(dataset)))) == list(range(900))
    assert ids(shards([moved / "s-2", moved / "s-0"])) == [2, 3, 4, 0, 1]
    assert not scans
    (moved / "s-0").write_bytes(pack(framed({"id": 8}) * 3))
    assert ids(shards(moved, batch_size=64))[:4] == [8, 8, 8, 2] and scans == ["s-0"]


def test_indexes_in_files_of_their_own_still_serve(tmp_path, cache, scans):
    data = files(tmp_path / "data", [2] * MANY)
    for path in data.iterdir():
        shards(path)
    scans.clear()
    assert ids(shards(data)) == list(range(2 * MANY))
    assert not scans and not stored(cache)[0]


@pytest.mark.parametrize(
    "damage", [lambda data: data[:9], lambda data: data[:30] + b"\xff" + data[31:], lambda _: b""]
)
def test_a_damaged_bundle_is_built_again(tmp_path, cache, scans, damage):
    shards(data := files(tmp_path / "data", [2] * MANY))
    for bundle in cache.rglob("bundle-*"):
        bundle.write_bytes(damage(bundle.read_bytes()))
    for _ in range(2):
        assert ids(shards(data)) == list(range(2 * MANY))
    assert len(scans) == 2 * MANY


def test_datasets_that_start_together_divide_the_work_and_lose_none(tmp_path, scans):
    both = [files(tmp_path / name, [count] * 150) for name, count in (("a", 2), ("b", 3))]
    with ThreadPoolExecutor(4) as pool:
        assert [dataset.num_records for dataset in pool.map(shards, both * 2)] == [300, 450] * 2
    list(map(shards, both))
    assert len(scans) == 300


def test_prepared_bundles_serve_another_host(tmp_path, scans, monkeypatch):
    shards(data := files(tmp_path / "data", [2] * MANY, gzip.compress))
    assert tfbridge.build_indexes(data, tmp_path / "prepared")["records"] == 2 * MANY
    assert stored(tmp_path / "prepared")[0] and not stored(tmp_path / "prepared")[1]
    monkeypatch.setenv("TFBRIDGE_CACHE", str(tmp_path / "another host"))
    assert ids(shards(data, index_dir=tmp_path / "prepared")) == list(range(2 * MANY))
    assert len(scans) == MANY


def test_with_nowhere_to_write(tmp_path, scans, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TFBRIDGE_CACHE", str(tmp_path / "file"))
    monkeypatch.setattr(offset_index, "_KEPT_OFFSETS", 0)
    with pytest.warns(UserWarning, match="cannot store indexes"):
        assert ids(shards(files(tmp_path / "data", [2] * MANY))) == list(range(2 * MANY))
    assert len(scans) == MANY


def test_columns_are_bundled_too(tmp_path, cache):
    data = files(tmp_path / "data", [1] * MANY)
    for _ in range(2):
        assert shards(data).column("id").tolist() == list(range(MANY))
    bundles, separate = stored(cache)
    assert bundles and not separate


def test_a_stored_bundle_of_version_1(tmp_path, scans):
    shutil.copytree(FIXTURE, tmp_path / "copy")
    os.utime(tmp_path / "copy/shard", ns=(10**18, 10**18))
    assert ids(shards(tmp_path / "copy/shard", index_dir=tmp_path / "copy")) == [0, 1, 2]
    assert not scans


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_only_files_that_were_touched_are_opened_again(tmp_path, cache, monkeypatch, pack):
    monkeypatch.setattr(stat_cache, "MANY_SHARDS", MANY)
    data, opened, at = files(tmp_path / "data", [1, 2] * 10, pack), [], Shard.at
    state = Loader(shards(data, batch_size=2)).state_dict()
    monkeypatch.setattr(Shard, "at", lambda path, *a: opened.append(path.name) or at(path, *a))
    assert Loader(shards(data, batch_size=2)).state_dict() == state
    assert ids(shards(data)) == list(range(30)) and not opened

    before, newer = (data / "s-0").stat(), pack(framed({"id": 9, "x": b""}))
    while (data / "s-0").stat().st_ctime_ns == before.st_ctime_ns:  # The clock has coarse ticks.
        (data / "s-0").write_bytes(newer)
        os.utime(data / "s-0", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert Loader(shards(data, batch_size=2)).state_dict() != state
    assert ids(shards(data))[:2] == [9, 1] and opened == ["s-0"]

    (stored_roster,) = (cache / "rosters/v2").iterdir()
    damaged = bytearray(stored_roster.read_bytes())
    damaged[-5] ^= 1  # In the last row.
    stored_roster.write_bytes(damaged)
    assert ids(shards(data))[:2] == [9, 1] and len(opened) == 1 + MANY


def test_storage_that_keeps_us_waiting_is_opened_on_threads(tmp_path, monkeypatch):
    threads, at = set(), Shard.at

    def slowly(*arguments):
        threads.add(threading.get_ident())
        time.sleep(0.002)
        return at(*arguments)

    monkeypatch.setattr(Shard, "at", slowly)
    assert ids(shards(files(tmp_path / "data", [1] * 200), batch_size=50)) == list(range(200))
    assert len(threads) > 2
