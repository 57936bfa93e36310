"""`images` gives every split the same labels, and stores what the pictures show."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps
from support import contents, encoded, picture

from tfbridge import decode_example, decode_image, read_records

pytestmark = pytest.mark.usefixtures("cli")
JPEG = encoded(picture(8, 8))


def save(path, data=JPEG):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data)


def folders(root, classes):
    for name in classes.split():
        save(f"{root}/{name}/x.jpg")
    return root


def records(paths="out"):
    return list(map(decode_example, read_records(paths)))


def labels(paths):
    return {r["image/class/text"][0].decode(): r["image/class/label"][0] for r in records(paths)}


def test_a_split_that_lacks_a_class_of_the_folder_beside_it(cli):
    folders("photos/train", "ant bee cat")
    folders("photos/val", "ant cat")
    folders("photos/test", "images")
    assert "has the class 'bee'" in (message := cli("images", "photos/val", "a/x", code=1))
    assert f"Pass --classes {Path('photos/train').absolute()} " in message
    cli("images", "photos/val", "a/x", "--classes", "photos/train")
    cli("images", "photos/train", "b/x")
    assert labels("a") == {"ant": 1, "cat": 3} and labels("b")["cat"] == 3
    assert "no folder for the class 'bee'" in cli(
        "images", "photos/train", "c/x", "--classes", "photos/val", code=1
    )


@pytest.mark.parametrize(
    ("first", "second", "conflict"),
    [
        ("ant bee cat", "ant cat", "'cat'"),
        ("ant cat", "ant bee cat", "'cat'"),
        ("ant bee", "ant cat", "label 2 is the class 'bee', and here it would be 'cat'"),
        ("ant", "bee", "label 1 is the class 'ant'"),
    ],
)
@pytest.mark.parametrize("out", ["out", "memory://labels"])
def test_shards_side_by_side_have_the_same_labels(cli, out, first, second, conflict):
    cli("images", folders("a", first), f"{out}/{len(first)}{len(second)}/train")
    directory = f"{out}/{len(first)}{len(second)}"
    assert conflict in cli("images", folders("b", second), f"{directory}/val", code=1)
    assert len(records(directory)) == len(first.split())


def test_shards_that_agree_or_are_unrelated_may_be_side_by_side(cli):
    cli("images", folders("a", "ant bee cat"), "out/train")
    cli("images", folders("b", "ant bee"), "out/val")
    cli("images", folders("c", "ant cat"), "out/test", "--classes", "a")
    cli("images", folders("d", "rose tulip"), "out/flowers")
    shutil.rmtree("d/rose")
    cli("images", "d", "out/flowers", "--overwrite")
    assert labels("out/test-*") == {"ant": 1, "cat": 3} and labels("out/flowers-*") == {"tulip": 1}


def test_boxes_that_may_be_misnamed_are_not_dropped(cli):
    save("in/a/1.jpg")
    Path("boxes.csv").write_text("1.jpg,0,0,1,1\n2.png,0,0,1,1\n")
    assert "Left out 1 box(es)" in cli("images", "in", "a/x", "--boxes", "boxes.csv")
    save("in/a/2.jpg")
    arguments = "images", "in", "out/x", "--boxes", "boxes.csv"
    assert "such as '2.png', while images such as a/2.jpg have none" in cli(*arguments, code=1)
    assert "Left out 1 box(es)" in cli(*arguments, "--skip-unmatched-boxes")


@pytest.mark.parametrize(("kind", "bits"), [("PNG", 10), ("PNG", 12), ("TIFF", 12), ("PPM", 14)])
def test_scans_are_scaled_by_the_bits_that_they_use(cli, kind, bits):
    ramp = np.linspace(0, 2**bits - 1, 64 * 64).astype("uint16").reshape(64, 64)
    for name, samples in ("bright", ramp), ("dim", ramp // 2):
        image = Image.fromarray(samples)
        save(f"in/{name}/x", encoded(image.convert("I") if kind == "PPM" else image, kind))
    message = cli("images", "in", "out/x", "--skip-unreadable", code=1)
    assert "nearly black" in message and "--bit-depth" in message and contents(Path("out")) == {}
    assert "bits cannot hold" in cli("images", "in", "out/x", "--bit-depth", bits - 1, code=1)
    cli("images", "in", "out/x", "--bit-depth", bits)
    for record in records():
        expected = ramp * (256 / 2**bits) / record["image/class/label"][0]
        assert np.abs(decode_image(record["image/encoded"][0])[..., 0] - expected).max() < 4
    cli("images", "in", "dark/x", "--bit-depth", 16)
    assert "at most 16" in cli("images", "in", "o/x", "--bit-depth", 17, code=2)


def test_deep_colour_that_pillow_would_cut_is_refused(cli):
    save("in/a/x.ppm", b"P6 2 2 65535\n" + np.full(12, 4000, ">u2").tobytes())
    for flags in [], ["--bit-depth", 12]:
        assert "Save it as PNG" in cli("images", "in", "out/x", *flags, code=1)
    cli("images", "in", "out/x", "--bit-depth", 16)


def rotated(orientation, kind="JPEG"):
    pixels = np.zeros((48, 80, 3), "uint8")
    pixels[8:24, 16:32] = 255
    exif = Image.Exif()
    exif[274] = orientation
    return encoded(Image.fromarray(pixels), kind, exif=exif)


@pytest.mark.parametrize("flags", [[], ["--short-side", 24]], ids=["whole", "smaller"])
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_exif_apply_stores_what_viewers_show(cli, kind, flags):
    for orientation in range(1, 9):
        save(f"in/a/{orientation}", rotated(orientation, kind))
    assert "Turned 7 image(s) upright" in cli("images", "in", "out/x", "--exif", "apply", *flags)
    for record in records():
        shown = ImageOps.exif_transpose(
            Image.open(Path("in", record["image/filename"][0].decode()))
        )
        image = Image.open(io.BytesIO(record["image/encoded"][0]))
        assert image.size == (record["image/width"], record["image/height"])
        assert image.size == tuple(side // (2 if flags else 1) for side in shown.size)
        assert np.abs(np.array(image, int) - np.array(shown.resize(image.size))).mean() < 3
        assert image.getexif().get(274, 1) == 1


def test_rotated_photographs_are_kept_and_counted_by_default(cli):
    save("in/a/1.jpg", rotated(6))
    save("in/a/2.jpg", rotated(1))
    assert "1 image(s) have an EXIF rotation; --exif apply" in cli("images", "in", "out/x")
    assert {record["image/encoded"][0] for record in records()} == {rotated(6), rotated(1)}
    assert json.loads(cli("images", "in", "o/x", "--json"))["rotated"] == 1


@pytest.mark.parametrize(("exif", "box"), [("apply", "24,16,40,32"), ("ignore", "16,8,32,24")])
def test_with_boxes_the_user_says_which_picture_they_were_drawn_on(cli, exif, box):
    save("in/a/1.jpg", rotated(6))
    Path("boxes.csv").write_text(f"1.jpg,{box}\n")
    arguments = "images", "in", "out/x", "--boxes", "boxes.csv", "--box-units", "pixels"
    assert f"--exif {exif}" in cli(*arguments, "--skip-unreadable", code=1)
    cli(*arguments, "--exif", exif)
    (record,) = records()
    image = Image.open(io.BytesIO(record["image/encoded"][0]))
    sides = [record[f"image/object/bbox/{side}"][0] for side in ("xmin", "ymin", "xmax", "ymax")]
    assert np.array(image.crop(np.round(np.multiply(sides, image.size * 2)).tolist())).min() > 230
