"""Running work ahead of its consumer on threads, with results and errors in order."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

READ_AHEAD = 1 << 30
_MIN_JOBS_AHEAD = 2
_THREAD_PREFIX = "tfbridge-load"


class Job(NamedTuple):
    """Work in `tasks` for any thread, whose results `finish` gets in the consumer's thread.

    `size` is about how many bytes it holds from its start until its result is taken.
    """

    tasks: Sequence[Callable[[], Any]]
    finish: Callable[[list[Any]], Any]
    size: float = 0

    def then(self, change: Callable[[Any], Any]) -> Job:
        """The same job, with `change` applied to its result."""
        return Job(self.tasks, lambda results: change(self.finish(results)), self.size)


@contextlib.contextmanager
def thread_pool(num_threads: int) -> Iterator[ThreadPoolExecutor]:
    """A pool for one pass. None lives on a dataset: a pool that is used and then forked hangs."""
    pool = ThreadPoolExecutor(num_threads, _THREAD_PREFIX)
    try:
        yield pool
    finally:
        shut_down(pool)


def shut_down(pool: ThreadPoolExecutor, wait: bool = True) -> None:
    """Cancel a pool's pending work, and wait for the rest."""
    # The garbage collector may close us from one of our own threads, which cannot be joined.
    can_wait = not threading.current_thread().name.startswith(_THREAD_PREFIX)
    pool.shutdown(wait=wait and can_wait, cancel_futures=True)


def run_now(job: Job, num_threads: int) -> Any:
    """The result of one job."""
    if num_threads == 1 or len(job.tasks) <= 1:
        return job.finish([task() for task in job.tasks])
    with thread_pool(num_threads) as pool:
        return job.finish(list(pool.map(lambda task: task(), job.tasks)))


def run_ahead(
    jobs: Iterator[Job], num_threads: int, room: Callable[[], int] = lambda: READ_AHEAD
) -> Generator[Any, None, None]:
    """Yield the result of each job. The threads end when the generator does.

    It starts enough jobs to keep the threads busy, as far as their sizes fit in `room()` bytes.
    Two are always let in, whatever their size.
    """
    pending: deque[tuple[Job, list[Future[Any]]]] = deque()
    waiting: list[Job] = []  # The next one, if it has been made and lacks room.
    sizes: deque[float] = deque()  # Of the pending jobs, and of the one that is awaited.
    num_tasks = 0

    def top_up(awaited: int) -> None:
        nonlocal num_tasks
        while len(pending) < _MIN_JOBS_AHEAD or num_tasks < 2 * num_threads:
            waiting[:] = waiting or itertools.islice(jobs, 1)
            if not waiting:
                return
            if len(pending) + awaited >= _MIN_JOBS_AHEAD and sum(sizes) + waiting[0].size > room():
                return
            pending.append((job := waiting.pop(), list(map(pool.submit, job.tasks))))
            sizes.append(job.size)
            num_tasks += len(job.tasks) or 1

    def take() -> Any:
        nonlocal num_tasks
        job, futures = pending.popleft()
        num_tasks -= len(futures) or 1
        top_up(1)
        if len(futures) > 1:
            wait(futures)  # Wakes this thread once, not once a task.
        result = job.finish([future.result() for future in futures])
        sizes.popleft()
        if waiting:
            top_up(0)
        return result

    with thread_pool(num_threads) as pool:
        top_up(0)
        while pending:
            yield take()
