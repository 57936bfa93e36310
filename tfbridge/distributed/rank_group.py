"""Ranks that do one job together, and all stop if one of them fails.

They talk through the job's store. A collective would not do: a rank that fails cannot join one,
because the others may be in another. A killed rank reports nothing, so each rank also has a
heartbeat, which is a counter that a thread raises.
"""

from __future__ import annotations

import contextlib
import json
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from tfbridge.distributed import job_store
from tfbridge.distributed.topology import Placement
from tfbridge.errors import ArgumentError, TFBridgeError
from tfbridge.host import upstream

LEADER = 0
_HEARTBEAT_SECONDS = 1.0
_MAX_SILENT_SECONDS = 30.0  # A rank whose heartbeat stops for longer is taken for dead.
_FIRST_POLL_SECONDS = 0.002
_MAX_POLL_SECONDS = 0.2

_num_joined: Counter[str] = Counter()  # By the name of the ranks.


def join_ranks(group: object, task: str) -> RankGroup | None:
    """Join the ranks of a `group=` argument, or return None if this process is the only one.

    Ranks must join their groups in the same order. Errors start with `task`.
    """
    placement = Placement(None, None, group)
    rank, size, _, _ = placement.resolve()
    if size == 1:
        return None
    if not job_store.has_store():
        raise ArgumentError(
            "group needs torch.distributed, with another backend than MPI. Call "
            "init_process_group first, or leave group out and give each rank a prefix of its own."
        )
    name = f"group/{placement.peers('')}"
    _num_joined[name] += 1
    return RankGroup(job_store.job_key(f"{name}/{_num_joined[name]}"), rank, size, task)


class RankGroup:
    """This process's membership of a group. It ends with `leave` or with `fail`."""

    def __init__(self, key: str, rank: int, size: int, task: str) -> None:
        self.rank = rank
        self.size = size
        self._key = key
        self._task = task
        self._store = upstream.default_store()
        self._num_rounds = 0
        self._has_ended = threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, name="tfbridge-beat", daemon=True)
        self._heartbeat.start()

    def ask_leader(self, request: object, answer: Callable[[list[Any]], object]) -> Any:
        """Return, on every rank, what `answer` gives on the leader for all ranks' requests.

        Requests and answers travel as JSON.
        """
        self._num_rounds += 1
        name = f"round/{self._num_rounds}"
        if self.rank != LEADER:
            self._send(name, request)
            return self._receive(name, LEADER)
        requests = [request, *(self._receive(name, rank) for rank in range(1, self.size))]
        self.raise_if_failed()
        result = answer(requests)
        self._send(name, result)
        return result

    def raise_if_failed(self) -> None:
        """Raise if any rank has reported a failure."""
        if self._add("failed", 0):
            raise self._error(self._get("failure"))

    def fail(self, reason: str) -> None:
        """Tell the other ranks why this one stops, unless it has ended or another failed first."""
        if self._has_ended.is_set():
            return
        self._stop_heartbeat()
        with contextlib.suppress(TFBridgeError):
            if self._add("failing", 1) == 1:
                self._set("failure", f"rank {self.rank} failed: {reason}")
                self._add("failed", 1)

    def leave(self) -> None:
        """End the membership after the last answer."""
        self._stop_heartbeat()
        with contextlib.suppress(TFBridgeError):  # The job is done, whatever happens here.
            if self.rank != LEADER:
                self._send("left", True)
                return
            # The leader may keep the store, so it must outlive the others' reads.
            for rank in range(1, self.size):
                self._receive("left", rank)

    def _send(self, name: str, message: object) -> None:
        self._set(f"{name}/{self.rank}", message)
        self._add(f"{name}/{self.rank}/sent", 1)

    def _receive(self, name: str, sender: int) -> Any:
        """Wait for a rank's message, for as long as that rank lives and none has failed."""
        num_beats = 0
        last_heard = time.monotonic()
        timeout = self._store.timeout.total_seconds()  # That of `init_process_group`.
        patience = timeout  # Until the sender has joined.
        pause = _FIRST_POLL_SECONDS
        while not self._add(f"{name}/{sender}/sent", 0):
            self.raise_if_failed()
            latest_beats = self._add(f"beats/{sender}", 0)
            if latest_beats > num_beats:
                num_beats = latest_beats
                last_heard = time.monotonic()
                patience = min(timeout, _MAX_SILENT_SECONDS)
            elif time.monotonic() - last_heard > patience:
                cause = "It may have been killed." if num_beats else "Every rank must take part."
                raise self._error(f"rank {sender} has not answered for {patience:.0f} s. {cause}")
            time.sleep(pause)
            pause = min(2 * pause, _MAX_POLL_SECONDS)
        return self._get(f"{name}/{sender}")

    def _beat(self) -> None:
        with contextlib.suppress(TFBridgeError):
            self._add(f"beats/{self.rank}", 1)
            while not self._has_ended.wait(_HEARTBEAT_SECONDS):
                self._add(f"beats/{self.rank}", 1)

    def _stop_heartbeat(self) -> None:
        self._has_ended.set()
        if threading.current_thread() is not self._heartbeat:  # It may collect the garbage.
            self._heartbeat.join()

    def _add(self, name: str, amount: int) -> int:
        with self._using_store():
            return int(self._store.add(f"{self._key}/{name}", amount))

    def _set(self, name: str, value: object) -> None:
        with self._using_store():
            self._store.set(f"{self._key}/{name}", json.dumps(value))

    def _get(self, name: str) -> Any:
        with self._using_store():
            return json.loads(self._store.get(f"{self._key}/{name}"))

    @contextlib.contextmanager
    def _using_store(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            problem = "the process that connects the ranks, rank 0 or its launcher, has ended"
            raise self._error(f"{problem}. See its output.") from error

    def _error(self, problem: str) -> TFBridgeError:
        return TFBridgeError(f"{self._task}: {problem}")
