"""inspect recognises boxes, masks and videos, and contact sheets show them."""

import numpy as np
import pytest
import torch
from PIL import Image
from scenes import BOXES, CLASSES, INSTANCES, LABELS, SIDES, mask_file, scene, shard_of
from support import encoded, image_records, picture, write
from torchvision import transforms as v1
from torchvision.transforms import v2

import tfbridge
from tfbridge import Boxes, Clips, Images, TFRecordShards, inspect_records, write_contact_sheet

SCENES = [scene(number, number % 3) for number in range(6)]
FRAMES = [encoded(Image.new("L", (128, 128), 10 * number), "PNG") for number in range(9)]
RED = (255, 0, 0)


def without(keys, records=SCENES):
    return [{key: record[key] for key in record.keys() - keys} for record in records]


def last_item_of_pasted(printed, path):
    source = printed[printed.index("recipe = ") : printed.index("features = ")]
    names = {name: getattr(tfbridge, name) for name in ("Images", "Boxes", "Masks", "Clips")}
    names["transform"] = v2.Resize((8, 8))
    exec(source, names)
    return list(TFRecordShards(path, transform=names["recipe"]))[-1]


@pytest.mark.parametrize(
    ("records", "job", "shapes"),
    [
        (
            SCENES,
            "detection",
            {"boxes": (2, 4), "masks": (2, 8, 8), "mask": (8, 8), "labels": (2,)},
        ),
        (without({INSTANCES, CLASSES}), "detection", {"boxes": (2, 4), "labels": (2,)}),
        (without({INSTANCES, LABELS, *SIDES}), "segmentation", {"mask": (8, 8)}),
        (without({CLASSES, *SIDES}), "segmentation", {"masks": (2, 8, 8), "labels": (2,)}),
        (
            [{**r, **{key: r[key] * 30 for key in SIDES}} for r in without({INSTANCES, CLASSES})],
            "detection",
            {"boxes": (2, 4), "labels": (2,)},
        ),
    ],
)
def test_the_printed_recipe_reads_the_scenes(tmp_path, cli, records, job, shapes):
    path = shard_of(tmp_path, records)
    printed = cli("inspect", path)
    assert f"These records are for {job}." in printed
    _, target = last_item_of_pasted(printed, path)
    assert {name: value.shape for name, value in target.items()} == shapes


@pytest.mark.parametrize(
    "record",
    [
        tfbridge.encode_sequence_example({"clip/label/index": 4}, {"image/encoded": FRAMES}),
        {'vi"deo\x1b': FRAMES, "label": 4},
    ],
    ids=["feature list", "list of bytes"],
)
def test_the_printed_recipe_reads_the_videos(tmp_path, cli, record):
    path = write(tmp_path / "f", [record])
    clip, label = last_item_of_pasted(cli("inspect", path), path)
    assert clip.shape == (16, 3, 8, 8) and label == 4


def test_the_order_of_a_list_of_boxes_is_taken_from_tfds_and_never_guessed(tmp_path, shared_data):
    report = inspect_records(shared_data / "tfds/photos/small/2.0.0/photos-train*")
    assert 'Boxes("objects/bbox", format="yxyx")' in report["recipe"]
    assert '"labels": "objects/label"' in report["recipe"]
    path = write(tmp_path / "f", [{"image": FRAMES[0], "boxes": [0.1, 0.2, 0.3, 0.4]}])
    assert 'Boxes("boxes"),  # Add format=' in inspect_records(path)["recipe"]


def test_other_records_get_no_recipe(tmp_path):
    (classified,) = image_records(FRAMES[:1])
    others = [classified, {**classified, **dict.fromkeys(SIDES, 0.5)}, {"steps/image": FRAMES}]
    for number, record in enumerate(others):
        assert "recipe" not in inspect_records(write(tmp_path / str(number), [record]))


def sheet_of(tmp_path, records, **options):
    path = write(tmp_path / "records", records)
    write_contact_sheet(path, tmp_path / "sheet.png", overwrite=True, **options)
    return np.array(Image.open(tmp_path / "sheet.png"))


def extent(is_marked):
    rows, columns = np.nonzero(is_marked)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def black_scene():
    mask = np.zeros((224, 224))
    mask[150:200, 10:40] = 3
    sides = dict(zip(SIDES, np.float32([[28], [56], [84], [112]]) / 224))
    return {
        "image/encoded": encoded(Image.new("RGB", (224, 224))),
        **sides,
        CLASSES: mask_file(mask),
    }


def unchanged(image, target):
    return image, target


MIRROR = v2.RandomHorizontalFlip(1)
FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32), v2.Normalize([9] * 3, [2] * 3)]
AS_CENTRES = v2.ConvertBoundingBoxFormat("CXCYWH")


@pytest.mark.parametrize(
    ("transform", "box", "mask"),
    [
        (None, [28, 56, 84, 112], [10, 150, 40, 200]),
        (v2.Compose([MIRROR, AS_CENTRES, *FLOATS]), [140, 56, 196, 112], [184, 150, 214, 200]),
    ],
)
def test_a_sheet_shows_boxes_and_masks_after_the_transform(tmp_path, transform, box, mask):
    sheet = sheet_of(tmp_path, [black_scene()], transform=transform)
    assert extent((sheet == RED).all(2)) == box
    assert extent((sheet == (0, 45, 127)).all(2)) == mask


@pytest.mark.filterwarnings("ignore:Images runs")
def test_a_sheet_takes_the_targets_of_a_recipe(tmp_path):
    recipe = Images(v2.Compose([unchanged, MIRROR, AS_CENTRES]), targets={"b": Boxes(BOXES)})
    sheet = sheet_of(tmp_path, [black_scene()], transform=recipe)
    assert extent((sheet == RED).all(2)) == [140, 56, 196, 112]


@pytest.mark.filterwarnings("ignore:Images runs")
@pytest.mark.parametrize("transform", [v1.RandomHorizontalFlip(), lambda image: image.rotate(9)])
def test_a_transform_of_only_the_image_shows_only_that(tmp_path, transform):
    assert not sheet_of(tmp_path, [black_scene()], transform=transform)[:224, :224].any()


def test_targets_that_do_not_fit_are_left_off_the_sheet(tmp_path):
    record = {**black_scene(), CLASSES: encoded(picture(9, 9), "PNG")}
    with pytest.warns(UserWarning, match="shows no boxes or masks.*found 9 x 9"):
        assert not sheet_of(tmp_path, [record])[:224, :224].any()


@pytest.mark.parametrize(
    ("transform", "levels"),
    [
        (None, [0, 40, 80]),
        (v2.RandomInvert(1), [255, 185, 175]),
        (Clips(v2.Identity(), train=False, frames=3, label_key=None), [30, 40, 50]),
    ],
)
def test_a_sheet_shows_three_frames_of_a_video(tmp_path, transform, levels):
    video = tfbridge.encode_sequence_example({}, {"image/encoded": FRAMES})
    sheet = sheet_of(tmp_path, [video], transform=transform)
    assert sheet[50, 50 :: sheet.shape[1] // 3, 0].tolist() == levels
