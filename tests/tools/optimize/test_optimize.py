import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import contents, delimited, encoded, image_records, jpeg_kinds, picture, write

import tfbridge
from tfbridge import ImageNet, TFRecordShards, decode_example, decode_image, read_records
from tfbridge.images.reencoding import restart_markers

pytestmark = pytest.mark.usefixtures("jpegtran")

IMAGE = picture(150, 256)
JPEG, KINDS = encoded(IMAGE, quality=95), jpeg_kinds(IMAGE)


def stored(paths, key="image/encoded"):
    return [decode_example(record)[key][0] for record in read_records(paths)]


def tile_width(image):
    layout = restart_markers._read_mcu_grid(image)
    return layout.tile_width if layout and layout.interval else None


def optimized(cli, images, *flags):
    write("in", image_records(images))
    return json.loads(cli("optimize", "in", "out", "--json", *flags)), stored("out")


def test_every_kind_keeps_its_pixels_and_the_loader_its_output(cli):
    report, images = optimized(cli, [JPEG] * 4 + list(KINDS.values()))
    for (kind, before), after in zip(KINDS.items(), images[4:]):
        assert np.array_equal(decode_image(before), decode_image(after)), kind
        if "CMYK" in kind or kind == "YCCK":
            assert after == before
        elif "bytes" not in kind and "JFIF" not in kind:
            assert tile_width(after) == 32, kind
    assert sum(report["images"].values()) == report["records"] == len(images)
    for train in False, True:
        options = {"transform": ImageNet(train=train, size=40), "batch_size": 64}
        before, after = (next(iter(TFRecordShards(path, **options))) for path in ("in", "out"))
        assert before[0].equal(after[0]) and before[1].equal(after[1])


def test_names_order_compression_and_all_other_bytes_are_kept(cli):
    def record(number, image):
        """Unpacked numbers, a value before its key, an unknown field: none is spelled anew."""
        ids = delimited(2, delimited(3, bytes([8, number, 8, 1]))) + delimited(1, b"id")
        values = delimited(
            1, b"".join(delimited(1, value) for value in (b"text", image, b"", image))
        )
        pictures = delimited(1, b"pictures") + delimited(2, values)
        return b"\x18\x05" + delimited(1, delimited(1, ids) + delimited(1, pictures)) + b"\x20\x01"

    def shard(name, image):
        return {"a": [record(n, image) for n in range(9)], "b.gz": [b"\xffno Example"], "c": []}[
            name
        ]

    os.mkdir("in")
    for name, compression in ("a", None), ("b.gz", "gzip"), ("c", None):
        write(f"in/{name}", shard(name, JPEG), compression)
    before = contents(Path("in"))
    assert "18 given restart markers, 0 kept" in cli("optimize", "in", "out")
    assert contents(Path("in")) == before and list(contents(Path("out"))) == list(before)
    assert Path("out/b.gz").read_bytes()[:2] == b"\x1f\x8b"
    image = decode_example(next(read_records("out/a")))["pictures"][1]
    assert tile_width(image) == 32
    assert all(list(read_records(f"out/{name}")) == shard(name, image) for name in before)


def test_metadata_and_trailers_are_kept(cli):
    kinds = [KINDS[kind] for kind in ("rotated by EXIF", "with a thumbnail", "bytes after the end")]
    multiple = JPEG[:2] + b"\xff\xe2\x00\x08MPF\0ab" + JPEG[2:] + JPEG
    _, (rotated, commented, trailed, kept) = optimized(cli, [*kinds, multiple])
    Path("rotated.jpg").write_bytes(rotated)
    with Image.open("rotated.jpg") as image:
        assert image.getexif()[0x0112] == 6
    assert encoded(picture(8, 8)) in commented and trailed.endswith(b"\xff\xd9trailer")
    assert all(map(tile_width, (rotated, commented, trailed))) and kept == multiple


@pytest.mark.parametrize("quality", [5, 40, 90])
@pytest.mark.parametrize("progressive", [False, True])
def test_a_file_grows_by_at_most_3_percent(cli, quality, progressive):
    options = {"quality": quality, "optimize": True, "progressive": progressive, "subsampling": 0}
    report, _ = optimized(cli, [encoded(picture(200, n), **options) for n in range(17, 500, 47)])
    assert report["bytes_after"] == os.path.getsize("out/in") <= 1.03 * os.path.getsize("in")
    assert progressive or quality < 90 or report["images"]["rewritten"] >= 10


