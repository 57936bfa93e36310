"""`Mix`: several datasets as one, by weight."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tfbridge.arrays import bounds
from tfbridge.distributed.topology import Placement
from tfbridge.errors import ArgumentError, Unasked, UnaskedChoice, require_choice, require_int
from tfbridge.host.prefetch import READ_AHEAD
from tfbridge.loading.construction import (
    checked_resources,
    checked_skips,
    checked_window,
    device_step,
)
from tfbridge.loading.dataset import TFRecordShards
from tfbridge.loading.planned import PlannedDataset, epochs_of, pipeline_of
from tfbridge.loading.viewing.dataset import ViewableDataset, view_of
from tfbridge.pipeline.frames.layout import require_alike
from tfbridge.pipeline.mapping import BatchMap
from tfbridge.pipeline.mixing import MixedDecoder, MixedSource
from tfbridge.pipeline.pipeline import Pipeline
from tfbridge.pipeline.steps import Batching, Finishing
from tfbridge.plan.mixture import apportion
from tfbridge.plan.orders import Mixture, Order, StreamedMixture
from tfbridge.plan.views import View, Viewed

Value = TypeVar("Value")

_NO_SEED = Unasked(0)
_NO_REMAINDER = UnaskedChoice("repeat")
_DETECTED = Placement(None, None, None)


@TFRecordShards.register  # It goes wherever one does, and programs may ask with isinstance.
class Mix(PlannedDataset):
    """A dataset that draws from several others in proportion to their weights.

        dataset = Mix([web, code], [0.8, 0.2], batch_size=64)

    The datasets bring their files, features, transforms, views, caches and `on_error`. Order and
    batching are the mix's own. Settings such as `seed` and `rank` may be given to the mix, or alike
    to all of its datasets.

    Args:
        datasets: `TFRecordShards`, `TFDSDataset`s or `Frames` that yield alike, without
            `batch_size`.
        weights: each dataset's share of the records; they need not add up to 1.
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
        members, weights = _checked_members(datasets), _checked_weights(weights, len(datasets))
        placements = [epochs_of(dataset).state.placement for dataset in datasets]
        placement = _inherited("rank", Placement(rank, world_size, group), placements, _DETECTED)
        seeds = [member.order.settings()["seed"] for member in members]
        is_seeded = not isinstance(seed, Unasked)
        seed = _inherited("seed", require_int("seed", seed), seeds, 0, is_seeded)
        remainders = [member.batching.remainder for member in members]
        has_remainder = not isinstance(remainder, UnaskedChoice)
        remainder = _inherited("remainder", remainder, remainders, "repeat", has_remainder)
        batching = Batching(batch_size, collate_fn, remainder)
        limits = [member.skips.limit if member.skips else None for member in members]
        max_skipped = _inherited("max_skipped", max_skipped, limits, None)
        size = sum(member.order.size for member in members)
        size = size if epoch_size is None else require_int("epoch_size", epoch_size, 1)
        self._counts = counts = apportion(size, weights)
        for number, (weight, count) in enumerate(zip(weights, counts)):
            if weight and not count:
                raise ArgumentError(f"dataset {number} would get no record. Raise epoch_size.")
        traits = [member.decoder.traits for member in members]
        if batch_size and collate_fn is None and not any(own.runs_user_code for own in traits):
            require_alike([own.layout for own in traits])
        if collate_fn is None:
            _require_same_keys([member_traits.item_keys for member_traits in traits])
        source = MixedSource([member.source for member in members], counts)
        decoder = MixedDecoder([member.decoder for member in members], source.bases)
        window = checked_window(shuffle, shuffle_window, size, source.contents)
        order = _order(members, list(map(view_of, datasets)), counts, seed, window)
        skips = checked_skips(members[0].skips is not None, max_skipped)
        caches = tuple(cache for member in members for cache in member.caches)
        resources = checked_resources(
            _tightest(num_threads, [member.num_threads for member in members], None),
            _tightest(read_ahead, [member.read_ahead for member in members], READ_AHEAD),
        )
        last = device_step(_recipe_on_device(members), batching, skips)
        maps = _common_maps(members)
        watches = tuple(watch for member in members for watch in member.watches)
        parts = order, source, decoder, batching
        pipeline = Pipeline(*parts, *resources, skips, caches, last, maps, watches)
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
        source, chosen, allowed = "the Mix", given, [given, default]
    else:
        source, chosen, allowed = "dataset 0", of_datasets[0], of_datasets[:1]
    for number, value in enumerate(of_datasets):
        if value not in allowed:
            raise ArgumentError(
                f"{source} and dataset {number} differ in {name} ({chosen!r} and {value!r}), and a "
                "Mix has only one. Give it to the Mix alone, or the same to every dataset."
            )
    return chosen


