"""Running work ahead of its consumer on threads, with results and errors in order."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

_MIN_JOBS_AHEAD = 2
_THREAD_PREFIX = "tfbridge-read"


class Job(NamedTuple):
    """`tasks` run on any thread. `finish` gets their results, in the consumer's thread."""

    tasks: Sequence[Callable[[], Any]]
    finish: Callable[[list[Any]], Any]


def run_ahead(jobs: Iterator[Job], num_threads: int) -> Generator[Any, None, None]:
    """Yield what each job's `finish` returns. The threads end when the generator does.

    The pool lives here and not on a dataset, because a pool that is used and then forked hangs.
    """
    pool = ThreadPoolExecutor(num_threads, _THREAD_PREFIX)
    pending: deque[tuple[Job, list[Future[Any]]]] = deque()

    def top_up() -> None:
        while len(pending) < _MIN_JOBS_AHEAD or sum(len(f) for _, f in pending) < 2 * num_threads:
            job = next(jobs, None)
            if job is None:
                return
            pending.append((job, [pool.submit(task) for task in job.tasks]))

    def take() -> Any:
        job, futures = pending.popleft()
        top_up()
        wait(futures)  # Wakes this thread once, not once a task.
        return job.finish([future.result() for future in futures])

    try:
        top_up()
        while pending:
            yield take()
    finally:
        # The garbage collector may close us from one of our own threads, which cannot be joined.
        can_wait = not threading.current_thread().name.startswith(_THREAD_PREFIX)
        pool.shutdown(wait=can_wait, cancel_futures=True)
