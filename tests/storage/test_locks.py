"""Locks whose holders remove them: of an index being built, and of files being written."""

import contextlib
import errno
import fcntl
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import framed

from tfbridge.errors import ArgumentError
from tfbridge.records.format.shard import Shard
from tfbridge.sidecars.index_cache import IndexCache
from tfbridge.storage import locks
from tfbridge.storage.local import LocalPath
from tfbridge.storage.staging import output_set


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "locked"


@pytest.fixture
def building(tmp_path, directory):
    (tmp_path / "shard").write_bytes(framed({"id": 1}))
    lot = [Shard.at(str(tmp_path / "shard"))]

    def enter(held, patience=0):
        shelf = IndexCache([LocalPath(directory)], "", False)
        return not held.enter_context(shelf.locked(lot, patience))

    return enter


@pytest.fixture
def writing(directory):
    def enter(held):
        try:
            out = held.enter_context(output_set(directory, "out", "out", False, ()))
        except ArgumentError:
            return False
        open(out.staged(0), "x").close()
        return True

    return enter


@pytest.fixture(params=["building", "writing"])
def enter(request):
    """Tries to take the lock until an ExitStack closes, and returns whether it may go on."""
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("is_overtaken", [False, True])
def test_the_holder_leaves_between_anothers_opening_and_locking(
    enter, directory, monkeypatch, is_overtaken
):
    flock = fcntl.flock

    def late(*arguments):
        monkeypatch.setattr(fcntl, "flock", flock)
        first.close()
        if is_overtaken:
            assert enter(others)
        flock(*arguments)

    with contextlib.ExitStack() as first, contextlib.ExitStack() as others:
        assert enter(first)
        monkeypatch.setattr(fcntl, "flock", late)
        assert enter(others) != is_overtaken
        assert not enter(others)
    assert not os.listdir(directory)


def test_no_two_hold_it_at_once(enter):
    inside = threading.Lock()

    def contend(_):
        with contextlib.ExitStack() as held:
            if has_entered := enter(held):
                assert inside.acquire(blocking=False)
                time.sleep(0)
                inside.release()
        return has_entered

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(contend, range(2000)))


def test_a_builder_waits_for_the_holder_but_not_for_ever(building, monkeypatch):
    with contextlib.ExitStack() as first, contextlib.ExitStack() as others:
        assert building(first)
        assert not building(others, patience=0.05)
        monkeypatch.setattr(time, "sleep", lambda _: first.close())
        assert building(others, patience=60)
        assert not building(others)


def no_locks(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")


@pytest.mark.parametrize(
    "fault", [(fcntl, "flock", no_locks), (os.path, "samestat", lambda *_: False)]
)
def test_work_goes_on_where_there_are_no_locks(enter, directory, monkeypatch, fault):
    with contextlib.ExitStack() as held, monkeypatch.context() as patch:
        patch.setattr(*fault)
        assert enter(held)
    assert not os.listdir(directory)


def test_another_users_lock_is_passed_by_and_left(building, monkeypatch):
    def denied(_):
        raise PermissionError(errno.EACCES, "Permission denied")

    with contextlib.ExitStack() as first:
        assert building(first)
        with contextlib.ExitStack() as second, monkeypatch.context() as patch:
            patch.setattr(locks, "open_file", denied)
            assert building(second)
        assert not building(first)
