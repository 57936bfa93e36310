"""Building the source, the decoder and the stages of a dataset of records from its arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from tfbridge.backends import compiling
from tfbridge.backends.selection import Backend, backend_named
from tfbridge.errors import ArgumentError
from tfbridge.features.cache import Cache
from tfbridge.features.feature_trees import RAW, LeafTree, build_tree
from tfbridge.features.fields import Leaf
from tfbridge.features.schema import dtype_learner, sample_schema, warn_of_absent_keys
from tfbridge.images.codecs.loading import load_codecs
from tfbridge.pipeline.batching import Batching
from tfbridge.pipeline.definition import Pipeline, Resources
from tfbridge.pipeline.field_decoders import AllKeysDecoder, TreeDecoder
from tfbridge.pipeline.field_parser import FieldParser
from tfbridge.pipeline.protocols import Decoder, PassContext, Source
from tfbridge.pipeline.recipe import (
    DeclaredFeatures,
    Decoding,
    Recipe,
    RecipeContext,
    build_decoding,
)
from tfbridge.pipeline.record_source import RecordSource
from tfbridge.pipeline.stages import Stage
from tfbridge.pipeline.watch import ChangeWatch
from tfbridge.pipeline.wrappers.cache_budget import CacheBudget
from tfbridge.pipeline.wrappers.caching import add_cache
from tfbridge.pipeline.wrappers.skip_log import SkipLog
from tfbridge.plan.orders import Order
from tfbridge.records.format.payloads import Payloads
from tfbridge.records.sources.catalog import Catalog

Transform = Callable[[Any], Any]


class RecordFiles(NamedTuple):
    """The files of a dataset, and what their metadata declares.

    They are indexed only when `open_catalog` is first called, so that a wrong argument is reported
    before a long scan. Later calls return the same catalog.
    """

    open_catalog: Callable[[], Catalog]
    declared: DeclaredFeatures | None = None


class RecordParts(NamedTuple):
    """The parts of a pipeline that do not depend on its order or its batches."""

    source: Source[Payloads]
    decoder: Decoder[Payloads]
    stages: tuple[Stage, ...]
    caches: tuple[Cache, ...]
    watches: tuple[ChangeWatch, ...]

    def pipeline(
        self, order: Order, batching: Batching, resources: Resources, skip_log: SkipLog | None
    ) -> Pipeline:
        """Return the pipeline of these parts and the others."""
        return Pipeline(
            order=order,
            source=self.source,
            decoder=self.decoder,
            stages=self.stages,
            batching=batching,
            resources=resources,
            skip_log=skip_log,
            caches=self.caches,
            watches=self.watches,
        )


def build_record_parts(
    files: RecordFiles,
    features: object,
    transform: Recipe | Transform | None,
    backend: str | Backend,
    cache: CacheBudget,
) -> RecordParts:
    """Build the parts for a dataset's arguments. `features` may also be a `LeafTree`."""
    _check_transform(features, transform)
    if not isinstance(backend, Backend):
        backend = backend_named(backend)
    if isinstance(transform, Recipe):
        context = RecipeContext(files.open_catalog, backend, files.declared)
        decoding = build_decoding(transform, context)
    elif features is None:
        decoder = AllKeysDecoder(sample_schema(files.open_catalog()), backend)
        decoding = Decoding(decoder, transform_stages(transform))
    else:
        decoding = _tree_decoding(files, features, backend, transform_stages(transform))
    warn_of_absent_keys(files.open_catalog(), decoding.named_leaves)
    source = RecordSource(files.open_catalog(), backend)
    load_kernels(source, decoding.decoder)
    cached = add_cache(source, decoding.decoder, cache)
    return RecordParts(
        cached.source, cached.decoder, decoding.stages, cached.caches, decoding.watches
    )


def transform_stages(transform: Transform | None) -> tuple[Stage, ...]:
    """Return the stage of a plain `transform=`, if there is one."""
    return () if transform is None else (Stage("transform", transform, per_sample=True),)


def load_kernels(source: Source[object], decoder: Decoder[Any]) -> None:
    """Load the kernels once, here, and not in every forked worker. Start to compile the missing."""
    source.open(shuffle=False).close()
    decoder.open(PassContext())
    compiling.start()


def _tree_decoding(
    files: RecordFiles, features: object, backend: Backend, stages: tuple[Stage, ...]
) -> Decoding:
    named_leaves: tuple[Leaf, ...] = ()
    if isinstance(features, LeafTree):
        tree = features
    elif isinstance(features, str) and features == "raw":
        tree = RAW
    else:
        tree = LeafTree(build_tree(features, dtype_learner(files.open_catalog)))
        named_leaves = tree.leaves
    decoder = TreeDecoder(FieldParser(tree, backend, load_codecs))
    return Decoding(decoder, stages, named_leaves=named_leaves)


def _check_transform(features: object, transform: object) -> None:
    if isinstance(transform, Recipe):
        if features is not None:
            raise ArgumentError(
                f"{type(transform).__name__} brings its own features: leave `features` out, and "
                "give other key names to the recipe. Image recipes pass on the features in keep=."
            )
        return
    is_recipe_class = isinstance(transform, type) and issubclass(transform, Recipe)
    if is_recipe_class or not (transform is None or callable(transform)):
        raise ArgumentError(
            f"transform must be a function of one example or a recipe such as ImageNet() or "
            f"Images(...), not {transform!r}"
        )
