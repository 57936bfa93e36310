"""However a Loader's loop ends, no thread, process or shared memory stays."""

import gc
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from support import ROOT, numbered, run_code, shards

from tfbridge import Loader

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and /dev/shm"),
]


def resources():
    return {*threading.enumerate(), *multiprocessing.active_children(), *os.listdir("/dev/shm")}


def mapped_batches():
    """Shared memory that has no name any more, but is still in use."""
    return set(re.findall(r"/dev/shm/torch_\S+", Path("/proc/self/maps").read_text()))


def eventually(condition):
    """A queue's feeder thread, or a killed process, ends a moment after it is told to."""
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def failing_at_nine(example):
    return 1 / (int(example["id"]) - 9)


@pytest.mark.parametrize("target", [None, "cpu"])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("way", ["break", KeyboardInterrupt, ZeroDivisionError])
def test_nothing_stays(tmp_path, no_collector, way, workers, target):
    dataset = shards(numbered(tmp_path, 100), batch_size=2, transform=failing_at_nine)
    loader, before, kept = Loader(dataset, workers, target), resources(), []
    mapped_before = mapped_batches()
    try:
        for batch in loader:
            del batch
            assert resources() - before
            if way == "break":
                break
            if way is KeyboardInterrupt:
                raise way
    except (KeyboardInterrupt, ZeroDivisionError) as error:
        kept.append(error)  # With its traceback, as a debugger or notebook keeps it.
    assert [type(error) for error in kept] == ([] if way == "break" else [way])
    assert loader.step == (4 if way is ZeroDivisionError else 1)
    # The frames of a traceback hold the batches that they were handling, and PyTorch's queues,
    # whose semaphores have names unless workers are forked.
    queues = {path.name for path in Path("/dev/shm").glob("sem.mp-*")}
    assert eventually(lambda: resources() - before <= queues), resources() - before
    kept.clear()
    gc.collect()
    assert eventually(lambda: not resources() - before), resources() - before
    assert mapped_batches() <= mapped_before


@pytest.mark.parametrize("method", ["fork", "forkserver"])
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_ctrl_c_or_a_kill_leaves_nothing(tmp_path, ending, method):
    code = (
        "import multiprocessing, sys, time, support, tfbridge\n"
        f"multiprocessing.set_start_method({method!r})\n"
        "for _ in tfbridge.Loader(support.shards(sys.argv[1], batch_size=2), 2, 'cpu'):\n"
        "    print('running', flush=True)\n"
        # In short naps: a signal that comes just before a sleep is not acted on until it ends.
        "    for _ in range(1000): time.sleep(0.1)"
    )
    before = set(os.listdir("/dev/shm"))
    with subprocess.Popen(
        [sys.executable, "-c", code, numbered(tmp_path, 100)],
        env={**os.environ, "PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"},
        stdout=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as job:
        assert job.stdout.readline() == b"running\n"
        workers = psutil.Process(job.pid).children(recursive=True)
        # A terminal signals the whole group, and an out-of-memory kill hits one process.
        (os.killpg if ending == signal.SIGINT else os.kill)(job.pid, ending)
        assert job.wait(60) == -ending
    assert len(workers) >= 2
    assert eventually(lambda: not any(map(is_running, workers)))
    # conda's OpenMP leaves a marker for any process that dies of a signal, with or without us.
    killed = [job, *workers] if ending == signal.SIGKILL else [job]
    markers = {f"__KMP_REGISTERED_LIB_{process.pid}_{os.getuid()}" for process in killed}
    assert set(os.listdir("/dev/shm")) - before <= markers


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("loader", ["dataset", "Loader(dataset)", "Loader(dataset, 1, 'cpu')"])
def test_a_pass_that_is_open_at_exit_ends_quietly(tmp_path, loader):
    code = f"""if True:
        import sys, tfbridge
        from tfbridge import Loader
        dataset = tfbridge.TFRecordShards(sys.argv[1], batch_size=2, shuffle="stream")
        tfbridge.kept = iter({loader})  # A module keeps it to the very end.
        next(tfbridge.kept)
    """
    assert "Exception ignored" not in run_code(code, numbered(tmp_path, 400)).stderr
