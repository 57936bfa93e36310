"""Running work ahead of its consumer on threads, with results and errors in order."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple, TypeVar

from tfbridge.host.cores import allowed_cores

_Input = TypeVar("_Input")
_Output = TypeVar("_Output")

READ_AHEAD = 1 << 30  # By default, the most bytes that jobs may hold ahead of the consumer.
_DEFAULT_MAX_THREADS = 8
_MIN_JOBS_AHEAD = 2
_TASKS_PER_THREAD = 2  # So that a thread that finishes a task finds another in the queue.
_MIN_BUSY_SECONDS = 0.005  # A consumer that is back sooner needs batches more than it needs a core.
_MAX_REST_SECONDS = 0.5  # Python waits for its threads at exit, even if a pass was left open.
_THREAD_PREFIX = "tfbridge-load"


class Job(NamedTuple):
    """Work in `tasks` for any thread, whose results `finish` gets in the consumer's thread.

    `size` is about how many bytes it holds from its start until its result is taken.
    """

    tasks: Sequence[Callable[[], Any]]
    finish: Callable[[list[Any]], Any]
    size: float = 0

    def then(self, change: Callable[[Any], Any]) -> Job:
        """Return the same job, with `change` applied to its result."""
        return Job(self.tasks, lambda results: change(self.finish(results)), self.size)


@contextlib.contextmanager
def thread_pool(num_threads: int) -> Iterator[ThreadPoolExecutor]:
    """Create a pool for one pass, and shut it down at the end.

    Never keep one on a dataset: a pool that is used and then forked hangs.
    """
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
    """Run one job, and return its result."""
    if num_threads == 1 or len(job.tasks) <= 1:
        return job.finish([task() for task in job.tasks])
    with thread_pool(num_threads) as pool:
        return job.finish(list(pool.map(lambda task: task(), job.tasks)))


def run_ahead(
    jobs: Iterator[Job], num_threads: int, room: Callable[[], int] = lambda: READ_AHEAD
) -> Generator[Any, None, None]:
    """Yield the result of each job. The threads end when the generator does.

    It starts enough jobs to keep the threads busy, as far as their sizes fit in `room()` bytes.
    Two are always started, whatever their size.
    """
    with thread_pool(num_threads) as pool, contextlib.closing(_SpareThread(pool)) as spare:
        queue = _JobQueue(jobs, pool, num_threads, room)
        queue.start_jobs(num_awaited=0)
        while queue.started:
            yield queue.take_result()
            is_consumer_busy = time.perf_counter() - queue.last_taken > _MIN_BUSY_SECONDS
            if is_consumer_busy and num_threads > 1 and queue.is_ahead():
                spare.rest()
            else:
                spare.wake()


def map_in_order(
    work: Callable[[_Input], _Output],
    items: Iterable[_Input],
    max_threads: int = _DEFAULT_MAX_THREADS,
    size: Callable[[_Input], int] = lambda _: 0,
) -> Generator[_Output, None, None]:
    """Yield `work(item)` for each item, in order, computed ahead on threads.

    `size` estimates the bytes of memory that the work on an item takes.
    """
    take_only_result = operator.itemgetter(0)
    jobs = (Job([functools.partial(work, item)], take_only_result, size(item)) for item in items)
    return run_ahead(jobs, min(allowed_cores(), max_threads))


class _SpareThread:
    """Keeps one thread of a pool idle while it is not needed, which leaves a core to the consumer.

    A batch's tasks start together. On every core, they would preempt the thread that trains.
    """

    def __init__(self, pool: ThreadPoolExecutor) -> None:
        self._pool = pool
        self._woken = threading.Event()
        self._resting: Future[bool] | None = None

    def rest(self) -> None:
        if self._resting is None or self._resting.done():
            self._woken = threading.Event()
            self._resting = self._pool.submit(self._woken.wait, _MAX_REST_SECONDS)

    def wake(self) -> None:
        if self._resting is not None:
            self._woken.set()
            self._resting = None

    def close(self) -> None:
        self.wake()


class _JobQueue:
    """The jobs that `run_ahead` has started, oldest first."""

    def __init__(
        self,
        jobs: Iterator[Job],
        pool: ThreadPoolExecutor,
        num_threads: int,
        room: Callable[[], int],
    ) -> None:
        self._jobs = jobs
        self._pool = pool
        self._wanted_tasks = _TASKS_PER_THREAD * num_threads
        self._room = room
        self.started: deque[tuple[Job, list[Future[object]]]] = deque()
        self._num_tasks = 0  # In `started`. A job without tasks counts as one.
        self._sizes: deque[float] = deque()  # Of those jobs, and of the one that is awaited.
        self._next_job: Job | None = None  # It has been made, and waits for room.
        self.last_taken = 0.0  # When `take_result` last returned, by `time.perf_counter`.

    def start_jobs(self, num_awaited: int) -> None:
        """Start jobs until there are enough, or the next does not fit.

        `num_awaited` jobs have left `started`, but still use memory.
        """
        while len(self.started) < _MIN_JOBS_AHEAD or self._num_tasks < self._wanted_tasks:
            if self._next_job is None:
                self._next_job = next(self._jobs, None)
            job = self._next_job
            if job is None:
                return
            has_minimum = len(self.started) + num_awaited >= _MIN_JOBS_AHEAD
            if has_minimum and sum(self._sizes) + job.size > self._room():
                return
            self._next_job = None
            self.started.append((job, list(map(self._pool.submit, job.tasks))))
            self._sizes.append(job.size)
            self._num_tasks += len(job.tasks) or 1

    def is_ahead(self) -> bool:
        """Return whether the results of the next jobs are ready before they are asked for."""
        next_jobs = itertools.islice(self.started, _MIN_JOBS_AHEAD)
        return all(future.done() for _, futures in next_jobs for future in futures)

    def take_result(self) -> object:
        """Wait for the oldest job, and return its result."""
        job, futures = self.started.popleft()
        self._num_tasks -= len(futures) or 1
        self.start_jobs(num_awaited=1)
        if len(futures) > 1:
            wait(futures)  # Wakes this thread once, not once a task.
        result = job.finish([future.result() for future in futures])
        self._sizes.popleft()
        if self._next_job is not None:
            self.start_jobs(num_awaited=0)
        self.last_taken = time.perf_counter()
        return result
