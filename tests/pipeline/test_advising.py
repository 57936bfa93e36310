"""While a process reads from a disk, the system is told of each record before it is read."""

import ctypes
import itertools
import os
from concurrent.futures import Future

import numpy as np
import pytest
from robots import rlds
from support import ids, numbered, shards, write

from tfbridge import Frames, Mix, TFRecordShards
from tfbridge.backends.numba import reads
from tfbridge.pipeline import advising
from tfbridge.records.sources import held_windows
from tfbridge.records.sources.fetch import Fetcher
from tfbridge.storage.local import ADVICE_BYTES

pytestmark = pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="it takes no advice")


@pytest.fixture
def from_disk(monkeypatch):
    """The count of blocks read keeps growing, and advice is given at once, not on a thread."""

    class AtOnce(held_windows.ThreadPoolExecutor):
        def submit(self, function, *arguments):
            (future := Future()).set_result(function(*arguments))
            return future

    monkeypatch.setattr(advising, "_blocks_read", itertools.count().__next__)
    monkeypatch.setattr(held_windows, "ThreadPoolExecutor", AtOnce)


@pytest.fixture
def events(monkeypatch):
    noted = []
    for name, real in (("advise", Fetcher.advise), ("fetch", Fetcher.fetch)):

        def note(self, records, name=name, real=real):
            noted.extend((name, id(self), record) for record in records.tolist())
            return real(self, records)

        monkeypatch.setattr(Fetcher, name, note)
    return noted


@pytest.mark.usefixtures("from_disk")
@pytest.mark.parametrize("is_mixed", [False, True])
def test_each_record_is_advised_once_and_first(tmp_path, events, is_mixed):
    paths = [write(tmp_path / str(size), [{"id": 1}] * size) for size in (700, 600)]
    options = {"batch_size": 2, "shuffle": True}
    dataset = (
        Mix(list(map(shards, paths)), [7, 6], **options) if is_mixed else shards(paths, **options)
    )
    list(dataset)
    places = {event: place for place, event in enumerate(events)}
    assert len(places) == len(events) == 2 * 1300
    fetches = [event for event in events if event[0] == "fetch"]
    assert all(places["advise", event[1], event[2]] < places[event] for event in fetches)
    first_read = places[fetches[0]]
    assert 100 < first_read < 1300  # Well ahead, but not the whole epoch.


def test_nothing_is_advised_while_all_comes_from_memory(tmp_path, events, monkeypatch):
    monkeypatch.setattr(advising, "_blocks_read", lambda: 7)
    assert len(ids(shards(numbered(tmp_path, 900), shuffle=True))) == 900
    assert {name for name, *_ in events} == {"fetch"}


@pytest.mark.usefixtures("from_disk")
def test_what_a_cache_holds_is_not_advised(tmp_path, events):
    dataset = shards(numbered(tmp_path, 900), cache=1 << 24, shuffle=True)
    list(dataset)
    assert len(events) == 2 * 900
    dataset.set_epoch(1)
    list(dataset)
    assert len(events) == 2 * 900


@pytest.mark.usefixtures("from_disk")
@pytest.mark.parametrize("backend", ["python", "numba"])
@pytest.mark.parametrize("may_open", [0, 8])
def test_the_advice_covers_the_files_in_pieces_that_the_system_heeds(
    tmp_path, monkeypatch, backend, may_open
):
    sizes = [10, 3 * ADVICE_BYTES + 5, 4000, ADVICE_BYTES]
    paths = [write(tmp_path / name, [bytes(size) for size in sizes]) for name in "ab"]
    counts = {str(path): np.zeros(os.path.getsize(path), int) for path in paths}

    def note(descriptor, offset, size, advice):
        is_heeded = advice == os.POSIX_FADV_WILLNEED and size <= ADVICE_BYTES
        path = next(
            shard for shard in counts if os.path.samestat(os.stat(shard), os.fstat(descriptor))
        )
        counts[path][offset : offset + size] += is_heeded
        return 0

    number, offset = ctypes.c_int, ctypes.c_int64
    in_c = ctypes.CFUNCTYPE(number, number, offset, offset, number)(note)
    monkeypatch.setattr(reads, "_FADVISE", ctypes.cast(in_c, ctypes.c_void_p).value)
    monkeypatch.setattr(os, "posix_fadvise", note)
    monkeypatch.setattr("tfbridge.records.sources.fetch.share_of_descriptors", lambda _: may_open)
    list(TFRecordShards(paths, "raw", shuffle=True, backend=backend))
    assert all((count == 1).all() for count in counts.values())


@pytest.mark.usefixtures("from_disk")
def test_frames_read_only_bytes_that_were_advised(tmp_path, monkeypatch):
    dataset = Frames(rlds(tmp_path / "d"), shuffle=True, batch_size=2, cache=1 << 24)
    advised, read, fill = set(), set(), Fetcher.fill

    def places(runs):
        return {(n, at) for n, first, a, b in runs.tolist() for at in range(first, first + b - a)}

    def checked_fill(self, buffer, runs):
        assert places(runs) <= advised
        read.update(places(runs))
        return fill(self, buffer, runs)

    monkeypatch.setattr(Fetcher, "advise_runs", lambda _, runs: advised.update(places(runs)))
    monkeypatch.setattr(Fetcher, "fill", checked_fill)
    list(dataset)
    assert len(advised) >= len(read) > 0.9 * len(advised)
    advised.clear()
    dataset.set_epoch(1)
    assert list(dataset) and not advised
