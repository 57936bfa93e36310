"""Applying a stage to each sample of a decoder, as a plain `transform=` is."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tfbridge.batches.markers import OpenExample
from tfbridge.batches.seeding import SeededFunction
from tfbridge.errors import CorruptRecordError, RowError, add_location
from tfbridge.host.prefetch import Job
from tfbridge.pipeline.outputs import (
    DecodedBatch,
    OutputSpec,
    Randomness,
    ReadySamples,
    batch_of_samples,
)
from tfbridge.pipeline.protocols import Decoder, JobLimits, MakeJob, PassContext, Reader
from tfbridge.pipeline.stages import Stage
from tfbridge.plan.schedule import BatchIndices


@dataclass(frozen=True)
class SampleStageDecoder:
    """A `Decoder` whose samples go through `stage`, in the consumer's thread, as they are taken."""

    decoder: Decoder[Any]
    stage: Stage

    @property
    def output(self) -> OutputSpec:
        return OutputSpec(
            ReadySamples(),
            collate=self.decoder.output.sample_collate,
            has_fixed_shapes=False,
            randomness=Randomness.GLOBAL_GENERATORS,
            trees=self.decoder.output.trees,
        )

    @property
    def job_limits(self) -> JobLimits:
        return self.decoder.job_limits._replace(max_bundled_samples=0)

    def open(self, context: PassContext) -> MakeJob[Any]:
        make_inner_job = self.decoder.open(context)
        function = SeededFunction(self.stage.function)

        def make_job(reader: Reader[object], indices: BatchIndices) -> Job:
            def add_stage(decoded: DecodedBatch) -> DecodedBatch:
                return batch_of_samples(indices, _apply_to_each(function, reader, decoded))

            return make_inner_job(reader, indices).then(add_stage)

        return make_job


def _apply_to_each(
    function: SeededFunction, reader: Reader[Any], decoded: DecodedBatch
) -> Iterator[Any]:
    seeds = decoded.indices.seeds.tolist()
    for row, sample in enumerate(decoded.as_samples()):
        # torchvision's transforms do not look inside a subclass of dict, so they get a plain one.
        is_open_example = False
        if type(sample) is OpenExample:
            is_open_example = True
            sample = dict(sample)
        try:
            result = function(seeds[row], sample)
        except CorruptRecordError as error:  # As from decode_image.
            raise RowError(row, error) from None
        except Exception as error:
            add_location(error, reader.describe(int(decoded.indices.records[row])), "transforming")
            raise
        if is_open_example and type(result) is dict:
            result = OpenExample(result)
        yield result
