"""The crop sampler and the ImageNet recipes against live TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf
import tf_pipeline
from support import encoded, image_records, jpeg_kinds, one_crop, picture, write

from tfbridge import ImageNet, TFRecordShards, create_dataset
from tfbridge.backends.selection import Backend
from tfbridge.images.imagenet.protocols import load_imagenet_kernels
from tfbridge.plan.schedule import EpochPlan, Schedule

NO_BOXES = np.empty((0, 4), "f4")
# 427 is a short side that float32 scales to 255, not 256.
SIZES = [(375, 500), (500, 333), (427, 640), (224, 224), (256, 256), (31, 47), (60, 900), (1, 1)]
DRAWN = [encoded(picture(*size)) for size in SIZES] + [*jpeg_kinds(picture(301, 270)).values()]
PNG = encoded(picture(300, 400), "PNG")


@pytest.fixture(params=["drawn", "real"])
def images(request):
    if request.param == "drawn":
        return DRAWN
    directory = request.getfixturevalue("shared_data") / "imagenet" / "images"
    return [path.read_bytes() for path in sorted(directory.iterdir())]


def tensorflow_crop(height, width, boxes, seeds):
    corner, size, _ = tf.image.stateless_sample_distorted_bounding_box(
        [height, width, 3], boxes[None], seeds.view(np.int64), **tf_pipeline.SAMPLER
    )
    return (*corner.numpy()[:2].tolist(), *size.numpy()[:2].tolist())


def random_boxes(rng):
    corners = rng.random((rng.integers(0, 4), 2, 2), "f4")
    return (np.sort(corners, 1) if rng.random() < 0.9 else corners).reshape(-1, 4)


@pytest.mark.slow
def test_the_crop_sampler_seed_for_seed(backend):
    rng, pixels = np.random.default_rng(0), load_imagenet_kernels(Backend(backend))
    for _ in range(3000):
        height, width = rng.integers(1, rng.choice([8, 600, 600, 6000]), 2).tolist()
        case = height, width, random_boxes(rng), rng.integers(0, 2**64, 2, np.uint64)
        assert one_crop(pixels, *case) == tensorflow_crop(*case), case


@pytest.mark.slow
@pytest.mark.parametrize("recipe", tf_pipeline.RECIPES)
def test_evaluation_pixels(tmp_path, images, recipe):
    images = [*images, PNG]
    path = write(tmp_path / "f", image_records(images))
    tolerance = 58e-5 if recipe == "imagenet" else 1e-5
    found = TFRecordShards(path, transform=ImageNet(recipe, layout="HWC"))
    assert len(found) == len(images)
    for data, (image, _) in zip(images, found):
        expected = tf_pipeline.evaluation_image(data, recipe).numpy()
        assert np.abs(image.numpy() - expected).max() <= tolerance


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "epoch"), [("resnet", 0), ("imagenet", 1), ("darknet", 2)])
def test_training_pixels_for_the_same_crop_and_flip(tmp_path, images, recipe, epoch):
    rng, side = np.random.default_rng(epoch), tf_pipeline.RECIPES[recipe][0]
    boxes = [random_boxes(rng) for _ in images]
    records = [
        {**record, **dict(zip(tf_pipeline.BOX_KEYS, image_boxes.T))}
        for record, image_boxes in zip(image_records(images), boxes)
    ]
    transform = ImageNet(recipe, train=True, layout="HWC")
    dataset = TFRecordShards(write(tmp_path / "f", records), transform=transform, seed=3)
    dataset.set_epoch(epoch)
    plan = EpochPlan(Schedule(len(images), 1, "repeat", 0, 1), False, 3, epoch)
    seeds = plan.indices(range(len(images))).seeds.tolist()
    assert {seed % 2 for seed in seeds} == {0, 1}
    assert len(dataset) == len(images)

    def finished(crop, flip):
        resized = tf_pipeline.resize(crop[:, ::-1] if flip else crop, side, side)
        return tf_pipeline.normalise(resized, recipe).numpy()

    for data, image_boxes, seed, (image, _) in zip(images, boxes, seeds, dataset):
        whole = tf.io.decode_jpeg(data, 3).numpy()
        window = tensorflow_crop(*whole.shape[:2], image_boxes, np.array([seed >> 1, 0], np.uint64))
        top, left, height, width = window
        sliced = whole[top : top + height, left : left + width]
        assert np.abs(image.numpy() - finished(sliced, seed % 2)).max() <= 1e-5
        # TensorFlow's partial decode takes the crop's sides for the image's, in two columns.
        partial = tf.io.decode_and_crop_jpeg(data, window, 3).numpy()
        np.testing.assert_array_equal(partial[:, 1:-1], sliced[:, 1:-1])


def test_create_dataset_gives_the_batches_of_tf_data(tmp_path):
    records = image_records(DRAWN[:11])
    files = [str(write(tmp_path / "a", records[:6])), str(write(tmp_path / "b", records[6:]))]
    expected = list(tf_pipeline.create_dataset(files, 4, validation=True).as_numpy_iterator())
    found = list(create_dataset(tmp_path, 4, validation=True))
    assert len(found) == len(expected) == 2
    for (images, labels), (expected_images, expected_labels) in zip(found, expected):
        np.testing.assert_allclose(images.numpy(), expected_images, 0, 1e-5)
        np.testing.assert_array_equal(labels.numpy(), expected_labels, strict=True)
