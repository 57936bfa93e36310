"""ImageNet's cropping and resizing with TensorFlow's ops, for `backend="tensorflow"`."""

from __future__ import annotations

import numpy as np

from tfbridge.arrays import Array, Bytes, Floats, Ints, UInts
from tfbridge.host.tensorflow_runtime import import_tensorflow, on_cpu
from tfbridge.images.codecs import tensorflow_decoder
from tfbridge.images.imagenet.protocols import CropSpec, PixelFormat

tf = import_tensorflow()

# The optional parts of `ImageNetKernels`.
decode = tensorflow_decoder.decode
jpegs = None
render_jpegs = None


def sample_crops(sizes: Ints, boxes: Floats, box_bounds: Ints, seeds: UInts) -> Ints:
    """Return a random crop (top, left, height, width) for each height and width in `sizes`.

    Row i has the boxes from `box_bounds[i]` to `box_bounds[i + 1]`, and the pair `seeds[i]`.
    """
    crops = []
    for row, (height, width) in enumerate(sizes.tolist()):
        row_boxes = boxes[box_bounds[row] : box_bounds[row + 1]]
        crops.append(_sample_crop(height, width, row_boxes, seeds[row]))
    return np.array(crops, np.int64)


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
    top, left, _ = begin.numpy().tolist()
    crop_height, crop_width, _ = size.numpy().tolist()
    return top, left, crop_height, crop_width


def render(rgba: Bytes, spec: Ints, pixel_format: PixelFormat, out: Array) -> None:
    """Crop, flip, resize and normalise an image into `out`. `spec` has `CropSpec`'s fields."""
    crop = CropSpec._make(spec.tolist())
    side = pixel_format.side
    with on_cpu():
        rgb = rgba[crop.top : crop.top + crop.height, crop.left : crop.left + crop.width, :3]
        image = tf.reverse(rgb, [1]) if crop.flip else tf.constant(rgb)
        size = [crop.resized_height, crop.resized_width]
        image = tf.raw_ops.ResizeBilinear(images=image[None], size=size)[0]
        image = tf.slice(image, [crop.keep_top, crop.keep_left, 0], [side, side, 3])
        image = (image - pixel_format.mean) / pixel_format.std
        if pixel_format.dtype == "uint8":
            image = tf.round(image)
        image = tf.cast(image, pixel_format.dtype)
        if pixel_format.planar:
            image = tf.transpose(image, [2, 0, 1])
        out[...] = image.numpy().view(out.dtype)
