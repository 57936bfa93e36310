"""`--transform` on `bench` and on contact sheets, and the captions of those."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import encoded, picture, write

MODULE = """
from torchvision import transforms as t
from tfbridge import Images

floats = t.Compose([t.ToTensor(), t.Normalize(0.4, 0.2)])
flipped = t.Compose([t.CenterCrop(128), t.RandomHorizontalFlip(1), floats])
recipe = Images(flipped, label_key="absent")
number = 3

def views(side=128):
    return [flipped, t.Compose([t.CenterCrop(side), t.Grayscale()])]

def turned(image):
    return image.rotate(180)

def flat(image):
    return t.ToTensor()(image).flatten()
"""
PICTURES = [picture(128, 128, number) for number in range(2)]


@pytest.fixture(autouse=True)
def project(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("own_augment.py").write_text(MODULE)
    names = [b"plain.jpg", b"two\nlines \xff" + b"long" * 500]
    write("d/f", ({"photo": encoded(p, "PNG"), "name": n} for p, n in zip(PICTURES, names)))
    yield
    sys.modules.pop("own_augment", None)


def sheet(cli, *flags, code=0):
    printed = cli("inspect", "d", "--contact-sheet", "s.png", "--overwrite", *flags, code=code)
    return printed if code else np.array(Image.open("s.png"))


@pytest.mark.parametrize(
    "name", ["own_augment:flipped", "own_augment.py:recipe", "own_augment:views"]
)
def test_a_sheet_shows_the_transform_with_its_normalisation_undone(cli, name):
    cells = sheet(cli, "--transform", name)
    np.testing.assert_array_equal(cells[:128, :128], np.array(PICTURES[0])[:, ::-1])
    if name.endswith("views"):
        np.testing.assert_array_equal(cells[:128, 132:260], PICTURES[0].convert("L").convert("RGB"))


def test_a_sheet_shows_what_python_steps_give(cli):
    cells = sheet(cli, "--transform", "own_augment:turned")
    np.testing.assert_array_equal(cells[:128, :128], PICTURES[0].rotate(180))


def test_a_caption_stays_in_its_own_cell(cli):
    plain, captioned = sheet(cli), sheet(cli, "--caption-key", "name")
    rows, columns = np.nonzero((plain != captioned).any(2))
    assert rows.min() >= 224 and rows.max() < 240 and (columns % 228).max() < 224
    assert {*(columns // 228)} == {0, 1}
    assert "one of ['name', 'photo']" in sheet(cli, "--caption-key", "nam", code=1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["own_augment"], "MODULE:NAME"),
        (["absent_module:x"], "No module named"),
        (["own_augment:absent"], "has no attribute"),
        (["own_augment:number"], "must be a function"),
        (["own_augment:flat"], "found a tensor of (49152,)"),
        (["own_augment:flipped", "--recipe", "resnet"], "takes the place of --recipe"),
    ],
)
def test_a_transform_that_cannot_be_used_is_explained(cli, flags, message):
    assert message in sheet(cli, "--transform", *flags, code=2)


@pytest.mark.parametrize(
    ("name", "ending"), [("views", "'photo'"), ("turned", "1 step(s) in Python")]
)
def test_bench_times_the_transform(cli, name, ending):
    flags = "--seconds", 0.02, "--rounds", 1, "--threads", 1, "--workers", 0, "--backends", "numba"
    printed = cli("bench", "d", "--transform", f"own_augment:{name}", *flags, "--json")
    report = json.JSONDecoder().raw_decode(printed)[0]
    assert report["workload"].startswith(f"own_augment:{name}") and report["workload"].endswith(
        ending
    )
    assert {"decode", "transform"} <= {row["stage"] for row in report["stages"] if row["share"] > 0}
    assert report["best"]["records_per_second"] > 0
