"""The protocols of a source and of a decoder.

A part lives on a dataset, so it can be pickled and holds nothing open. Whatever one pass needs,
such as files and buffers, comes from its `open` method.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, runtime_checkable

from tfbridge.arrays import Ints
from tfbridge.errors import RowError, TFBridgeError
from tfbridge.host.buffers import PAGEABLE, HostMemory
from tfbridge.host.prefetch import READ_AHEAD, Job
from tfbridge.pipeline.outputs import OutputSpec
from tfbridge.pipeline.stages import Stage
from tfbridge.plan.schedule import BatchIndices, EpochPlan, RecordRun
from tfbridge.records.sources.catalog import Catalog
from tfbridge.records.sources.held_windows import Preloaded

# What a source reads for a batch: `Payloads` for whole records, `FramePayloads` for frames.
Payload = TypeVar("Payload", covariant=True)
DecoderInput = TypeVar("DecoderInput", contravariant=True)


class SourceInfo(NamedTuple):
    """What is known about a source without reading it.

    Attributes:
        shard_bounds: the first sample of each run that is read in sequence, and then the end.
        num_bytes: the size of an epoch, uncompressed.
        digest: identifies the data in saved states.
        is_remote: whether reads go over a network.
        slowness: the reason why a global shuffle would be very slow, if there is one.
        stream_mark: added to the digest under a streaming shuffle, if that order depends on more.
        samples: the `Catalog.samples` hash of each dataset in the source.
        mix_counts: for a mixture, the number of samples that each dataset gives an epoch.
        catalogs: the files of each dataset in the source.
    """

    shard_bounds: Ints
    num_bytes: int
    digest: str
    is_remote: bool
    slowness: str | None
    stream_mark: str = ""
    samples: tuple[str, ...] = ()
    mix_counts: tuple[int, ...] = ()
    catalogs: tuple[Catalog, ...] = ()


class Prefetcher(Protocol):
    """Prepares for reads that will come soon. Both methods return at once, on one thread."""

    def advise(self, samples: Ints) -> None:
        """Start to bring these samples into the page cache, where their files allow that."""

    def preload(self, runs: Sequence[RecordRun], wants_memory: bool) -> Preloaded:
        """Start to load one window of a streaming shuffle.

        Without `wants_memory`, the window is held in memory only if there is no other good way.
        """


class Reader(Protocol[Payload]):
    """A source that is open for one pass. Any thread may call `read`."""

    @property
    def prefetcher(self) -> Prefetcher | None:
        """What prepares for coming reads, or None if this reader gains nothing from that."""

    def read(self, indices: BatchIndices) -> Payload:
        """Read and check the samples. Raise `RowError` if one of them is damaged."""

    def sizes(self, samples: Ints) -> Ints:
        """Return about how many bytes `read` takes for each sample."""

    def describe(self, sample: int) -> str:
        """Say where a sample is stored, for error messages."""

    def close(self) -> None:
        """Close every file and end every thread."""


class Source(Protocol[Payload]):
    """Turns sample numbers into checked payloads. A sample may span several records."""

    @property
    def info(self) -> SourceInfo:
        """What is known about the samples without reading them."""

    def open(self, shuffle: bool | str, num_workers: int = 1) -> Reader[Payload]:
        """Return a reader for this kind of order, in one of the rank's `num_workers` processes."""


class ReaderWrapper(Generic[Payload]):
    """A `Reader` that passes every call on to another. Subclasses override what they change."""

    def __init__(self, reader: Reader[Payload]) -> None:
        self.reader = reader

    @property
    def prefetcher(self) -> Prefetcher | None:
        return self.reader.prefetcher

    def read(self, indices: BatchIndices) -> Payload:
        return self.reader.read(indices)

    def sizes(self, samples: Ints) -> Ints:
        return self.reader.sizes(samples)

    def describe(self, sample: int) -> str:
        return self.reader.describe(sample)

    def close(self) -> None:
        self.reader.close()


class JobLimits(NamedTuple):
    """How many samples one of a decoder's jobs should hold.

    Attributes:
        decodes_images: whether each sample is much work, so that many threads pay off.
        max_samples, max_bytes: a dataset without a batch size is still decoded in groups. These
            limit a group's samples and its stored bytes.
        max_bundled_samples: small batches may share a job, up to this many samples.
    """

    decodes_images: bool = False
    max_samples: int = 256
    max_bytes: int = 8 << 20
    max_bundled_samples: int = 0


class PassContext(NamedTuple):
    """What a decoder may know about the pass that opens it."""

    plan: EpochPlan | None = None  # None under random access.
    num_threads: int = 1
    tasks_per_job: int = 1  # More than 1 where no other job keeps the threads busy.
    read_ahead: int = READ_AHEAD
    memory: HostMemory = PAGEABLE  # For the arrays of the batches that it hands on.


# Makes the job that reads and decodes some samples. It gives a `DecodedBatch` or a `RowError`.
MakeJob = Callable[[Reader[DecoderInput], BatchIndices], Job]


class Decoder(Protocol[DecoderInput]):
    """Turns payloads and seeds into a `DecodedBatch`, on threads."""

    @property
    def output(self) -> OutputSpec:
        """What it gives for each sample."""

    @property
    def job_limits(self) -> JobLimits:
        """How large its jobs should be."""

    def open(self, context: PassContext) -> MakeJob[DecoderInput]:
        """Load any kernels, and return the function that makes the jobs of one pass."""


@runtime_checkable
class SplitsForDevice(Protocol):
    """A decoder that may be able to leave its last steps to a device, with the same results."""

    def split_for_device(self) -> tuple[Decoder[Any], Stage] | None:
        """Return a decoder of smaller, unfinished batches and the stage that finishes them."""


def split_for_device(decoder: Decoder[Any]) -> tuple[Decoder[Any], Stage] | None:
    """Do `SplitsForDevice.split_for_device`, or return None for any other decoder."""
    return decoder.split_for_device() if isinstance(decoder, SplitsForDevice) else None


def add_sample_location(
    failure: RowError, reader: Reader[object], indices: BatchIndices
) -> TFBridgeError:
    """Return the error that users see: `failure`, preceded by where its sample is stored."""
    sample = int(indices.records[failure.row])
    return failure.at(reader.describe(sample))