def test_a_second_run_changes_nothing(cli):
    optimized(cli, [JPEG] * 3)
    assert "0 given restart markers, 3 kept (3 already suitable)" in cli("optimize", "out", "again")
    assert contents(Path("again")) == contents(Path("out"))


def test_damaged_and_other_images_are_kept_and_the_damaged_named(cli):
    images = [JPEG, JPEG[:-900], JPEG[:-900] + JPEG[-2:], encoded(IMAGE, "PNG")]
    report, after = optimized(cli, images)
    assert after[0] != JPEG and after[1:] == images[1:]
    assert [place["record"] for place in report["damaged_images"]] == [1, 2]
    assert "in: record 2" in cli("optimize", "in", "out", "--overwrite")


@pytest.mark.parametrize(
    ("change", "afterwards"),
    [
        ("-grayscale", ""),
        ("-flip vertical", ""),
        ("-progressive", ""),
        ("", 'case "$*" in *" 1B") ;; *) exit 2 ;; esac'),  # It warns, except when first tried.
    ],
)
def test_an_image_that_comes_back_otherwise_is_kept(cli, monkeypatch, change, afterwards):
    real = shutil.which(os.environ.get("TFBRIDGE_JPEGTRAN") or "jpegtran")
    Path("faulty").write_text(f'#!/bin/sh -e\n"{real}" {change} "$@"\n{afterwards}\n')
    Path("faulty").chmod(0o755)
    monkeypatch.setenv("TFBRIDGE_JPEGTRAN", os.path.abspath("faulty"))
    report, after = optimized(cli, [JPEG])
    assert after == [JPEG] and report["images"]["unsupported"] == 1


def test_a_jpegtran_that_hangs_is_given_up(cli, monkeypatch):
    monkeypatch.setattr(restart_markers, "_TIMEOUT_SECONDS", 1)
    monkeypatch.setenv("TFBRIDGE_JPEGTRAN", os.path.abspath("stuck"))
    Path("stuck").write_text('#!/bin/sh\ncase "$*" in *" 1B") exit 0 ;; esac\nexec sleep 3600\n')
    Path("stuck").chmod(0o755)
    report, after = optimized(cli, [JPEG])
    assert after == [JPEG] and report["images"]["unsupported"] == 1
    Path("stuck").write_text("#!/bin/sh\nexec sleep 3600\n")
    assert "(no answer in 1 s)" in cli("optimize", "in", "other", code=2)


def test_image_key_chooses_the_features(cli):
    write("in", [{"left": JPEG, "right": JPEG}])
    cli("optimize", "in", "out", "--image-key", "right")
    assert stored("out", "left") == [JPEG] and tile_width(stored("out", "right")[0])


def test_refusals_write_nothing(cli, monkeypatch):
    for name in "a", "b":
        os.mkdir(name)
        write(f"{name}/part", image_records([JPEG] * 2))
    Path("cut").write_bytes(Path("a/part").read_bytes()[:-9])
    write("text", [{"id": 1}])
    before = contents(Path())
    assert "matched by the input" in cli("optimize", "a", "a", "--overwrite", code=2)
    assert "the output exists" in cli("optimize", "a", "b", code=2)
    assert "2 inputs are named part" in cli("optimize", "a", "b", "out", code=2)
    assert "cut: record 1" in cli("optimize", "a", "cut", "out", code=1)
    assert "holds no JPEGs" in cli("optimize", "text", "out", code=1)
    assert "no JPEGs under 'x'" in cli("optimize", "a", "out", "--image-key", "x", code=1)
    monkeypatch.setenv("TFBRIDGE_JPEGTRAN", "absent")
    for command in ["optimize", "a", "out"], ["images", "a", "out/train", "--optimize"]:
        assert "apt install libjpeg-turbo-progs" in cli(*command, code=2)
    monkeypatch.setenv("TFBRIDGE_JPEGTRAN", "false")
    assert "which fails at" in cli("optimize", "a", "out", code=2)
    assert contents(Path()) == before


def test_images_has_the_same_option(cli):
    Path("in/cat").mkdir(parents=True)
    Path("in/cat/a.jpg").write_bytes(JPEG)
    Path("in/cat/b.png").write_bytes(encoded(IMAGE, "PNG"))
    cli("images", "in", "plain/train")
    assert "2 given restart markers" in cli("images", "in", "direct/train", "--optimize")
    tfbridge.optimize_images("plain", "after")
    assert contents(Path("direct")) == contents(Path("after")) != contents(Path("plain"))
