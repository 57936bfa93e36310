"""The stored form of a place in a run (see docs/training.md), and what it may be loaded into."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tfbridge.distributed.agreement import Claim
from tfbridge.errors import ArgumentError, require_int
from tfbridge.pipeline.definition import Pipeline
from tfbridge.pipeline.protocols import SourceInfo
from tfbridge.plan.sampling import SAMPLING_KEYS
from tfbridge.plan.schedule import ReshardHistory

_VERSION = 1
_ADVICE = (
    "Its position means other records here. Build the dataset as it was, or start an epoch "
    "afresh with set_epoch instead of loading the state."
)


def make_state(pipeline: Pipeline, epoch: int, **place: Any) -> dict[str, Any]:
    """A state: its version, the place in a run, and what identifies the order and the data."""
    info = pipeline.source.info
    state = {"version": _VERSION, "epoch": epoch, **place, **_identity(pipeline)}
    if any(info.samples):
        state["samples"] = list(info.samples)
    if info.mix_counts:
        state["mix_counts"] = list(info.mix_counts)
    return state


def read_state(pipeline: Pipeline, state: Any, counter: str) -> tuple[int, int]:
    """Return the epoch and the named counter of a state that was saved from the same order."""
    expected = _identity(pipeline)
    version = state.get("version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > _VERSION:
        raise ArgumentError(
            f"the state has version {version}, and this tfbridge reads up to {_VERSION}. "
            "Upgrade tfbridge."
        )
    required = {"epoch", counter, *expected} - {"shuffle_window", *SAMPLING_KEYS}
    if version != _VERSION or not state.keys() >= required:
        found = f"the keys {list(state)}" if isinstance(state, Mapping) else type(state).__name__
        raise ArgumentError(f"expected what this loader's state_dict() returned, found {found}")
    if any(state.get(key) != expected.get(key) for key in ("num_records", "frame_counts")):
        del expected["data"]  # It would say nothing more.
    elif state["data"] != expected["data"]:
        _refuse_other_weights(state, pipeline.source.info)
    require_same(state, {**dict.fromkeys(SAMPLING_KEYS), **expected}, _ADVICE)
    _refuse_rewritten_files(state, pipeline.source.info)
    return (
        require_int("the state's epoch", state["epoch"], 0),
        require_int(f"the state's {counter}", state[counter], 0),
    )


def claim_of(pipeline: Pipeline, epoch: int, position: int = 0) -> Claim:
    """Return what all ranks must agree on to divide the records of a pass among them."""
    settings = _identity(pipeline)
    settings["weights of the Mix"] = list(pipeline.source.info.mix_counts)
    settings["batch_size"] = pipeline.batching.size
    settings["remainder"] = pipeline.batching.remainder
    place = {"epoch": epoch, "position": position}
    if not settings["shuffle"]:  # Then these decide only the augmentations.
        del settings["seed"], place["epoch"]
    return Claim.of(settings, place)


def read_divisions(state: Mapping[str, Any], position: int) -> ReshardHistory:
    """The `ReshardHistory` of a streamed or bucketed state, checked against its position."""
    stored = state.get("divisions")
    try:
        divisions = tuple((int(start), int(ranks)) for start, ranks in stored)  # type: ignore[union-attr]
    except (TypeError, ValueError):
        divisions = ((-1, 0),)
    stops = [*(start for start, _ in divisions), position]
    steps = zip(divisions, stops[1:])
    if stops[0] != 0 or any(
        n < 1 or stop < start or (stop - start) % n for (start, n), stop in steps
    ):
        raise ArgumentError(f"the state is damaged: divisions={stored!r} at position {position}")
    return divisions


def require_same(state: Mapping[str, Any], expected: dict[str, Any], advice: str) -> None:
    """Raise, naming each difference, unless the state has the `expected` values."""
    differences = [
        _difference(key, state.get(key), value)
        for key, value in expected.items()
        if state.get(key) != value
    ]
    if differences:
        raise ArgumentError(f"the state was saved with {' and '.join(differences)}. {advice}")


def _refuse_other_weights(state: Mapping[str, Any], info: SourceInfo) -> None:
    """Raise if a mixture's weights are, or may be, why its digest differs from the state's."""
    counts = list(info.mix_counts)
    saved = state.get("mix_counts")
    if counts and saved is None:  # Version 0.1 did not record them.
        raise ArgumentError(f"the state was saved with other weights, or other data. {_ADVICE}")
    if counts and saved != counts:
        raise ArgumentError(
            f"the state was saved with other weights: the datasets of the Mix gave an epoch "
            f"{saved} records, and now give it {counts}. {_ADVICE}"
        )


def _refuse_rewritten_files(state: Mapping[str, Any], info: SourceInfo) -> None:
    """Raise if files that are stored as they were when the state was saved have other samples."""
    for saved, now in zip(state.get("samples") or (), info.samples):
        is_comparable = str(saved).partition(":")[0] == now.partition(":")[0]
        if is_comparable and saved != now:
            raise ArgumentError(
                "the state was saved with other data (the files have the same sizes, but have "
                f"been rewritten). {_ADVICE}"
            )


def _difference(key: str, saved: Any, now: Any) -> str:
    if key == "data":
        return "other data (as many records, but the files differ in content or order)"
    if key not in SAMPLING_KEYS:
        return f"{key}={saved!r} (now {now!r})"
    article, other = ("a ", "another") if key == "selection" else ("", "other")
    if saved and now:
        return f"{other} {key}"
    return f"{article}{key} (now none)" if saved else f"no {key}"


def _identity(pipeline: Pipeline) -> dict[str, Any]:
    info, is_streamed = pipeline.source.info, pipeline.order.shuffle == "stream"
    return {
        **pipeline.order.settings(),
        "data": info.digest + info.stream_mark * is_streamed,
    }
