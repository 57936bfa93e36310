"""`Mix`: several datasets as one, by weight."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tfbridge.arrays import run_bounds
from tfbridge.datasets.base import PlannedDataset, epochs_of, pipeline_of
from tfbridge.datasets.options import ErrorOptions, OrderOptions
from tfbridge.datasets.sampling.dataset import SelectableDataset, sampling_of
from tfbridge.datasets.shards import TFRecordShards
from tfbridge.distributed.topology import Placement
from tfbridge.errors import ArgumentError, DefaultInt, DefaultStr, require_choice, require_int
from tfbridge.host.prefetch import READ_AHEAD
from tfbridge.pickling import pickled_publicly
from tfbridge.pipeline.batching import Batching
from tfbridge.pipeline.definition import Pipeline, Resources
from tfbridge.pipeline.stages import Stage
from tfbridge.pipeline.wrappers.mixing import MixedDecoder, MixedSource
from tfbridge.plan.mixture import apportion
from tfbridge.plan.orders import Mixture, Order, StreamedMixture
from tfbridge.plan.sampling import SampledOrder, Sampling

Value = TypeVar("Value")

_NO_SEED = DefaultInt(0)
_NO_REMAINDER = DefaultStr("repeat")
_DETECTED = Placement(None, None, None)


@pickled_publicly
@TFRecordShards.register  # It goes wherever one does, and programs may ask with isinstance.
class Mix(PlannedDataset):
    """A dataset that draws from several others in proportion to their weights.

        dataset = Mix([web, code], [0.8, 0.2], batch_size=64)

    The datasets bring their files, features, transforms, selections, caches and `on_error`. Order
    and batching are the mix's own. Settings such as `seed` and `rank` may be given to the mix, or
    alike to all of its datasets.

    Args:
        datasets: `TFRecordShards`, `TFDSDataset`s or `Frames` that yield alike, without
            `batch_size`.
        weights: each dataset's share of the samples; they need not add up to 1. For shares of
            tokens, give it `packed()` datasets.
        epoch_size: records in an epoch, over all ranks; by default as many as the datasets have.
        shuffle: True or "stream".
        batch_size, collate_fn, shuffle_window, seed, remainder, rank, world_size, group,
        num_threads, max_skipped, read_ahead: as for `TFRecordShards`.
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
        seed: int = _NO_SEED,
        remainder: str = _NO_REMAINDER,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        num_threads: int | None = None,
        max_skipped: float | None = None,
        read_ahead: int = READ_AHEAD,
    ) -> None:
        require_choice("shuffle", shuffle, (True, "stream"))
        members = _checked_members(datasets)
        weights = _checked_weights(weights, len(datasets))

        # Some settings may come from the members.
        placements = [epochs_of(dataset).state.placement for dataset in datasets]
        placement = _inherited("rank", Placement(rank, world_size, group), placements, _DETECTED)
        seeds = [member.order.settings()["seed"] for member in members]
        has_seed = not isinstance(seed, DefaultInt)
        seed = _inherited("seed", require_int("seed", seed), seeds, 0, has_seed)
        remainders = [member.batching.remainder for member in members]
        has_remainder = not isinstance(remainder, DefaultStr)
        remainder = _inherited("remainder", remainder, remainders, "repeat", has_remainder)
        skip_limits = [
            member.skip_log.max_skipped if member.skip_log else None for member in members
        ]
        max_skipped = _inherited("max_skipped", max_skipped, skip_limits, None)
        ordering = OrderOptions(shuffle, seed, shuffle_window)
        batching = Batching(batch_size, collate_fn, remainder)
        errors = ErrorOptions("skip" if members[0].skip_log else "raise", max_skipped)
        resources = _shared_resources(members, Resources(num_threads, read_ahead))

        self._counts = _counts_per_epoch(members, weights, epoch_size)
        decoders = [member.decoder_with_sample_stages() for member in members]
        if collate_fn is None:
            outputs = [decoder.output for decoder in decoders]
            outputs[0].assembler.require_mixable(outputs, is_batched=batch_size is not None)
        source = MixedSource([member.source for member in members], self._counts)
        window = ordering.window_for(sum(self._counts), source.info)
        samplings = [sampling_of(dataset) for dataset in datasets]
        pipeline = Pipeline(
            order=_order(members, samplings, self._counts, seed, window),
            source=source,
            decoder=MixedDecoder(decoders, source.bases),
            stages=(*_common_device_stages(members), *_common_batch_stages(members)),
            batching=batching,
            resources=resources,
            skip_log=errors.create_skip_log(),
            caches=tuple(cache for member in members for cache in member.caches),
            watches=tuple(watch for member in members for watch in member.watches),
        )
        super().__init__(placement, pipeline)

    @property
    def counts(self) -> list[int]:
        """The records that each dataset gives to an epoch."""
        return list(self._counts)


