import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import contents, encoded, picture, run, saved_as_people_do

from tfbridge import decode_example, decode_image, read_records

JPEG = encoded(picture(40, 50))
BOXES = "a.jpg,0.1,0.25,0.5,1\ndog/b.jpg,0,0,1,1\na,0.2,0.5,0.4,0.75\n"


def folder(root, files):
    for name, data in files.items():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_bytes(data)


def records(paths="out"):
    examples = map(decode_example, read_records(paths))
    return {example["image/filename"][0].decode(): example for example in examples}


def labels(paths="out"):
    return {name: int(example["image/class/label"][0]) for name, example in records(paths).items()}


@pytest.fixture
def pets(cli):
    folder("in", dict.fromkeys(["cat/a.jpg", "cat/b.jpg", "dog/b.jpg", "émeu noir/c.jpg"], JPEG))


def test_jpegs_are_untouched_and_the_rest_converted(cli):
    image = picture(40, 50)
    deep = Image.fromarray(np.array(image.convert("L"), "u2") * 257)
    others = {f"b/x.{kind}": encoded(image, kind) for kind in ("png", "bmp", "webp", "tiff")}
    others.update(
        {"b/png.jpg": others["b/x.png"], "b/cmyk": encoded(image.convert("CMYK"), "tiff")}
    )
    clutter = dict.fromkeys([".DS_Store", "a/Thumbs.db", "a/._x.jpg", "a/x.xml", ".git/x"], b"?")
    folder("in", {"a/deep/X.JPEG": JPEG, "b/16.tif": encoded(deep, "tiff"), **others, **clutter})

    report, found = json.loads(cli("images", "in", "out/train", "--json")), records()
    assert (report["records"], report["converted"], report["classes"]) == (8, 7, ["a", "b"])
    assert found["a/deep/X.JPEG"]["image/encoded"] == [JPEG]
    for name, expected in {**dict.fromkeys(others, image), "b/16.tif": image.convert("L")}.items():
        (data,) = found[name]["image/encoded"]
        assert data.startswith(b"\xff\xd8")
        assert np.abs(decode_image(data) - np.array(expected.convert("RGB"), int)).mean() < 11
        assert (found[name]["image/height"], found[name]["image/width"]) == (40, 50)


