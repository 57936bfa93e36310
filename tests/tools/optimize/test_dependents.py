"""`optimize --short-side` scales what is tied to an image's pixels, or names it."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import contents, encoded, picture, plain, serialized, write

from tfbridge import decode_example, optimize_images, read_records

pytestmark = pytest.mark.usefixtures("cli")
JPEG = encoded(picture(100, 160))
CLASSES = np.random.default_rng(0).choice(np.uint8([0, 7, 255]), (100, 160))


def halved(record, **options):
    report = optimize_images(write("in", [record]), "out", short_side=50, **options)
    (payload,) = read_records("out")
    return plain(decode_example(payload)), report["scaled"]


@pytest.mark.parametrize("mode", ["L", "P", "1", "RGB", "I;16"])
def test_masks_are_resized_with_their_own_values(mode):
    mask = Image.fromarray(CLASSES * np.uint16(200) if mode == "I;16" else CLASSES).convert(mode)
    files = [encoded(mask, "PNG"), encoded(mask.transpose(Image.Transpose.TRANSPOSE), "PNG")]
    icon = encoded(picture(9, 9), "PNG")
    example, scaled = halved({"image/encoded": JPEG, "image/object/mask": files, "icon": icon})
    assert scaled == ["image/object/mask"] and example["icon"] == [icon]
    for file, new in zip(files, example["image/object/mask"]):
        before, after = Image.open(io.BytesIO(file)), Image.open(io.BytesIO(new))
        assert (after.mode, after.getpalette()) == (before.mode, before.getpalette())
        assert np.array_equal(after, np.array(before)[1::2, 1::2])


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            {
                "a/bbox/xmin": [1.5],
                "a/bbox/xmax": [160.0],
                "a/bbox/ymin": [2.0],
                "a/bbox/label": [9],
            },
            {"a/bbox/xmin": [0.75], "a/bbox/xmax": [80.0], "a/bbox/ymin": [1.0]},
        ),
        ({"boxes": [10, 20, 160, 100, -1, -1, -1, -1]}, {"boxes": [5, 10, 80, 50, -1, -1, -1, -1]}),
        (
            dict.fromkeys(["x1", "y1", "x2", "y2"], (40,)),
            dict.fromkeys(["x1", "y1", "x2", "y2"], (20,)),
        ),
        ({"objects/bbox": [0.1, 0.2, 0.5, 1], "objects/area": [400]}, {"objects/area": [100]}),
        ({"bbox/xmin": [0.5], "bbox/width": [30.0]}, {"bbox/width": [15.0]}),
        (
            {"object/keypoint/y": [50.0], "object/num_keypoints": [17]},
            {"object/keypoint/y": [25.0]},
        ),
        ({"x": [40], "y": [9], "x1": [40], "area": [70], "attention_mask": [1, 0]}, {}),
    ],
)
def test_coordinates_in_pixels_follow_the_image(before, after):
    example, scaled = halved({"image": JPEG, **before})
    expected = {**before, **after}
    assert {key: example[key] for key in before} == {
        k: pytest.approx(list(v)) for k, v in expected.items()
    }
    assert scaled == sorted(after)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("target", CLASSES.tobytes()),
        ("target", CLASSES.astype(int)),
        ("target", serialized(CLASSES)),
        ("target", encoded(Image.fromarray(CLASSES), "TIFF")),
        ("target", encoded(Image.fromarray(CLASSES), "PNG")[:200]),
        ("depth", JPEG),
        ("mask", encoded(Image.fromarray(CLASSES[::2, ::2]), "PNG")),
        ("keypoints", [10, 20, 2]),
        ("segmentation", [10.0, 20.0, 30.0, 20.0, 20.0, 40.0]),
        ("boxes", [10, 20, 30, 40, 7]),
        ("boxes", [0, 0, 900, 900]),
        ("boxes", "[10, 20, 30, 40]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_scaled_is_named_and_can_be_kept(cli, key, value):
    write("in", [{"image": JPEG}, {"image": JPEG, key: value}])
    arguments = "optimize", "in", "out", "--short-side", 50, "--image-key", "image"
    message = cli(*arguments, code=1)
    assert f"in: record 1: feature '{key}'" in message and f"--keep-feature {key}" in message
    assert contents(Path("out")) == {}
    cli(*arguments, "--keep-feature", key)
    before, after = (plain(decode_example(list(read_records(name))[1])) for name in ("in", "out"))
    assert after[key] == before[key] and after["image"] != before["image"]


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_boxes_of_one_of_several_images_are_refused(cli, kind):
    write(
        "in", [{"left": JPEG, "right": encoded(picture(200, 200), kind), "boxes": [1, 2, 30, 40]}]
    )
    assert "one of several images" in cli("optimize", "in", "out", "--short-side", 50, code=1)
    assert "needs --short-side" in cli("optimize", "in", "out", "--keep-feature", "x", code=2)
