"""`--short-side`, on `optimize` and on `images`."""

import io
import json
from pathlib import Path

import numpy as np
import prepared
import pytest
from PIL import Image
from support import contents, encoded, image_records, jpeg_kinds, picture, plain, write

from tfbridge import TFDSDataset, decode_example, optimize_images, read_records
from tfbridge.images.reencoding import restart_markers

PHOTO = picture(150, 256)
JPEG = encoded(PHOTO, quality=95)


@pytest.fixture(autouse=True)
def no_jpegtran(monkeypatch):
    monkeypatch.setenv("TFBRIDGE_JPEGTRAN", "absent")


def examples(path):
    return [
        {key: plain(values) for key, values in decode_example(r).items()}
        for r in read_records(path)
    ]


def opened(example, key="image/encoded"):
    return Image.open(io.BytesIO(example[key][0]))


def test_every_kind_is_resized_with_markers_that_form_a_grid(cli):
    kinds = jpeg_kinds(PHOTO)
    write("in", image_records(kinds.values()))
    printed = cli("optimize", "in", "out", "--short-side", 60, "--quality", 97)
    assert f"{len(kinds)} resized to a short side of 60 at quality 97, 0 kept" in printed
    assert "This is lossy" in printed
    for (kind, before), example in zip(kinds.items(), examples("out")):
        after = opened(example)
        assert (after.size, after.mode) == ((102, 60), "L" if kind == "grey" else "RGB"), kind
        expected = Image.open(io.BytesIO(before)).convert("RGB").resize((102, 60))
        assert np.abs(np.array(after.convert("RGB"), int) - np.array(expected)).mean() < 6, kind
        layout = restart_markers._read_mcu_grid(example["image/encoded"][0])
        assert layout.interval and layout.tile_width, kind
        assert after.getexif().get(0x0112) == (6 if "EXIF" in kind else None)


def test_quality_sets_the_size(tmp_path):
    path, sizes = write(tmp_path / "in", image_records([JPEG])), []
    for quality in 50, None, 90, 100:
        report = optimize_images(path, tmp_path / str(quality), short_side=99, quality=quality)
        assert report["lossy"] == {"short_side": 99, "quality": quality or 90}
        sizes.append(report["bytes_after"])
    assert sizes[0] < sizes[1] == sizes[2] < sizes[3]


def test_what_is_small_damaged_or_no_jpeg_is_kept_as_it_is(cli):
    images = [encoded(picture(60, 400)), encoded(picture(9, 9)), JPEG[:900], encoded(PHOTO, "PNG")]
    records = [{**record, "image/height": 5, "image/width": 7} for record in image_records(images)]
    write("in", [*records, b"\xffno Example"])
    report = json.loads(cli("optimize", "in", "out", "--short-side", 60, "--json"))
    assert report["images"] == {"resized": 0, "already_small": 2, "damaged": 1}
    assert [entry["record"] for entry in report["damaged_images"]] == [2]
    assert Path("out/in").read_bytes() == Path("in").read_bytes()


@pytest.mark.parametrize(
    ("key", "sizes", "changed"),
    [
        (
            "image/encoded",
            {"image/height": 1, "image/width": 1},
            {"image/height": 75, "image/width": 128},
        ),
        ("image_raw", {"height": 150, "width": 256}, {"height": 75, "width": 128}),
        ("image", {"image/shape": [150, 256, 3]}, {"image/shape": [75, 128, 3]}),
        ("photo", {"height": 182, "width": 60}, {}),
        ("image", {"original_height": 150, "original_width": 256}, {}),
    ],
)
def test_the_stored_size_follows_and_nothing_else_changes(cli, key, sizes, changed):
    others = {"image/object/bbox/xmin": [0.1, 0.5], "image/object/bbox/label": [7, 9], "id": b"a"}
    write("in", [{key: JPEG, **sizes, **others}])
    assert "warning" not in cli("optimize", "in", "out", "--short-side", 75)
    (before,), (after,) = examples("in"), examples("out")
    expected = {**before, **{name: np.ravel(value).tolist() for name, value in changed.items()}}
    assert {**after, key: 0} == {**expected, key: 0} and opened(after, key).size == (128, 75)