def test_shards_are_shuffled_by_the_seed(cli):
    folder("in", {f"{n // 20}/{n}.jpg": JPEG for n in range(61)})
    for name, seed in ("x", 0), ("y", 0), ("z", 1):
        cli("images", "in", f"{name}/train", "--num-shards", 3, "--seed", seed)
    assert contents(Path("x")) == contents(Path("y")) != contents(Path("z"))
    assert labels("x/train@3") == {f"{n // 20}/{n}.jpg": n // 20 + 1 for n in range(61)}
    assert len(set(list(labels("x").values())[:10])) > 1


def test_a_class_list_keeps_the_splits_alike(cli, pets):
    folder("val", {"e\u0301meu noir/z.jpg": JPEG})  # As macOS stores the name.
    cli("images", "in", "out/train", "--save-classes", "classes.txt")
    for way, data in saved_as_people_do(Path("classes.txt").read_text()).items():
        Path("list").write_bytes(data)
        printed = cli("images", "val", "out/val", "--classes", "list", "--overwrite")
        assert list(labels("out/val-*").values()) == [labels("out/train-*")["émeu noir/c.jpg"]], way
        assert "warning: list: 2 class(es) have no folder" in printed
    assert "other classes" in cli("images", "val", "o/x", "--save-classes", "classes.txt", code=2)


def test_the_class_list_can_be_saved_under_a_tilde(cli, pets, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    cli("images", "in", "out/x", "--save-classes", "~/classes.txt")
    assert (tmp_path / "home" / "classes.txt").read_text().split("\n")[:2] == ["cat", "dog"]


def test_class_lists_with_descriptions_gaps_or_repeats(cli, pets):
    Path("list").write_text("dog Canis, hound\némeu noir\ncat\tFelis\n")
    cli("images", "in", "out/x", "--classes", "list")
    assert labels() == {"dog/b.jpg": 1, "émeu noir/c.jpg": 2, "cat/a.jpg": 3, "cat/b.jpg": 3}
    for text, message in ("cat\ndog\n", "does not list the folder 'émeu"), ("cat\ncat\n", "line 2"):
        Path("list").write_text(text)
        assert message in cli("images", "in", "o/x", "--classes", "list", code=1)


def test_every_unreadable_file_is_named(cli, pets):
    bad = {"cat/cut.jpg": JPEG[:-300], "dog/empty.png": b"", "loose.jpg": JPEG}
    folder("in", bad)
    Path("in/dog/link.jpg").symlink_to("nowhere")
    refusal = cli("images", "in", "out/x", code=1)
    assert contents(Path("out")) == {}
    report = cli("images", "in", "out/x", "--skip-unreadable")
    assert all(name in refusal and name in report for name in [*bad, "link.jpg"])
    assert len(records()) == 4


@pytest.fixture
def with_boxes(cli, pets):
    def run(data, *flags, code=0):
        Path("boxes").write_bytes(data.encode() if isinstance(data, str) else data)
        printed = cli("images", "in", "out/x", "--boxes", "boxes", "--overwrite", *flags, code=code)
        keys = [f"image/object/bbox/{side}" for side in ("xmin", "ymin", "xmax", "ymax")]
        found = {} if code else records()
        return (
            printed
            if code
            else {n: np.array([e[k] for k in keys]).T.tolist() for n, e in found.items()}
        )

    return run


def test_boxes_however_they_are_saved(with_boxes):
    expected = with_boxes(BOXES)
    np.testing.assert_allclose(expected["cat/a.jpg"], [[0.1, 0.25, 0.5, 1], [0.2, 0.5, 0.4, 0.75]])
    assert (expected["dog/b.jpg"], expected["cat/b.jpg"]) == ([[0, 0, 1, 1]], [])
    european = BOXES.replace(",", ";").replace("0.", "0,").replace("/", "\\")
    for way, data in {"European": european, **saved_as_people_do(BOXES)}.items():
        assert with_boxes(data) == expected, way
    pixels = "Class,YMin,XMin,YMax,XMax,File name\n"
    pixels += "c,10,5,40,25,a\nd,0,0,41,50,dog/b.jpg\nc,20,10,30,20,a"
    assert with_boxes(pixels, "--box-units", "pixels") == expected


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("a.jpg,5,10,25,40", [], "row 1: expected fractions"),
        ("a.jpg,5,10,25,90", ["--box-units", "pixels"], "a box lies outside its 50 x 40"),
        (BOXES + "b.jpg,0,0,1,1", [], "row 4: 'b.jpg' could be cat/b.jpg or dog/b.jpg"),
        ("a.jpg,0.5,0,0.4,1", [], "min <= max"),
        ("a.jpg,nan,0,1,1", [], "min <= max"),
        ("a.jpg,0,0,1,1,1", [], "expected filename, xmin"),
        ("file,x,y,w,h", [], "expected filename, xmin"),
        ("z.jpg,0,0,1,1", [], "names none of the images"),
    ],
)
def test_bad_boxes(with_boxes, text, flags, message):
    assert message in with_boxes(text, *flags, code=1)


def test_accented_classes_match_under_an_ascii_locale(tmp_path):
    folder(tmp_path, {"in/châton/a.jpg": JPEG, "classes": "châton\n".encode()})
    arguments = tmp_path / "in", tmp_path / "out/x", "--classes", tmp_path / "classes"
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    run("-m", "tfbridge", "images", *arguments, env=ascii_only)
    assert records(tmp_path / "out")["châton/a.jpg"]["image/class/text"] == ["châton".encode()]
