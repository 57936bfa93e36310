"""Boxes, masks and videos as TFDS and TensorFlow write them load with no glue."""

import numpy as np
import pytest
import tensorflow as tf
import torch
from offline_tfds import tfds, written
from support import encoded, picture
from tensorflow_datasets.core.features.bounding_boxes_utils import BBoxFormat
from torchvision.transforms import v2

from tfbridge import Boxes, Clips, Images, Masks, TFDSDataset, TFRecordShards

F = tfds.features
SIZE = 24, 32
MIRROR = v2.RandomHorizontalFlip(1)
FEATURES = {
    "id": F.Scalar(np.int64),
    "image": F.Image(encoding_format="png"),
    "thumbnail": F.Image(),
    "segmentation": F.LabeledImage(labels=21, shape=(None, None, 1)),
    "panoptic": F.Image(shape=(None, None, 1), dtype=np.uint16),
    "objects": F.Sequence(
        {
            "bbox": F.BBoxFeature(),
            "in_pixels": F.BBoxFeature(bbox_format=BBoxFormat.XYWH),
            "label": F.ClassLabel(num_classes=9),
            "mask": F.Image(shape=(None, None, 1)),
        }
    ),
    "video": F.Video((None, *SIZE, 3)),
    "action": F.ClassLabel(num_classes=4),
}


def example(number):
    rng = np.random.default_rng(number)
    objects = [
        {
            "bbox": F.BBox(ymin=0.25, xmin=k / 8, ymax=0.75, xmax=0.5),
            "in_pixels": np.float32([4 * k, 6, 16 - 4 * k, 12]),
            "label": k + 1,
            "mask": rng.integers(0, 2, (*SIZE, 1), np.uint8),
        }
        for k in range(number)
    ]
    return {
        "id": number,
        "image": np.array(picture(*SIZE, number)),
        "thumbnail": np.array(picture(4, 4)),
        "segmentation": rng.integers(0, 21, (*SIZE, 1), np.uint8),
        "panoptic": rng.integers(0, 60000, (*SIZE, 1), np.uint16),
        "objects": objects,
        "video": np.stack([picture(*SIZE, 9 * number + t) for t in range(5)]),
        "action": number,
    }


EXAMPLES = [example(number) for number in range(4)]


class Scenes(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        return tfds.core.DatasetInfo(builder=self, features=F.FeaturesDict(FEATURES))

    def _split_generators(self, _):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        return enumerate(EXAMPLES)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return written(Scenes, tmp_path_factory.mktemp("tfds"), 2).data_dir


def mirrored(values):
    return np.moveaxis(np.flip(values, -2), -1, -3).tolist()


@pytest.mark.parametrize("cache", ["auto", None])
@pytest.mark.parametrize("box_key", ["objects/bbox", "objects/in_pixels"])
def test_tfds_boxes_and_masks(directory, box_key, cache):
    targets = {
        "boxes": Boxes(box_key),
        "labels": "objects/label",
        "masks": Masks("objects/mask", instances=True),
        "classes": Masks("segmentation"),
        "ids": Masks("panoptic"),
    }
    recipe = Images(MIRROR, targets=targets, keep=["id"])
    items = list(TFDSDataset(directory, transform=recipe, cache=cache))
    assert len(items) == 4
    for image, target, kept in items:
        stored = EXAMPLES[kept["id"]]
        objects = stored["objects"]
        assert image.tolist() == mirrored(stored["image"])
        assert target["boxes"].tolist() == [[16, 6, 32 - 4 * k, 18] for k in range(len(objects))]
        assert target["labels"].tolist() == [each["label"] for each in objects]
        assert target["masks"].tolist() == [mirrored(each["mask"])[0] for each in objects]
        assert [target["classes"].tolist()] == mirrored(stored["segmentation"])
        assert [target["ids"].tolist()] == mirrored(stored["panoptic"])


def test_tfds_videos(directory):
    dataset = TFDSDataset(directory, transform=Clips(MIRROR, train=False, frames=2, stride=2))
    found = {int(label): clip.tolist() for clip, label in dataset}
    assert found == {each["action"]: mirrored(each["video"][1:4:2]) for each in EXAMPLES}


def write_with_tensorflow(path, messages):
    with tf.io.TFRecordWriter(str(path)) as writer:
        for message in messages:
            writer.write(message.SerializeToString())
    return path


@pytest.mark.parametrize("backend", ["numba", "tensorflow"])
def test_the_object_detection_apis_records_with_empty_lists(tmp_path, backend):
    messages = [tf.train.Example(), tf.train.Example()]
    for count, message in enumerate(messages):
        feature = message.features.feature
        feature["image/encoded"].bytes_list.value.append(encoded(picture(*SIZE)))
        for side, value in {"xmin": 0, "ymin": 0.5, "xmax": 0.25, "ymax": 1}.items():
            feature[f"image/object/bbox/{side}"].float_list.value.extend([value] * count)
        feature["image/object/class/label"].int64_list.value.extend([7] * count)
    targets = {"boxes": Boxes("image/object/bbox"), "labels": "image/object/class/label"}
    path = write_with_tensorflow(tmp_path / "train.record", messages)
    dataset = TFRecordShards(path, transform=Images(MIRROR, targets=targets), backend=backend)
    assert [target["boxes"].tolist() for _, target in dataset] == [[], [[24, 12, 32, 24]]]


@pytest.mark.parametrize("backend", ["numba", "tensorflow"])
def test_dmvrs_sequence_examples(tmp_path, backend):
    message = tf.train.SequenceExample()
    message.context.feature["clip/label/index"].int64_list.value.append(3)
    for frame in range(4):
        step = message.feature_lists.feature_list["image/encoded"].feature.add()
        step.bytes_list.value.append(encoded(picture(*SIZE, frame), "PNG"))
    path = write_with_tensorflow(tmp_path / "videos", [message])
    recipe = Clips(v2.Identity(), train=False, frames=2)
    ((clip, label),) = TFRecordShards(path, transform=recipe, backend=backend)
    expected = torch.from_numpy(np.stack([picture(*SIZE, frame) for frame in (1, 2)]))
    assert label == 3 and torch.equal(clip, expected.movedim(3, 1))
