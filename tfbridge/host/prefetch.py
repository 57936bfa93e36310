"""Running work ahead of its consumer on threads, with results and errors in order."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

_MIN_JOBS_AHEAD = 2
_THREAD_PREFIX = "tfbridge-load"


class Job(NamedTuple):
    """`tasks` run on any thread. `finish` gets their results, in the consumer's thread."""

    tasks: Sequence[Callable[[], Any]]
    finish: Callable[[list[Any]], Any]


@contextlib.contextmanager
def thread_pool(num_threads: int) -> Iterator[ThreadPoolExecutor]:
    """A pool for one pass. None lives on a dataset: a pool that is used and then forked hangs."""
    pool = ThreadPoolExecutor(num_threads, _THREAD_PREFIX)
    try:
        yield pool
    finally:
        # The garbage collector may close us from one of our own threads, which cannot be joined.
        can_wait = not threading.current_thread().name.startswith(_THREAD_PREFIX)
        pool.shutdown(wait=can_wait, cancel_futures=True)


def run_now(job: Job, num_threads: int) -> Any:
    if num_threads == 1 or len(job.tasks) <= 1:
        return job.finish([task() for task in job.tasks])
    with thread_pool(num_threads) as pool:
        return job.finish(list(pool.map(lambda task: task(), job.tasks)))


def run_ahead(jobs: Iterator[Job], num_threads: int) -> Generator[Any, None, None]:
    """Yield what each job's `finish` returns. The threads end when the generator does."""
    pending: deque[tuple[Job, list[Future[Any]]]] = deque()
    limit = 2 * num_threads

    def top_up() -> None:
        while len(pending) < _MIN_JOBS_AHEAD or sum(len(f) or 1 for _, f in pending) < limit:
            job = next(jobs, None)
            if job is None:
                return
            pending.append((job, [pool.submit(task) for task in job.tasks]))

    def take() -> Any:
        job, futures = pending.popleft()
        top_up()
        if futures:
            wait(futures)  # Wakes this thread once, not once a task.
        return job.finish([future.result() for future in futures])

    with thread_pool(num_threads) as pool:
        top_up()
        while pending:
            yield take()
