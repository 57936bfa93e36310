"""Adding arrays, tensors and images to a batch, each encoded as one bytes value."""

from __future__ import annotations

import io
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from tfbridge.arrays import STORED_AS, Array
from tfbridge.example.encoded import ARRAY_DTYPES
from tfbridge.example.tensor_proto import usual_header
from tfbridge.tools.convert.choices import type_option
from tfbridge.tools.convert.columns import Batch, Nesting
from tfbridge.tools.convert.key_stats import StatsHints

if TYPE_CHECKING:
    import torch

# Pillow's modes that PNG holds as they are, and those whose numbers it cannot hold.
_PNG_MODES = "1", "L", "LA", "P", "RGB", "RGBA", "I;16"
_NUMBER_MODES = "F", "I", "I;16B", "I;16L"
_PNG_CHANNELS = {"uint8": (1, 3, 4), "uint16": (1,)}  # Those that Pillow writes and we read.
_PNG_COMPRESSION_LEVEL = 3


def add_arrays(batch: Batch, key: str, nesting: Nesting, values: Sequence[Any]) -> None:
    """Add an array or a tensor for each row, as its raw bytes.

    If an earlier pass found that the bytes alone would not tell the shapes, each is stored as a
    serialized tensor instead.
    """
    groups: dict[tuple[str, int], list[tuple[int, Array]]] = defaultdict(list)
    for item, value in enumerate(values):
        dtype, array = array_bits(value)
        if dtype not in ARRAY_DTYPES:
            advice = f"Cast them, or pass {type_option(key, 'float64')}."
            raise batch.error(key, nesting, item, f"no spec reads arrays of {dtype}. {advice}")
        groups[dtype, array.ndim].append((item, array))
    for (dtype, _), group in groups.items():
        items, arrays = zip(*group)
        _add_array_group(batch, key, Nesting(nesting.rows[list(items)]), arrays, dtype)


def array_bits(value: Any) -> tuple[str, Array]:
    """Return the name of an array's or tensor's dtype, and a little-endian array of its bits."""
    if hasattr(value, "detach"):  # A tensor. This test needs no import of torch.
        return _tensor_bits(value)
    return value.dtype.name, np.asarray(value, value.dtype.newbyteorder("<"))


def add_images(batch: Batch, key: str, nesting: Nesting, images: Sequence[Image.Image]) -> None:
    """Add Pillow's images as PNG, which changes no pixel, or as arrays if PNG cannot hold them."""
    files = []
    for item, image in enumerate(images):
        if image.mode in _NUMBER_MODES:
            if nesting.levels or any(other.mode != image.mode for other in images):
                problem = f"no image file holds the mode {image.mode}. Give numpy.array(image)."
                raise batch.error(key, nesting, item, problem)
            add_arrays(batch, key, nesting, list(map(np.asarray, images)))
            return
        try:
            files.append(encode_png(image))
        except (OSError, ValueError, SyntaxError) as error:  # Pillow opens files lazily.
            problem = f"the image cannot be read or encoded ({error}). Mend it, or leave it out."
            raise batch.error(key, nesting, item, problem) from None
    batch.add_bytes_list(key, nesting, files)


def _add_array_group(
    batch: Batch, key: str, nesting: Nesting, arrays: Sequence[Array], dtype: str
) -> None:
    """Add little-endian arrays that have the same dtype and the same number of axes."""
    kind = batch.choices.widened.get(key, "array")
    if kind == "tensor":
        encoded = [usual_header(dtype, array.shape) + array.tobytes() for array in arrays]
    else:
        encoded = [array.tobytes() for array in arrays]
    shapes = np.array([array.shape for array in arrays])
    hints = StatsHints(
        kind=kind,
        fitting_kinds=frozenset({kind, "tensor"}),
        sizes=tuple(zip(shapes.min(axis=0).tolist(), shapes.max(axis=0).tolist())),
        unit=dtype,
    )
    batch.add_bytes_list(key, nesting, encoded, hints)


def _tensor_bits(tensor: torch.Tensor) -> tuple[str, Array]:
    """Return the name of a tensor's dtype, and a NumPy array of the same bits."""
    import torch

    dtype = str(tensor.dtype).removeprefix("torch.")
    tensor = tensor.detach().cpu().to_dense().resolve_conj()
    if dtype in STORED_AS:  # NumPy lacks it.
        tensor = tensor.view(getattr(torch, STORED_AS[dtype]))
    return dtype, tensor.numpy()


def fits_png(pixels: Array) -> bool:
    """Return whether an array is an image of [H, W, C] that can be written as a PNG."""
    if pixels.ndim != 3 or not pixels.size:
        return False
    return pixels.shape[2] in _PNG_CHANNELS.get(pixels.dtype.name, ())


def as_image(pixels: Array) -> Image.Image:
    """Return an array that `fits_png` as Pillow's image."""
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)


def encode_png(image: Image.Image) -> bytes:
    """Return an image as a PNG, quickly. A mode that PNG lacks becomes RGB or RGBA."""
    colour_mode = "RGBA" if image.has_transparency_data else "RGB"
    if image.mode not in _PNG_MODES:
        image = image.convert(colour_mode)
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=_PNG_COMPRESSION_LEVEL, icc_profile=None)
    return file.getvalue()
