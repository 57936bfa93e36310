"""Run functions in child processes. This is how every benchmark gives work to another process.

A child is a new Python that reads pickled calls from a socket and sends back their results. It
imports only the modules that those calls name, so a function must be defined at a module's top.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

BENCHMARKS_FOLDER = Path(__file__).resolve().parents[1]
THIS_CHECKOUT = BENCHMARKS_FOLDER.parent
_EXIT_SECONDS = 30


def child_environment(checkout: Path = THIS_CHECKOUT) -> dict[str, str]:
    """Return the environment of a child that imports tfbridge from `checkout`, and uses no GPU."""
    paths = [str(BENCHMARKS_FOLDER), str(checkout)]
    if inherited := os.environ.get("PYTHONPATH"):
        paths.append(inherited)
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(paths),
        "NO_GCE_CHECK": "true",
        "CUDA_VISIBLE_DEVICES": "",
    }


class Child:
    """A process that runs calls one after another. What it prints is shown only if it fails."""

    def __init__(
        self, checkout: Path = THIS_CHECKOUT, settings: Mapping[str, str] | None = None
    ) -> None:
        """Start it, with the tfbridge of `checkout` and `settings` added to its environment."""
        self._connection, child_end = multiprocessing.Pipe()
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        # Run as a file: with -m or -c, a tfbridge/ in the working directory would come first.
        with child_end:
            self.process = subprocess.Popen(
                [sys.executable, __file__, str(child_end.fileno())],
                env={**child_environment(checkout), **(settings or {})},
                pass_fds=[child_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
            )

    def __enter__(self) -> Child:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._connection.close()
        if error_type is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(_EXIT_SECONDS)
        self.process.kill()
        self.process.wait()
        self._log.close()

    def submit(self, function: Callable[..., object], *arguments: object) -> None:
        """Start a call, without waiting for it."""
        self._connection.send((function, arguments))

    def result(self) -> Any:
        """Wait for the earliest call that is outstanding, and return its result."""
        try:
            return self._connection.recv()
        except (EOFError, ConnectionError):
            status = self.process.wait()
            self._log.seek(0)
            raise SystemExit(f"{self._log.read()}\nA child ended with status {status}.") from None

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        self.submit(function, *arguments)
        return self.result()


def in_new_process(function: Callable[..., T], *arguments: object) -> T:
    """Return the function's result from a process that runs nothing else."""
    with Child() as child:
        return child.call(function, *arguments)


def in_lockstep(generator: Callable[..., Iterator[T]], ranks: int, *arguments: object) -> list:
    """Run `generator(rank, ranks, *arguments)` in a process for each rank, all at once.

    Every `yield` is a barrier. Return a list for each barrier, of what the ranks yielded there.
    """
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(Child()) for _ in range(ranks)]
        for rank, child in enumerate(children):
            child.call(_start_generator, generator, (rank, ranks, *arguments))
        barriers = []
        while True:
            for child in children:
                child.submit(_advance_generator)
            yielded = [child.result() for child in children]
            if StopIteration in yielded:
                return barriers
            barriers.append(yielded)


def in_fork(function: Callable[..., T], *arguments: object) -> T:
    """Return the function's result from a fork, which starts with this process's imports."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    context = multiprocessing.get_context("fork")
    fork = context.Process(target=lambda: sender.send(function(*arguments)))
    with sender:
        fork.start()
    try:
        return receiver.recv()
    finally:
        receiver.close()
        fork.join()


_generator: Iterator[object] = iter(())  # In a child of `in_lockstep`, what it is running.


def _start_generator(generator: Callable[..., Iterator[object]], arguments: Sequence) -> None:
    global _generator
    _generator = generator(*arguments)


def _advance_generator() -> object:
    return next(_generator, StopIteration)


def _serve(descriptor: int) -> None:
    """Run the parent's calls until it hangs up."""
    os.set_inheritable(descriptor, False)
    with Connection(descriptor) as connection:
        while True:
            try:
                function, arguments = connection.recv()
            except EOFError:
                return
            connection.send(function(*arguments))


if __name__ == "__main__":
    del sys.path[0]  # This folder, whose modules are imported as part of `measuring`.
    _serve(int(sys.argv[1]))
