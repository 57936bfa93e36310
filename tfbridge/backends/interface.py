"""What a backend does. Every backend gives the same values and the same errors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Protocol

from tfbridge.arrays import Array, Bytes, Floats, Ints, Mask, UInts
from tfbridge.example.specs import Spec
from tfbridge.records.format.payloads import Payloads

PIXEL_DTYPES = ("float32", "float16", "bfloat16", "uint8")

# From a buffer, spans of it and how many of those each row has, to their bytes and each row's size.
Join = Callable[[Bytes, Ints, Ints], tuple[Bytes, Ints]]


class Column(NamedTuple):
    """One key's values over a batch. Bytes are (start, end) rows that point into the frames."""

    dtype: str
    values: Array
    lengths: Ints
    present: Mask  # False where the key is absent or has no kind set.
    common_length: int = -1  # If the parser knows that all records have that many values.


class StepColumn(NamedTuple):
    """One feature list over a batch: a column with a row for each step, and the records' counts."""

    steps: Column
    counts: Ints
    present: Mask


class OutColumn(NamedTuple):
    """One key's values in some `rows` of a batch that is to be written, with a count for each.

    Integers are in `numbers`, and floats in `data`. Bytes are in `data`, with their bounds in
    `numbers`. A dtype of None is a feature with no kind set.
    """

    key: str
    dtype: str | None
    rows: Ints
    counts: Ints
    numbers: Ints
    data: Bytes


class Parser(Protocol):
    """The part of a backend that checks and parses records. All functions raise `RowError`."""

    def check(self, frames: Payloads) -> None:
        """Check each frame's length and both of its CRCs."""

    def parse(
        self, frames: Payloads, specs: Mapping[str, Spec], all_keys: bool
    ) -> dict[str, Column]:
        """Read the keys of `specs` and, with `all_keys`, any other key that has a kind set."""

    def parse_lists(self, frames: Payloads, dtypes: Mapping[str, str]) -> dict[str, StepColumn]:
        """Read feature lists of SequenceExamples."""


class Framer(Protocol):
    """The part of a backend that finds and makes TFRecord frames in a buffer."""

    def frame_ends(self, buffer: Bytes) -> Ints:
        """Return where each frame ends, from the buffer's start to the last one that is whole.

        It follows the stored lengths, and leaves finding damage to `Parser.check`.
        """

    def integer_frames(self, key: str, rows: Ints, lengths: Ints) -> Bytes:
        """Return a framed Example for each row, with its integers as the one feature `key`.

        Each row is cut to its length, which is not 0.
        """


class View(NamedTuple):
    """How an output is made from an image.

    The image is cropped, the crop is flipped and resized, and the square that starts at `keep_*` is
    kept.
    """

    top: int
    left: int
    height: int
    width: int
    flip: bool
    resized_height: int
    resized_width: int
    keep_top: int
    keep_left: int


class PixelFormat(NamedTuple):
    """The size, layout, dtype and normalisation of output images. `planar` means CHW."""

    side: int
    planar: bool
    dtype: str
    mean: Floats
    std: Floats


class JpegDecoder(Protocol):
    """The part of a backend that decodes just an area of an ordinary JPEG. Only Numba has one."""

    def read_sizes(self, data: Bytes, spans: Ints, max_pixels: int) -> Ints:
        """Return the height and width of the JPEG in each span, or 0 and 0 where it declines."""

    def memory(self) -> Any:
        """Return this thread's memory for decoding."""

    def decode_area(self, data: Bytes, area: Ints, is_fast: bool, memory: Any) -> Array:
        """Return int32 memory that starts with the area's pixels, or is empty if it declines."""


class Pixels(Protocol):
    """The part of a backend that samples crops and renders images."""

    jpegs: JpegDecoder | None
    render_jpegs: Callable[..., Mask] | None  # Decodes and renders many images in one call.
    # Of data, channels and dtype. It gives None where it cannot decode. Most backends have none.
    decode: Callable[[memoryview, int, str], Array | None] | None

    def sample_crops(self, sizes: Ints, boxes: Floats, cuts: Ints, seeds: UInts) -> Ints:
        """Return a random crop for each image, as `crop_sampler.sample_crops` does."""

    def render(self, rgba: Bytes, view: Ints, form: PixelFormat, out: Array) -> None:
        """Write the normalised view of an [H, W, 4] image into one image of a batch.

        `view` has the fields of `View`. Its crop may reach outside the image, as long as the
        pixels that the result depends on do not.
        """


class Augmenting(Protocol):
    """The part of a backend that draws and runs the operations of `Images`."""

    jpegs: JpegDecoder | None
    run_jpegs: Callable[..., Mask] | None  # Decodes many images and runs one view, in one call.
    draw: Callable[..., int]  # `augment.drawing.draw`.

    def prepare(self, kinds: Collection[int]) -> Any:
        """Compile these kinds of operation, and return what `run` needs to find them."""

    def run(
        self,
        source: Array,
        places: Ints,
        drawn: Array,
        number: int,
        work: Array,
        prepared: Any,
        tables: Array,
        item_size: int,
        planar: bool,
        batch: Bytes,
        slot: int,
    ) -> None:
        """Run the operations of image `number`, and write the result as that `slot` of `batch`.

        `source` starts with the image's pixels, each an int32. Its row of `places` has their top,
        left, height and width in the whole image. `work` is int32 memory to use. The three before
        `batch` are an `Encoding`; uint8 output is neither looked up nor erased.
        """
