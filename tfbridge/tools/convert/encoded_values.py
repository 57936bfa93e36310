"""Columns of values that are stored as bytes: arrays, tensors and images."""

from __future__ import annotations

import io
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from tfbridge.arrays import STORED_AS, Array
from tfbridge.example.encoded import ARRAY_DTYPES
from tfbridge.example.tensor_proto import usual_header
from tfbridge.tools.convert.columns import Batch, Nesting, option

_PNG_MODES = "1", "L", "LA", "P", "RGB", "RGBA", "I;16"
_NUMBER_MODES = "F", "I", "I;16B", "I;16L"


def add_arrays(batch: Batch, key: str, nesting: Nesting, values: Sequence[Any]) -> None:
    """Add an array or a tensor for each row, as its bytes, after its shape if that was needed."""
    kind = batch.choices.widened.get(key, "array")
    groups: dict[tuple[str, int], list[tuple[int, Array]]] = defaultdict(list)
    for place, value in enumerate(values):
        dtype, array = _bits(value)
        if dtype not in ARRAY_DTYPES:
            problem = (
                f"no spec reads arrays of {dtype}. Cast them, or pass {option(key, 'float64')}."
            )
            raise batch.error(key, nesting, place, problem)
        groups[dtype, array.ndim].append((place, array))
    for (dtype, _), group in groups.items():
        places, arrays = zip(*group)
        shapes = np.array([array.shape for array in arrays])
        headers = (usual_header(dtype, own.shape) if kind == "tensor" else b"" for own in arrays)
        batch.add_each(
            key,
            Nesting(nesting.rows[list(places)]),
            [header + array.tobytes() for header, array in zip(headers, arrays)],
            kind=kind,
            fits=frozenset({kind, "tensor"}),
            sizes=tuple(zip(shapes.min(axis=0).tolist(), shapes.max(axis=0).tolist())),
            unit=dtype,
        )


def _bits(value: Any) -> tuple[str, Array]:
    """The name of an array's or a tensor's dtype, and a little-endian array of its bits."""
    if not hasattr(value, "detach"):
        return value.dtype.name, np.asarray(value, value.dtype.newbyteorder("<"))
    import torch

    dtype = str(value.dtype).removeprefix("torch.")
    tensor = value.detach().cpu().to_dense().resolve_conj()
    bits = tensor.view(getattr(torch, STORED_AS[dtype])) if dtype in STORED_AS else tensor
    return dtype, bits.numpy()


def add_images(batch: Batch, key: str, nesting: Nesting, images: Sequence[Image.Image]) -> None:
    """Add Pillow's images as PNG, which changes no pixel, or as arrays if PNG cannot hold them."""
    files = []
    for place, image in enumerate(images):
        if image.mode in _NUMBER_MODES:
            if nesting.levels or any(own.mode != image.mode for own in images):
                problem = f"no image file holds the mode {image.mode}. Give numpy.array(image)."
                raise batch.error(key, nesting, place, problem)
            return add_arrays(batch, key, nesting, list(map(np.asarray, images)))
        try:
            colour = "RGBA" if image.has_transparency_data else "RGB"
            image = image if image.mode in _PNG_MODES else image.convert(colour)
            image.save(file := io.BytesIO(), "PNG", compress_level=3, icc_profile=None)
        except (OSError, ValueError, SyntaxError) as error:  # Pillow opens files lazily.
            problem = f"the image cannot be read or encoded ({error}). Mend it, or leave it out."
            raise batch.error(key, nesting, place, problem) from None
        files.append(file.getvalue())
    batch.add_each(key, nesting, files)
