"""The ImageNet input in tf.data: the benchmark's baseline, and the tests' live reference."""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

MEAN = (123.68, 116.78, 103.94)
STD = (58.393, 57.12, 57.375)
NUM_CLASSES = 1000
SHUFFLE_BUFFER = 1000


class Preprocessing(NamedTuple):
    side: int  # Of the output.
    short_side: int  # Before the centre is cropped, in evaluation.
    std: tuple[float, ...] | None


RECIPES = {
    "resnet": Preprocessing(224, 256, STD),
    "imagenet": Preprocessing(224, 256, None),
    "darknet": Preprocessing(256, 280, STD),
}
BOX_KEYS = [f"image/object/bbox/{side}" for side in ("ymin", "xmin", "ymax", "xmax")]
SAMPLER = {
    "min_object_covered": 0.1,
    "aspect_ratio_range": (0.75, 1.33),
    "area_range": (0.05, 1.0),
    "max_attempts": 100,
    "use_image_if_no_bounding_boxes": True,
}


def resize(image: tf.Tensor, height: tf.Tensor, width: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.ResizeBilinear(images=image[None], size=[height, width])[0]


def normalise(image: tf.Tensor, recipe: str) -> tf.Tensor:
    """Subtract the mean, and divide by the deviation if the preprocessing has one.

    Both are expanded to the image's shape first. Arithmetic that broadcasts over a last axis of 3
    is so slow that it would take over a quarter of the pipeline's time.
    """
    side, _, std = RECIPES[recipe]
    shape = (side, side, 3)
    centred = tf.ensure_shape(image, shape) - tf.broadcast_to(MEAN, shape)
    if std is None:
        return centred
    return centred / tf.broadcast_to(std, shape)


def evaluation_image(encoded: tf.Tensor, recipe: str) -> tf.Tensor:
    side, short_side, _ = RECIPES[recipe]
    image = tf.io.decode_jpeg(encoded, channels=3)
    shape = tf.cast(tf.shape(image)[:2], tf.float32)
    scale = short_side / tf.reduce_min(shape)
    height, width = tf.unstack(tf.cast(shape * scale, tf.int32))
    corner = [(height - side) // 2, (width - side) // 2, 0]
    centre = tf.slice(resize(image, height, width), corner, [side, side, 3])
    return normalise(centre, recipe)


def training_image(encoded: tf.Tensor, boxes: tf.Tensor, recipe: str) -> tf.Tensor:
    side = RECIPES[recipe].side
    corner, size, _ = tf.image.sample_distorted_bounding_box(
        tf.io.extract_jpeg_shape(encoded), boxes[None], **SAMPLER
    )
    window = tf.concat([corner[:2], size[:2]], 0)
    crop = tf.io.decode_and_crop_jpeg(encoded, window, channels=3)
    flipped = tf.image.random_flip_left_right(crop)
    return normalise(resize(flipped, side, side), recipe)


def create_dataset(
    files: list[str],
    batch_size: int,
    recipe: str = "resnet",
    validation: bool = False,
    epochs: int | None = 1,
) -> tf.data.Dataset:
    """Return batches of images and one-hot labels. With `epochs=None` they never end."""
    features = {
        "image/encoded": tf.io.FixedLenFeature((), tf.string),
        "image/class/label": tf.io.FixedLenFeature((), tf.int64),
        **{key: tf.io.VarLenFeature(tf.float32) for key in BOX_KEYS},
    }

    def preprocess(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        example = tf.io.parse_single_example(record, features)
        label = tf.one_hot(example["image/class/label"] - 1, NUM_CLASSES)
        if validation:
            return evaluation_image(example["image/encoded"], recipe), label
        boxes = tf.stack([example[key].values for key in BOX_KEYS], axis=1)
        return training_image(example["image/encoded"], boxes, recipe), label

    records = tf.data.TFRecordDataset(files)
    if not validation:
        records = records.shuffle(SHUFFLE_BUFFER)
    examples = records.repeat(epochs).map(preprocess, num_parallel_calls=tf.data.AUTOTUNE)
    return examples.batch(batch_size, drop_remainder=True).prefetch(tf.data.AUTOTUNE)
