"""Saved states: a place in a run, and the checks that it is loaded into the same order and data.

docs/training.md has the format.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tfbridge.distributed.agreement import Claim
from tfbridge.errors import ArgumentError, require_int
from tfbridge.pipeline.definition import Pipeline
from tfbridge.pipeline.protocols import SourceInfo
from tfbridge.plan.sampling import SAMPLING_KEYS
from tfbridge.plan.schedule import ReshardHistory

State = Mapping[str, Any]

_VERSION = 1
_DIGEST_KEYS = (*SAMPLING_KEYS, "packing")  # Only some states have them.
_SOURCE_KEYS = "num_records", "frame_counts", "packing"  # They say what the samples are.
_ADVICE = (
    "Its position means other records here. Build the dataset as it was, or start an epoch "
    "afresh with set_epoch instead of loading the state."
)


def make_state(pipeline: Pipeline, epoch: int, **place: object) -> dict[str, Any]:
    """Return a state: its version, the `place` in an epoch, and what identifies order and data."""
    info = pipeline.source.info
    state = {"version": _VERSION, "epoch": epoch, **place, **_identity(pipeline)}
    if any(info.samples):
        state["samples"] = list(info.samples)
    if info.mix_counts:
        state["mix_counts"] = list(info.mix_counts)
    return state


def read_state(pipeline: Pipeline, state: State, counter: str) -> tuple[int, int]:
    """Return a state's epoch and its value under `counter`. Raise if it is of another order."""
    expected = _identity(pipeline)
    optional_keys = {"shuffle_window", *_DIGEST_KEYS}
    _require_format(state, {"epoch", counter, *expected} - optional_keys)
    if any(state.get(key) != expected.get(key) for key in _SOURCE_KEYS):
        del expected["data"]  # That the data differs too would tell the user nothing more.
    elif state["data"] != expected["data"]:
        _refuse_other_weights(state, pipeline.source.info)
    require_same(state, {**dict.fromkeys(_DIGEST_KEYS), **expected}, _ADVICE)
    _refuse_rewritten_files(state, pipeline.source.info)
    epoch = require_int("the state's epoch", state["epoch"], 0)
    return epoch, require_int(f"the state's {counter}", state[counter], 0)


def read_divisions(state: State, position: int) -> ReshardHistory:
    """Return the `ReshardHistory` of a streamed or bucketed state, checked against its position."""
    stored: Any = state.get("divisions")
    try:
        history = tuple((int(start), int(step_size)) for start, step_size in stored)
    except (TypeError, ValueError):
        history = None
    if history is None or not _leads_to(history, position):
        raise ArgumentError(f"the state is damaged: divisions={stored!r} at position {position}")
    return history


def claim_of(pipeline: Pipeline, epoch: int, position: int = 0) -> Claim:
    """Return what all ranks must agree on to divide the records of a pass among them."""
    settings = _identity(pipeline)
    settings["weights of the Mix"] = list(pipeline.source.info.mix_counts)
    settings["batch_size"] = pipeline.batching.size
    settings["remainder"] = pipeline.batching.remainder
    place = {"epoch": epoch, "position": position}
    if not settings["shuffle"]:  # Then these decide only the augmentations.
        del settings["seed"]
        del place["epoch"]
    return Claim.of(settings, place)


def require_same(state: State, expected: State, advice: str) -> None:
    """Raise, naming each difference, unless the state has the `expected` values."""
    differences = [
        _describe_difference(key, state.get(key), value)
        for key, value in expected.items()
        if state.get(key) != value
    ]
    if differences:
        raise ArgumentError(f"the state was saved with {' and '.join(differences)}. {advice}")


def _identity(pipeline: Pipeline) -> dict[str, Any]:
    """Return the entries of a state that identify the order and the data."""
    info = pipeline.source.info
    data = info.digest
    if pipeline.order.shuffle == "stream":
        data += info.stream_mark
    return {**pipeline.order.settings(), "data": data}


def _require_format(state: object, required_keys: set[str]) -> None:
    if not isinstance(state, Mapping):
        found = type(state).__name__
    else:
        version = state.get("version")
        if isinstance(version, int) and version > _VERSION:
            raise ArgumentError(
                f"the state has version {version}, and this tfbridge reads up to {_VERSION}. "
                "Upgrade tfbridge."
            )
        if version == _VERSION and state.keys() >= required_keys:
            return
        found = f"the keys {list(state)}"
    raise ArgumentError(f"expected what this loader's state_dict() returned, found {found}")


def _leads_to(history: ReshardHistory, position: int) -> bool:
    """Return whether whole steps lead from 0 through each entry of the history to `position`."""
    bounds = [*(start for start, _ in history), position]
    return bounds[0] == 0 and all(
        step_size >= 1 and stop >= start and (stop - start) % step_size == 0
        for (start, step_size), stop in zip(history, bounds[1:])
    )


def _refuse_other_weights(state: State, info: SourceInfo) -> None:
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


def _refuse_rewritten_files(state: State, info: SourceInfo) -> None:
    """Raise if the files have the sizes that they had when the state was saved, but other bytes.

    Each entry of "samples" is a hash of how the files are stored, a colon, and one of their bytes.
    """
    for saved, current in zip(state.get("samples") or (), info.samples):
        is_stored_alike = str(saved).partition(":")[0] == current.partition(":")[0]
        if is_stored_alike and saved != current:
            raise ArgumentError(
                "the state was saved with other data (the files have the same sizes, but have "
                f"been rewritten). {_ADVICE}"
            )


def _describe_difference(key: str, saved: object, current: object) -> str:
    """Return what follows "the state was saved with"."""
    if key == "data":
        return "other data (as many records, but the files differ in content or order)"
    if key not in _DIGEST_KEYS:
        return f"{key}={saved!r} (now {current!r})"
    # The other keys hold digests, which would tell the user nothing.
    if not saved:
        return f"no {key}"
    if key == "packing" and current:
        return "other packed rows (seq_length, split, the selection or the token counts differ)"
    if key == "selection":
        return "another selection" if current else "a selection (now none)"
    return f"other {key}" if current else f"{key} (now none)"
