import re
import struct

import numpy as np
import pytest
from PIL import Image
from prepared import prepare
from robots import rlds
from support import PAGES, ROOT, delimited, encoded, image_records, picture, write

SNIPPET = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
NEEDS_TENSORFLOW = re.compile("import tensorflow|google.protobuf")  # It brings protobuf.


def write_what_the_recipes_read():
    jpeg, classes = encoded(picture(40, 50)), np.resize(np.uint8([0, 1, 2, 255]), (50, 40))
    (mask := Image.fromarray(classes)).putpalette(bytes(n * 37 % 256 for n in range(768)))
    write("scenes-0", [{"image": encoded(mask.convert("RGB")), "mask": encoded(mask, "PNG")}] * 8)
    write("test-0", ({"image/encoded": jpeg, "image/filename": f"{n}.jpg"} for n in range(11)))
    write("scans-0", ({"volume": bytes(4096), "points": bytes(12 * n)} for n in range(4)))
    write("messages-0", (delimited(1, b"\x11" + struct.pack("<d", 2)) * n for n in range(1, 5)))


def pages_with_snippets():
    for page in PAGES:
        text = page.read_text()
        if SNIPPET.search(text):
            marks = [pytest.mark.tensorflow] if NEEDS_TENSORFLOW.search(text) else []
            yield pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", list(pages_with_snippets()))
def test_the_snippets_run(page, tmp_path, monkeypatch, forking):
    monkeypatch.chdir(tmp_path)
    prepare(tmp_path / "tensorflow_datasets" / "toy" / "1.0.0")
    rlds(tmp_path / "tensorflow_datasets" / "robot" / "1.0.0")
    write("train-0", image_records([encoded(picture(40, 50))] * 70))
    write("text-0", ({"label": n % 2, "tokens": list(range(n % 9 + 1))} for n in range(100)))
    write_what_the_recipes_read()
    exec(compile("\n".join(SNIPPET.findall(page.read_text())), str(page), "exec"), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_the_make_targets_exist(page):
    targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:^|`)make ([a-z-]+)", page.read_text(), re.MULTILINE)) <= set(targets)
