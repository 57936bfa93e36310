"""The protocols of a pipeline's parts, of which `plan.orders` has the first.

    order -> source -> decoder -> batch steps
    (which)  (checked   (values)   (what users get)
              bytes)

A part lives on a dataset, so it can be pickled and holds nothing open. What one pass needs, such
as files and buffers, comes from its `open`. Skipping, caching, timing and mixing are wrappers:
parts that hold other parts.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from tfbridge.arrays import Ints
from tfbridge.errors import RowError, TFBridgeError
from tfbridge.host.prefetch import READ_AHEAD, Job
from tfbridge.plan.schedule import Run, Slots
from tfbridge.records.format.payloads import Payloads


class Contents(NamedTuple):
    """What is known of a source without reading it."""

    shard_bounds: Ints  # The first sample of each stretch that is read in sequence, and the end.
    num_bytes: int  # Of an epoch, uncompressed.
    digest: str  # Stands for the data in saved states.
    is_remote: bool
    slowness: str | None  # Why a global shuffle of it would crawl.
    stream_mark: str = ""  # Joins the digest under a streaming shuffle, if that depends on more.
    samples: tuple[str, ...] = ()  # The `Catalog.samples` of each dataset in it.
    mix_counts: tuple[int, ...] = ()  # Of a mixture, the samples that each dataset gives an epoch.


class Reader(Protocol):
    """A source that is open for one pass. Any thread may call `read`."""

    def read(self, samples: Ints) -> Payloads:
        """The samples' payloads, checked. Raises `RowError` where one sample is at fault."""

    def sizes(self, samples: Ints) -> Ints:
        """About how many bytes `read` takes for each sample."""

    def describe(self, sample: int) -> str:
        """Where a sample is stored, for messages."""

    def advise(self, samples: Ints) -> None:
        """Start to bring these samples into the page cache, where their files allow that."""

    def preload(self, key: int, runs: Sequence[Run], is_wanted: bool) -> bool:
        """Prepare for reads of these runs, and say whether they are now held in memory.

        Unless they are wanted there, they are held only if there is no other good way.
        """

    def release_before(self, key: int) -> None:
        """Drop what was preloaded under lower keys."""

    def close(self) -> None: ...


class Source(Protocol):
    """The second part: from sample numbers to checked payloads."""

    @property
    def contents(self) -> Contents: ...

    def open(self, shuffle: bool | str, num_workers: int = 1) -> Reader:
        """A reader for an order of this kind, in one of the rank's `num_workers` processes."""


class Traits(NamedTuple):
    """What a pipeline needs to know of its decoder."""

    decodes_images: bool = False
    max_group: int = 256  # Single examples are still decoded in groups, of at most this many,
    max_group_bytes: int = 8 << 20  # from about this many stored bytes.
    has_batches: bool = True  # Otherwise its examples must be collated.
    has_fixed_shapes: bool = True
    runs_user_code: bool = False  # That draws from the global generators.
    is_random: bool = False  # Whether its own work depends on the seeds.
    layout: Hashable = None  # Batches of equal layouts can be merged, unless it is None.
    collate: Callable[[list[Any]], Any] | None = None  # For its examples, if not PyTorch's default.
    max_bundle: int = 0  # Batches may share a job up to this many records. Its result has `rows`.
    item_keys: tuple[str, ...] = ()  # Those of a recipe whose items are dicts.


class Context(NamedTuple):
    """What a decoder may know of the pass that opens it."""

    plan: Any = None  # An `EpochPlan`, except under random access.
    num_threads: int = 1
    tasks_a_job: int = 1  # More where no other job is there to keep the threads busy.
    read_ahead: int = READ_AHEAD


class Decoded(Protocol):
    """The values of some `slots`, to be taken as one batch or as examples, but not as both."""

    @property
    def slots(self) -> Slots: ...

    def batch(self) -> Any: ...

    def examples(self) -> Iterable[Any]: ...


Decode = Callable[[Reader, Slots], Job]  # The job gives a `Decoded`, or raises `RowError`.


class Decoder(Protocol):
    """The third part: from payloads and seeds to values, on threads."""

    @property
    def traits(self) -> Traits: ...

    def open(self, context: Context) -> Decode:
        """The function that makes one pass's jobs. Opening loads any kernels."""


class BatchStep(Protocol):
    """The fourth part: from a batch to a batch. The first step gets the `Decoded`."""

    def __call__(self, batch: Any, slots: Slots, /) -> Any: ...


class Nothing:
    """The item in place of one that skipping has left out, so that its step is still counted."""


class ReaderWrapper:
    """A `Reader` that leaves to another all but its `own` methods."""

    def __init__(self, reader: Any, **own: Callable[..., Any]) -> None:
        self.reader: Reader = reader
        vars(self).update(own)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.reader, name)


@dataclass(frozen=True)
class WrappedSource:
    """A `Source` whose readers go through `wrap`."""

    source: Source
    wrap: Callable[[Reader], Reader]

    @property
    def contents(self) -> Contents:
        return self.source.contents

    def open(self, shuffle: bool | str, num_workers: int = 1) -> Reader:
        return self.wrap(self.source.open(shuffle, num_workers))


def located(failure: RowError, reader: Reader, slots: Slots) -> TFBridgeError:
    """The error for users about one of these slots, with its record's place."""
    return failure.at(reader.describe(int(slots.records[failure.row])))
