"""`Pipeline`: the parts of a dataset, together. `runner.py` makes a pass over them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from torch.utils.data import get_worker_info

from tfbridge.distributed.topology import Topology
from tfbridge.errors import ArgumentError, require_bytes, require_int
from tfbridge.features.cache import Cache
from tfbridge.host.prefetch import READ_AHEAD
from tfbridge.limits import LimitsSnapshot
from tfbridge.pipeline.batching import Batching
from tfbridge.pipeline.protocols import Decoder, Source, split_for_device
from tfbridge.pipeline.stages import RunsOn, Stage
from tfbridge.pipeline.watch import ChangeWatch
from tfbridge.pipeline.wrappers.sample_stages import SampleStageDecoder
from tfbridge.pipeline.wrappers.skip_log import SkipLog
from tfbridge.plan.orders import Order
from tfbridge.plan.schedule import Schedule

# Beyond these, more threads mostly hold more batches in memory.
_MAX_THREADS = 8
_MAX_IMAGE_THREADS = 32


@dataclass(frozen=True)
class Resources:
    """A dataset's `num_threads` and `read_ahead`, checked."""

    num_threads: int | None = None
    read_ahead: int = READ_AHEAD

    def __post_init__(self) -> None:
        if self.num_threads is not None:
            object.__setattr__(self, "num_threads", require_int("num_threads", self.num_threads, 1))
        object.__setattr__(self, "read_ahead", require_bytes("read_ahead", self.read_ahead))


@dataclass(frozen=True)
class Pipeline:
    """Everything that decides a pass, except the epoch and the rank. It holds no file open.

    Attributes:
        order, source, decoder, stages: the parts, in the order in which a sample meets them.
        batching: gives the collation, which runs after the stages for samples.
        resources: the threads and the memory that a pass may use.
        skip_log: counts the damaged records of a dataset that skips them. Otherwise None.
        caches: those that the source and the decoder use.
        watches: notice changes to the user's transforms.
        limits: carries the values of `set_limits` to spawned workers.
    """

    order: Order
    source: Source[Any]
    decoder: Decoder[Any]
    stages: tuple[Stage, ...] = ()
    batching: Batching = field(default_factory=Batching)
    resources: Resources = field(default_factory=Resources)
    skip_log: SkipLog | None = None
    caches: tuple[Cache, ...] = ()
    watches: tuple[ChangeWatch, ...] = ()
    limits: LimitsSnapshot = field(default_factory=LimitsSnapshot)

    def __post_init__(self) -> None:
        if self.device_stages and self.batching.collate_fn is not None:
            raise ArgumentError(
                "a collate_fn would get images that on_device has not finished yet. Drop one of "
                "them, or apply the function to each batch in the training loop."
            )

    @property
    def sample_stages(self) -> tuple[Stage, ...]:
        """The stages that take one sample."""
        return tuple(stage for stage in self.stages if stage.per_sample)

    @property
    def batch_stages(self) -> tuple[Stage, ...]:
        """The user's functions of a batch. They follow any `device_stages`."""
        return tuple(
            stage
            for stage in self.stages
            if not stage.per_sample and stage.runs_on is not RunsOn.DEVICE
        )

    @property
    def host_stages(self) -> tuple[Stage, ...]:
        """The stages that take a batch on the host."""
        return () if self.device_stages else self.batch_stages

    @property
    def device_stages(self) -> tuple[Stage, ...]:
        """The stages that finish a batch on the device of a `Loader`."""
        return tuple(stage for stage in self.stages if stage.runs_on is RunsOn.DEVICE)

    def decoder_with_sample_stages(self) -> Decoder[Any]:
        """Return the decoder whose samples have been through the stages for samples.

        Skipping and mixing wrap this one: such a stage may find damage, and each dataset of a
        mixture has its own.
        """
        decoder = self.decoder
        for stage in self.sample_stages:
            decoder = SampleStageDecoder(decoder, stage)
        return decoder

    def finishing_on_device(self) -> Pipeline | None:
        """Return a pipeline that gives the same batches, and leaves work to a device, or None."""
        if self.device_stages or self.sample_stages or self.batching.collate_fn is not None:
            return None
        split = split_for_device(self.decoder)
        if split is None:
            return None
        decoder, stage = split
        return replace(self, decoder=decoder, stages=(stage, *self.stages))

    def refuse_device_stages(self) -> None:
        """Raise if there are any. Only a `Loader` runs them."""
        if self.device_stages:
            raise ArgumentError(
                "a recipe with on_device is finished by tfbridge.Loader, and gives unfinished "
                "images anywhere else. Use Loader(TFRecordShards(...), device=...), or drop "
                "on_device."
            )

    def schedule(self, topology: Topology, start: int = 0) -> Schedule:
        """Return a rank's places in an epoch, from the position `start` on."""
        return Schedule(
            num_records=self.order.size,
            batch_size=self.batching.size or 1,
            remainder=self.batching.remainder,
            rank=topology.rank,
            world_size=topology.world_size,
            start=start,
        )

    def num_threads(self, cores: int) -> int:
        """Return the number of threads for this process, in a rank that has so many cores."""
        if self.resources.num_threads:
            return self.resources.num_threads
        if worker := get_worker_info():
            cores //= worker.num_workers
        most = _MAX_IMAGE_THREADS if self.decoder.job_limits.decodes_images else _MAX_THREADS
        # Under random access to a remote store, each thread mostly waits for its requests.
        waits_for_network = self.source.info.is_remote and self.order.shuffle != "stream"
        least = _MAX_THREADS if waits_for_network else 1
        return max(min(cores, most), least)
