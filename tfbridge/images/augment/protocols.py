"""What a backend's kernels for `Images` do."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol, cast

from tfbridge.arrays import Array, Bytes, Ints, Mask
from tfbridge.backends.selection import Backend, Kernels
from tfbridge.images.augment.drawing import code, operations
from tfbridge.images.codecs.ordinary_jpegs import JpegDecoder

# With every kind of operation. A dataset loads only those that its transform has.
AUGMENT_KERNELS = Kernels(
    "images.augment.kernels.running",
    "images.augment.reference",
    operations=tuple(range(operations.ERASE)),
)


class AugmentKernels(Protocol):
    """A backend's module that draws and runs the operations of `Images`."""

    jpegs: JpegDecoder | None
    # Decodes many images and runs one view, in one call.
    run_jpegs: Callable[..., tuple[Mask, float]] | None
    draw: Callable[..., int]  # As in `drawing.interpreter`.
    hoist_crops: Callable[[Array, Ints, Ints], None]  # As in `drawing.hoisting`.

    def prepare(self, kinds: Collection[int]) -> Any:
        """Compile these kinds of operation, and return what `run` needs to find them."""

    def run(
        self,
        source: Array,
        regions: Ints,
        drawn: Array,
        number: int,
        work: Array,
        prepared: Any,
        tables: Array,
        item_size: int,
        planar: bool,
        batch: Bytes,
        batch_row: int,
    ) -> None:
        """Run the operations of image `number`, and write the result as that row of `batch`.

        `source` starts with the image's pixels, each an int32. Its row of `regions` has their top,
        left, height and width in the whole image. `work` is int32 memory to use. The three before
        `batch` are an `Encoding`; uint8 output is neither looked up nor erased.
        """


def load_augment_kernels(backend: Backend, programs: Sequence[code.Code]) -> AugmentKernels:
    """Return the backend's module for `Images`, ready for the operations in these programs."""
    kinds = {kind for program in programs for kind in code.kinds_in(program)}
    kernels = AUGMENT_KERNELS._replace(
        operations=tuple(sorted(kinds)), is_exact=all(map(code.is_exact, programs))
    )
    return cast(AugmentKernels, backend.load(kernels))
