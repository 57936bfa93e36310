"""Image work by TensorFlow's own ops."""

from __future__ import annotations

import numpy as np

from tfbridge.arrays import Array, Bytes, Floats, Ints, UInts
from tfbridge.host.tensorflow_runtime import import_tensorflow, on_cpu
from tfbridge.images.codecs import tensorflow_decoder
from tfbridge.images.imagenet.protocols import CropSpec, PixelFormat

tf = import_tensorflow()
jpegs = render_jpegs = None
decode = tensorflow_decoder.decode


def sample_crops(sizes: Ints, boxes: Floats, cuts: Ints, seeds: UInts) -> Ints:
    rows = zip(sizes.tolist(), cuts, cuts[1:], seeds)
    return np.array([_sample_crop(h, w, boxes[a:b], own) for (h, w), a, b, own in rows], np.int64)


def _sample_crop(height: int, width: int, boxes: Floats, seeds: UInts) -> tuple[int, int, int, int]:
    with on_cpu():
        begin, size, _ = tf.image.stateless_sample_distorted_bounding_box(
            [height, width, 3],
            boxes[None],
            seeds.view(np.int64),
            min_object_covered=0.1,
            aspect_ratio_range=(0.75, 1.33),
            area_range=(0.05, 1.0),
            max_attempts=100,
            use_image_if_no_bounding_boxes=True,
        )
    (top, left, _), (rows, columns, _) = begin.numpy().tolist(), size.numpy().tolist()
    return top, left, rows, columns


def render(rgba: Bytes, fields: Ints, form: PixelFormat, out: Array) -> None:
    view = CropSpec(*fields.tolist())
    with on_cpu():
        crop = rgba[view.top : view.top + view.height, view.left : view.left + view.width, :3]
        crop = tf.reverse(crop, [1]) if view.flip else tf.constant(crop)
        size = [view.resized_height, view.resized_width]
        resized = tf.raw_ops.ResizeBilinear(images=crop[None], size=size)[0]
        kept = tf.slice(resized, [view.keep_top, view.keep_left, 0], [form.side, form.side, 3])
        image = (kept - form.mean) / form.std
        image = tf.cast(tf.round(image) if form.dtype == "uint8" else image, form.dtype)
        image = tf.transpose(image, [2, 0, 1]) if form.planar else image
        out[...] = image.numpy().view(out.dtype)