@pytest.mark.parametrize("has_png", [False, True])
def test_a_tfds_directory_opens_afterwards_though_it_fixed_the_size(tmp_path, has_png):
    frames = prepared.sequence(prepared.features_dict(feature=prepared.image(150, -1, 3)))
    features = {**prepared.PICTURES, "image": prepared.image(150, 256, 3), "clip": frames}
    features["icon"] = prepared.image(6, 8, 3)
    record = {
        "id": 0,
        "image": JPEG,
        "label": 2,
        "clip/feature": [JPEG] * 2,
        "icon": encoded(picture(6, 8)),
    }
    other = {"image": encoded(PHOTO, "PNG"), "clip/feature": []} if has_png else {}
    records = [record, {**record, **other}]
    source = prepared.prepare(tmp_path / "toy" / "1.0.0", features, {"train": [records]})
    (source / "label.labels.txt").write_text("cat\ndog\nowl\n")
    report = optimize_images(source, tmp_path / "out", short_side=75)
    assert (len(report["files"]), len(report["metadata"])) == (1, 3)
    before, after = contents(source), contents(tmp_path / "out")
    assert (
        after.keys() == before.keys() and after["dataset_info.json"] == before["dataset_info.json"]
    )
    dataset = TFDSDataset(tmp_path / "out", shuffle=False, as_supervised=False)
    assert dataset.label_names() == ["cat", "dog", "owl"]
    first, second = dataset
    assert first["image"].shape == first["clip"]["feature"][1].shape == (75, 128, 3)
    assert (first["icon"].shape[0], second["image"].shape[0]) == (6, 150 if has_png else 75)


def test_all_splits_go_into_one_directory_at_once_or_in_turn(tmp_path):
    record = {"id": 0, "image": JPEG, "label": 2}
    features = {**prepared.PICTURES, "image": prepared.image(150, 256, 3)}
    splits = {"train": [[record], [record]], "test": [[record]]}
    source = prepared.prepare(tmp_path / "toy" / "1.0.0", features, splits)
    assert len(optimize_images(source, tmp_path / "a", short_side=75)["files"]) == 3
    for split in splits:
        optimize_images(source / f"*-{split}.*", tmp_path / "b", short_side=75)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    ((example),) = TFDSDataset(tmp_path / "b", split="test", as_supervised=False)
    assert example["image"].shape == (75, 128, 3)


def test_a_directory_that_tfds_prepared_keeps_its_other_features(tmp_path, shared_data):
    source = shared_data / "tfds" / "photos" / "large" / "2.0.0"
    assert optimize_images(source, tmp_path, short_side=8)["images"]["resized"]
    before, after = (TFDSDataset(d, shuffle=False, as_supervised=False) for d in (source, tmp_path))
    for one, other in zip(before, after):
        assert plain({**one, "image": 0}) == plain({**other, "image": 0})
        assert min(other["image"].shape[:2]) == 8


def test_images_shrinks_as_optimize_does_and_converts_only_once(cli):
    Path("photos/a").mkdir(parents=True)
    files = {"1.jpg": JPEG, "2.png": encoded(PHOTO, "PNG"), "3.jpg": encoded(picture(20, 90))}
    for name, data in files.items():
        Path("photos/a", name).write_bytes(data)
    Path("boxes.csv").write_text("1.jpg,64,30,128,150\n")
    flags = "--boxes", "boxes.csv", "--box-units", "pixels"
    printed = cli("images", "photos", "small/train", *flags, "--short-side", 75, "--optimize")
    assert "2 resized" in printed and "1 kept (1 already small)" in printed and "lossy" in printed
    cli("images", "photos", "whole/train", *flags)
    cli("optimize", "whole", "later", "--short-side", 75)
    small, later = (
        sorted(examples(d), key=lambda e: e["image/filename"]) for d in ("small", "later")
    )
    assert (small[0], small[2]) == (later[0], later[2])
    assert (small[0]["image/object/bbox/xmin"], small[2]["image/encoded"]) == (
        [0.25],
        [files["3.jpg"]],
    )
    assert (
        opened(small[1]).size == (*small[1]["image/width"], *small[1]["image/height"]) == (128, 75)
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--quality", 80], "needs --short-side"),
        (["--short-side", 0], "at least 1"),
        (["--short-side", 9, "--quality", 101], "at most 100"),
    ],
)
def test_bad_flags(cli, flags, message):
    write("in", image_records([JPEG]))
    assert message in cli("optimize", "in", "out", *flags, code=2)
    assert not Path("out").exists()
