import pytest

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
