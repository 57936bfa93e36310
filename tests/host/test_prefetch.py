import threading
import time
from unittest import mock

import pytest

from tfbridge.host import prefetch
from tfbridge.host.buffers import BufferPool
from tfbridge.host.prefetch import Job, run_ahead


def started_when_each_is_taken(sizes, num_threads, room):
    """Tasks are counted as they are handed to the pool, which makes the count exact."""
    started = []

    class Tasks(list):
        def __iter__(self):
            started.append(1)
            return super().__iter__()

    jobs = (Job(Tasks([lambda n=n: n]), lambda done: done[0], size) for n, size in enumerate(sizes))
    results = [(result, len(started)) for result in run_ahead(jobs, num_threads, lambda: room)]
    assert [result for result, _ in results] == list(range(len(sizes)))
    return [count - 1 - result for result, count in results]


@pytest.mark.parametrize(("room", "ahead"), [(0, 2), (59, 5), (10**6, 16)])
def test_jobs_run_ahead_as_far_as_room_and_threads_allow_and_two_always(room, ahead):
    found = started_when_each_is_taken([10] * 40, 8, room)
    assert found == [min(ahead, left) for left in range(39, -1, -1)]


def test_a_large_job_among_small_ones_waits_for_room():
    assert started_when_each_is_taken([1, 1, 1, 1, 100, 100, 1, 1], 8, 50)[:5] == [3, 2, 2, 2, 2]


def test_a_buffer_is_reused_for_a_smaller_batch_but_never_while_it_is_seen():
    pool = BufferPool()
    first = pool.empty((3 << 20,), "uint8")
    address, view = first.ctypes.data, first[5:]
    del first
    assert (other := pool.empty((3 << 20,), "uint8")).ctypes.data != address
    del view
    assert pool.empty((1 << 19,), "float32").ctypes.data == address != other.ctypes.data


def test_a_thread_rests_while_the_loop_is_served_and_works_when_it_is_not():
    resting = []

    class Spy(prefetch._SpareThread):
        def rest(self):
            super().rest()
            resting.append(self._resting)

    both_working = threading.Barrier(2, timeout=20)
    quick = [Job([int], list)] * 200
    needs_both = [Job([both_working.wait] * 2, sorted)] * 4
    with mock.patch.multiple(prefetch, _SpareThread=Spy, _MAX_REST_SECONDS=60):
        results = run_ahead(iter(quick + needs_both), num_threads=2)
        while not resting:
            next(results)
            time.sleep(0.05)
        assert not resting[-1].done()
        assert list(results)[-4:] == [[0, 1]] * 4
    assert all(rest.done() for rest in resting)
