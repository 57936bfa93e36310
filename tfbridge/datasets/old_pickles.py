"""Upgrading the datasets and loaders that earlier versions pickled, as inside a checkpoint.

Most of their parts open as `OldObject`s. The order and the catalog are kept, and the other parts
are built anew from the arguments that the old ones show. A cache is dropped.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NoReturn

from tfbridge.datasets.construction import RecordFiles, RecordParts, build_record_parts
from tfbridge.distributed.epoch_counter import EpochCounter
from tfbridge.distributed.next_epoch import NextEpoch
from tfbridge.errors import ArgumentError, TFBridgeError
from tfbridge.moved import OldObject
from tfbridge.pipeline.definition import Pipeline, Resources
from tfbridge.pipeline.stages import RunsOn, Stage
from tfbridge.pipeline.wrappers.cache_budget import CacheBudget
from tfbridge.pipeline.wrappers.mixing import MixedDecoder, MixedSource
from tfbridge.pipeline.wrappers.skip_log import SkipLog
from tfbridge.records.sources.offset_index import OffsetIndex

State = dict[str, Any]


def upgrade_dataset_state(state: State) -> State:
    """Return the attributes of a dataset as they are today, whichever version pickled them."""
    state = dict(state)
    if "_opened" in state:  # An `IndexedShards`.
        state["_fetchers"] = state.pop("_opened")
    elif "_epochs" not in state and "_fetchers" not in state:
        state["_epochs"] = EpochCounter(state["_state"])
    if not isinstance(state.get("_pipeline"), OldObject):
        return state
    if "_view" in state:
        state["_sampling"] = state.pop("_view")
    if "_decoding" in state:  # A `TFDSDataset`.
        state["_backend"], _ = state.pop("_decoding")
        state["_cache_budget"] = CacheBudget()
    try:
        state["_pipeline"] = _upgrade_pipeline(state["_pipeline"], state.get("_counts", []))
    except (OSError, TFBridgeError) as error:
        # Whatever was pickled beside the dataset, such as a model's weights, must still open.
        state["_pipeline"] = _UnusablePipeline(str(error))
    return state


def upgrade_loader_state(state: State) -> State:
    """Return the attributes of a `Loader` as they are today, whichever version pickled them."""
    if "_next" in state:
        return state
    place = state["_place"]
    return {
        **state,
        "_next": NextEpoch(place.epoch),
        "_loaded": place if state["_is_place_loaded"] else None,
        "_num_jumps": 0,
        "_num_open_passes": 0,
    }


def _upgrade_pipeline(old: OldObject, mix_counts: list[int]) -> Pipeline:
    if _class_name(old.source) == "MixedSource":
        pairs = zip(old.source._sources, old.decoder.decoders)
        members = [_bare_pipeline(old, source, decoder) for source, decoder in pairs]
        source = MixedSource([member.source for member in members], mix_counts)
        decoders = [member.decoder_with_sample_stages() for member in members]
        decoder = MixedDecoder(decoders, source.bases)
        pipeline = Pipeline(old.order, source, decoder, members[0].device_stages)
    else:
        pipeline = _bare_pipeline(old, old.source, old.decoder)
    maps = [
        Stage("map_batches", function, RunsOn.POOL if on_threads else RunsOn.CONSUMER)
        for function, on_threads in (batch_map.args for batch_map in old.maps)
    ]
    return dataclasses.replace(
        pipeline,
        stages=(*pipeline.stages, *maps),
        batching=old.batching,
        resources=Resources(old.num_threads, old.read_ahead),
        skip_log=SkipLog(old.skips._limit) if old.skips else None,
    )


def _bare_pipeline(old: OldObject, source: OldObject, decoder: OldObject) -> Pipeline:
    parts = _upgrade_parts(source, decoder)
    return Pipeline(old.order, parts.source, parts.decoder, parts.stages, watches=parts.watches)


def _upgrade_parts(source: OldObject, decoder: OldObject) -> RecordParts:
    if _class_name(source) == "WrappedSource":  # By a cache.
        source = source.source
    if _class_name(source) != "RecordSource":
        raise ArgumentError("the parts of Frames have changed")
    catalog = source.catalog
    if old_index := vars(catalog).pop("store", None):
        catalog.index = OffsetIndex(old_index.directories, catalog.salvages)

    features = None
    transform = None
    if _class_name(decoder) == "Transformed":
        transform = decoder.transform
        decoder = decoder.decoder
    if _class_name(decoder) == "_Cached":
        decoder = decoder._decoder
    if _class_name(decoder) == "RecipeDecoder":
        transform = decoder.recipe
    elif _class_name(decoder) == "TreeDecoder":
        features = decoder.parsing.reading
    files = RecordFiles(lambda: catalog)
    return build_record_parts(files, features, transform, source.backend, CacheBudget())


def _class_name(old: OldObject) -> str:
    return type(old).__name__


class _UnusablePipeline:
    """Takes the place of a pipeline that could not be upgraded, and raises when it is used."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise ArgumentError(
            f"this dataset was pickled by an earlier tfbridge, and cannot be used "
            f"({self._reason}). Create it again. A Loader's state_dict() from that version still "
            "resumes it."
        )