def _inherited(
    name: str, given: Value, of_datasets: list[Value], default: Value, is_given: bool = False
) -> Value:
    """Return the mix's setting, or else the one that its datasets share. Raise on a conflict."""
    if is_given or given != default:
        source = "the Mix"
        chosen = given
        allowed = [given, default]
    else:
        source = "dataset 0"
        chosen = of_datasets[0]
        allowed = [chosen]
    for number, value in enumerate(of_datasets):
        if value not in allowed:
            raise ArgumentError(
                f"{source} and dataset {number} differ in {name} ({chosen!r} and {value!r}), and a "
                "Mix has only one. Give it to the Mix alone, or the same to every dataset."
            )
    return chosen


def _shared_resources(members: list[Pipeline], given: Resources) -> Resources:
    """Return the mix's limits. Where it was given none, take the least that a dataset was given."""
    num_threads = given.num_threads
    if num_threads is None:
        counts = [member.resources.num_threads for member in members]
        num_threads = min(filter(None, counts), default=None)
    read_ahead = given.read_ahead
    if read_ahead == READ_AHEAD:
        budgets = {member.resources.read_ahead for member in members} - {READ_AHEAD}
        read_ahead = min(budgets, default=READ_AHEAD)
    return Resources(num_threads, read_ahead)


def _counts_per_epoch(
    members: list[Pipeline], weights: list[float], epoch_size: int | None
) -> list[int]:
    if epoch_size is None:
        epoch_size = sum(member.order.size for member in members)
    counts = apportion(require_int("epoch_size", epoch_size, 1), weights)
    for number, (weight, count) in enumerate(zip(weights, counts)):
        if weight and not count:
            raise ArgumentError(f"dataset {number} would get no record. Raise epoch_size.")
    return counts


def _order(
    members: list[Pipeline], samplings: list[Sampling], counts: list[int], seed: int, window: int
) -> Order:
    """Return the order of a mixture. `window` is 0 unless it is streamed."""
    for number, sampling in enumerate(samplings):
        if window and sampling.needs_random_access:
            raise ArgumentError(
                f"dataset {number} has {sampling.needs_random_access}, which needs random access, "
                'and shuffle="stream" reads in sequence. Give the Mix shuffle=True.'
            )
    # Weights hold for each epoch, so a weighted dataset is drawn from just as often as is needed.
    samplings = [
        sampling._replace(epoch_size=count or 1) if sampling.weights else sampling
        for sampling, count in zip(samplings, counts)
    ]
    first_draws = run_bounds([sampling.num_draws for sampling in samplings])
    shard_bounds = [
        sampling.draw_bounds(member.source.info.shard_bounds) + first_draw
        for sampling, member, first_draw in zip(samplings, members, first_draws)
    ]
    draws: Order
    if window:
        draws = StreamedMixture(sum(counts), seed, window, shard_bounds, counts)
    else:
        draws = Mixture(sum(counts), seed, shard_bounds, counts)
    if all(sampling.is_plain for sampling in samplings):
        return draws
    return SampledOrder(draws, samplings)


def _common_batch_stages(members: list[Pipeline]) -> tuple[Stage, ...]:
    for number, member in enumerate(members):
        if member.batch_stages != members[0].batch_stages:
            raise ArgumentError(
                f"datasets 0 and {number} differ in map_batches, and a batch holds samples of both."
                " Call map_batches on the Mix, or give a dataset's own work to its transform."
            )
    return members[0].batch_stages


def _checked_members(datasets: Sequence[TFRecordShards]) -> list[Pipeline]:
    if not isinstance(datasets, Sequence) or not datasets:
        raise ArgumentError("Mix needs a list of datasets")
    members = []
    for number, dataset in enumerate(datasets):
        if not isinstance(dataset, SelectableDataset):
            raise ArgumentError(f"dataset {number} must be a TFRecordShards, TFDSDataset or Frames")
        member = pipeline_of(dataset)
        members.append(member)
        if member.batching.size is not None:
            raise ArgumentError(f"dataset {number} has batch_size set. Give that to the Mix.")
        if not dataset.num_records:
            raise ArgumentError(f"dataset {number} holds no records")
    if len({member.skip_log is None for member in members}) > 1:
        raise ArgumentError("the datasets of a Mix need the same on_error")
    return members


def _common_device_stages(members: list[Pipeline]) -> tuple[Stage, ...]:
    """Return the stages that finish the batches of all members on a device."""
    first = members[0]
    if not any(member.device_stages for member in members):
        return ()
    for member in members:
        fits_in_batch = first.decoder.output.can_merge_with(member.decoder.output)
        if member.device_stages != first.device_stages or not fits_in_batch:
            raise ArgumentError(
                "with on_device, the datasets of a Mix need recipes that give the same shapes, and "
                "that normalise and erase alike. Make them so, or drop on_device."
            )
    return first.device_stages


def _checked_weights(weights: Sequence[float], count: int) -> list[float]:
    given = list(weights.tolist() if hasattr(weights, "tolist") else weights)
    are_valid = all(
        isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf for weight in given
    )
    if len(given) != count or not are_valid or not any(given):
        raise ArgumentError(
            f"weights must be {count} numbers, none negative and not all 0, not {weights!r}"
        )
    return list(map(float, given))
