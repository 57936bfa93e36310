"""`Mix`: several datasets as one, by weight."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfbridge.arrays import Ints
from tfbridge.errors import ArgumentError, CorruptRecordError, require_choice, require_int
from tfbridge.host.prefetch import Job
from tfbridge.loading.construction import checked_batching, checked_window
from tfbridge.loading.dataset import TFRecordShards
from tfbridge.pipeline.decoders import Decoded, Rendered
from tfbridge.pipeline.epoch_state import EpochState
from tfbridge.pipeline.pipeline import Pipeline
from tfbridge.pipeline.skipping import Skips
from tfbridge.pipeline.topology import Placement
from tfbridge.plan.mixture import MixedOrder, apportion
from tfbridge.plan.schedule import Slots
from tfbridge.plan.tape import Tape
from tfbridge.recipes.recipe import Recipe
from tfbridge.records.sources.catalog import Catalog
from tfbridge.records.sources.held_windows import HeldWindows
from tfbridge.records.sources.slow_storage import warn_if_slow


class Mix(TFRecordShards):
    """Draws from several datasets in proportion to their weights, with one plan for all.

        dataset = Mix([web, code], [0.8, 0.2], batch_size=64)

    The datasets bring their files, features, transforms, caches and `on_error`. Order, batching
    and ranks are the mix's own, and mean what they do for `TFRecordShards`.

    Args:
        weights: each dataset's share of the records; they need not add up to 1.
        epoch_size: records in an epoch, over all ranks; by default as many as the datasets have.
        shuffle: True or "stream".
    """

    def __init__(
        self,
        datasets: Sequence[TFRecordShards],
        weights: Sequence[float],
        *,
        epoch_size: int | None = None,
        batch_size: int | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        shuffle: bool | str = True,
        shuffle_window: int | None = None,
        seed: int = 0,
        remainder: str = "repeat",
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        num_threads: int | None = None,
        max_skipped: float | None = None,
    ) -> None:
        require_choice("shuffle", shuffle, (True, "stream"))
        batching = checked_batching(batch_size, collate_fn, seed, remainder, num_threads)
        sources, weights = _checked_sources(datasets), _checked_weights(weights, len(datasets))
        if max_skipped is not None and sources[0].skips is None:
            raise ArgumentError('max_skipped needs datasets with on_error="skip"')
        total = sum(source.catalog.num_records for source in sources)
        total = total if epoch_size is None else require_int("epoch_size", epoch_size, 1)
        catalog = _Catalogs([source.catalog for source in sources], apportion(total, weights))
        for number, (weight, count) in enumerate(zip(weights, catalog.counts)):
            if weight and not count:
                raise ArgumentError(f"dataset {number} would get no record. Raise epoch_size.")
        for source in sources if shuffle is True else ():
            warn_if_slow(source.catalog)
        self._state = EpochState(Placement(rank, world_size, group))
        self._pipeline = _MixedPipeline(
            catalog=catalog,  # type: ignore[arg-type]
            reads=sources[0].reads,
            transform=None if _fill_alike(sources) else _source_transform,
            shuffle=shuffle,
            window=checked_window(shuffle, shuffle_window, catalog),
            backend=sources[0].backend,
            skips=Skips(max_skipped) if sources[0].skips else None,
            sources=[dataclasses.replace(source, shuffle=shuffle) for source in sources],
            **batching,
        )

    @property
    def counts(self) -> list[int]:
        """The records that each dataset gives to an epoch."""
        return list(self._pipeline.catalog.counts)  # type: ignore[attr-defined]

    @property
    def cached_bytes(self) -> int:
        sources = self._pipeline.sources  # type: ignore[attr-defined]
        return sum(source.cache.used_bytes for source in sources if source.cache)


def _checked_sources(datasets: Sequence[TFRecordShards]) -> list[Pipeline]:
    if not isinstance(datasets, Sequence) or not datasets:
        raise ArgumentError("Mix needs a list of datasets")
    for number, dataset in enumerate(datasets):
        if not isinstance(dataset, TFRecordShards) or isinstance(dataset, Mix):
            raise ArgumentError(f"dataset {number} must be a TFRecordShards or a TFDSDataset")
        if dataset._pipeline.batch_size is not None:
            raise ArgumentError(f"dataset {number} has batch_size set. Give that to the Mix.")
        if dataset._pipeline.device_recipe is not None:
            raise ArgumentError(f"dataset {number} has a recipe with on_device; a Mix cannot")
        if not dataset.num_records:
            raise ArgumentError(f"dataset {number} holds no records")
    if len({dataset._pipeline.skips is None for dataset in datasets}) > 1:
        raise ArgumentError("the datasets of a Mix need the same on_error")
    return [dataset._pipeline for dataset in datasets]


def _checked_weights(weights: Sequence[float], count: int) -> list[float]:
    given = list(weights.tolist() if hasattr(weights, "tolist") else weights)
    is_sound = all(isinstance(w, numbers.Real) and 0 <= float(w) < math.inf for w in given)
    if len(given) != count or not is_sound or not any(given):
        raise ArgumentError(
            f"weights must be {count} numbers, none negative and not all 0, not {weights!r}"
        )
    return list(map(float, given))


def _fill_alike(sources: Sequence[Pipeline]) -> bool:
    """Small records from one kind of recipe, for which going through examples would be slow."""
    recipes = [own.reads for own in sources if isinstance(own.reads, Recipe)]
    kinds = {(type(recipe), tuple(recipe._outputs())) for recipe in recipes}
    return len(recipes) == len(sources) and len(kinds) == 1 and not recipes[0]._decodes_images


def _source_transform(_: Any) -> Any:
    raise AssertionError("each source applies its own")


class _Catalogs:
    """What a pipeline asks of a catalog. Records are numbered through all the sources."""

    def __init__(self, catalogs: list[Catalog], counts: list[int]) -> None:
        self.catalogs, self.counts, self.num_records = catalogs, counts, sum(counts)
        self.bases = np.cumsum([0, *(own.num_records for own in catalogs)])
        self.num_bytes = sum(n * c.num_bytes // c.num_records for n, c in zip(counts, catalogs))
        self.is_remote = any(own.is_remote for own in catalogs)

    @property
    def digest(self) -> str:
        parts = (f"{own.digest}:{count}" for own, count in zip(self.catalogs, self.counts))
        return hashlib.sha256(",".join(parts).encode()).hexdigest()[:32]

    def divided(self, records: Ints) -> list[tuple[int, Ints]]:
        """Each source that has some of the records, and their rows."""
        sources = np.searchsorted(self.bases, records, "right") - 1
        return [(own, np.flatnonzero(sources == own)) for own in np.unique(sources).tolist()]


@dataclasses.dataclass(frozen=True)
class _MixedPipeline(Pipeline):
    sources: Sequence[Pipeline] = ()

    @property
    def _mixed(self) -> _Catalogs:
        return self.catalog  # type: ignore[return-value]

    def catalogs(self) -> list[Catalog]:
        return self._mixed.catalogs

    def order(self, epoch: int) -> MixedOrder:
        bounds = [c.first_records + base for c, base in zip(self.catalogs(), self._mixed.bases)]
        return MixedOrder(bounds, self._mixed.counts, self.seed, epoch)

    def tapes(self, epoch: int) -> list[Tape]:
        return self.order(epoch).tapes()

    def decoder(self, windows: HeldWindows | None = None, base: int = 0) -> Any:
        bases = self._mixed.bases.tolist()
        decoders = [source.decoder(windows, own) for source, own in zip(self.sources, bases)]
        return _MixedDecoder(self._mixed, decoders)

    def is_cached(self, records: Ints) -> bool:
        return all(
            self.sources[source].is_cached(records[rows] - self._mixed.bases[source])
            for source, rows in self._mixed.divided(records)
        )

    @property
    def decodes_images(self) -> bool:
        return any(source.decodes_images for source in self.sources)

    def transformed(self, example: Any, record: int, seed: int) -> Any:
        source = int(np.searchsorted(self._mixed.bases, record, "right")) - 1
        base = int(self._mixed.bases[source])
        return _renumbered(base, self.sources[source].transformed, example, record - base, seed)


def _renumbered(base: int, work: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return work(*arguments)
    except CorruptRecordError as error:
        if error._record is not None:
            error._record += base
        raise


class _MixedDecoder(NamedTuple):
    catalogs: _Catalogs
    decoders: list[Any]

    def job(self, slots: Slots, num_threads: int) -> Job:
        parts = []
        tasks: list[Any] = []
        for source, rows in self.catalogs.divided(slots.records):
            base, own = int(self.catalogs.bases[source]), slots.rows(rows)
            job = self.decoders[source].job(own._replace(records=own.records - base), num_threads)
            parts.append((rows, base, job.finish, slice(len(tasks), len(tasks) + len(job.tasks))))
            tasks += [functools.partial(_renumbered, base, task) for task in job.tasks]

        def finish(results: list[Any]) -> _Mixed:
            decoded = [_renumbered(base, own, results[span]) for _, base, own, span in parts]
            return _Mixed(decoded, np.argsort(np.concatenate([part[0] for part in parts])))

        return Job(tasks, finish)


class _Mixed(NamedTuple):
    parts: list[Any]
    order: Ints

    def batch(self) -> Any:
        """Only of recipes that fill alike."""
        arrays = [np.concatenate(own)[self.order] for own in zip(*(p.arrays for p in self.parts))]
        whole: Decoded = Rendered(self.parts[0].recipe, arrays)
        return whole.batch()

    def examples(self) -> Sequence[Any]:
        examples = [example for part in self.parts for example in part.examples()]
        return [examples[row] for row in self.order.tolist()]