def _tightest(given: Any, of_datasets: list[Any], default: Any) -> Any:
    """Return the mix's limit on a resource, or else the least that any dataset was given."""
    limits = (limit for limit in of_datasets if limit != default)
    return given if given != default else min(limits, default=default)


def _require_same_keys(keys: list[tuple[str, ...]]) -> None:
    """Raise if `Tokens` gives the datasets' items different keys, as it does for packed records."""
    if all(keys) and len(set(keys)) > 1:
        number = next(number for number, other in enumerate(keys) if other != keys[0])
        raise ArgumentError(
            f"dataset 0 gives {list(keys[0])} and dataset {number} gives {list(keys[number])}, "
            "which cannot share a batch. Give every Tokens an eos_id, unless its records hold "
            "packed position_ids, or give the Mix a collate_fn."
        )


def _order(
    members: list[Pipeline], views: list[View], counts: list[int], seed: int, window: int
) -> Order:
    for number, view in enumerate(views):
        if window and view.needs_random_access:
            raise ArgumentError(
                f"dataset {number} has {view.needs_random_access}, which needs random access, and "
                'shuffle="stream" reads in sequence. Give the Mix shuffle=True.'
            )
    # Weights hold for each epoch, so a weighted view is drawn from just as often as is needed.
    views = [v._replace(epoch_size=n or 1) if v.weights else v for v, n in zip(views, counts)]
    sizes = [view.num_draws for view in views]
    shard_bounds = [
        view.draw_bounds(member.source.contents.shard_bounds) + base
        for view, member, base in zip(views, members, bounds(sizes))
    ]
    draws: Order = Mixture(sum(counts), seed, shard_bounds, counts)
    if window:
        draws = StreamedMixture(sum(counts), seed, window, shard_bounds, counts)
    return draws if all(view.is_plain for view in views) else Viewed(draws, views)


def _common_maps(members: list[Pipeline]) -> tuple[BatchMap, ...]:
    for number, member in enumerate(members):
        if member.maps != members[0].maps:
            raise ArgumentError(
                f"datasets 0 and {number} differ in map_batches, and a batch holds samples of both."
                " Call map_batches on the Mix, or give a dataset's own work to its transform."
            )
    return members[0].maps


def _checked_members(datasets: Sequence[TFRecordShards]) -> list[Pipeline]:
    if not isinstance(datasets, Sequence) or not datasets:
        raise ArgumentError("Mix needs a list of datasets")
    members = []
    for number, dataset in enumerate(datasets):
        if not isinstance(dataset, ViewableDataset):
            raise ArgumentError(f"dataset {number} must be a TFRecordShards, TFDSDataset or Frames")
        members.append(member := pipeline_of(dataset))
        if member.batching.size is not None:
            raise ArgumentError(f"dataset {number} has batch_size set. Give that to the Mix.")
        if not dataset.num_records:
            raise ArgumentError(f"dataset {number} holds no records")
    if len({member.skips is None for member in members}) > 1:
        raise ArgumentError("the datasets of a Mix need the same on_error")
    return members


def _recipe_on_device(members: list[Pipeline]) -> Any:
    """The recipe that finishes all members' batches on a device, if they leave anything to it."""
    if all(member.device_step is None for member in members):
        return None
    step = members[0].device_step
    if not isinstance(step, Finishing) or len({m.decoder.traits.layout for m in members}) > 1:
        raise ArgumentError(
            "with on_device, the datasets of a Mix need recipes that give the same shapes, and "
            "that normalise and erase alike. Make them so, or drop on_device."
        )
    return step.recipe


def _checked_weights(weights: Sequence[float], count: int) -> list[float]:
    given = list(weights.tolist() if hasattr(weights, "tolist") else weights)
    is_sound = all(isinstance(w, numbers.Real) and 0 <= float(w) < math.inf for w in given)
    if len(given) != count or not is_sound or not any(given):
        raise ArgumentError(
            f"weights must be {count} numbers, none negative and not all 0, not {weights!r}"
        )
    return list(map(float, given))
