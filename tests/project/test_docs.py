import re

import pytest
from prepared import prepare
from robots import rlds
from support import PAGES, ROOT, encoded, image_records, picture, write

SNIPPET = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if SNIPPET.search(page.read_text())], ids=lambda p: p.name
)
def test_the_snippets_run(page, tmp_path, monkeypatch, pytestconfig, forking):
    if "import tensorflow" in page.read_text() and pytestconfig.getoption("--without-tensorflow"):
        pytest.skip("--without-tensorflow")
    monkeypatch.chdir(tmp_path)
    prepare(tmp_path / "tensorflow_datasets" / "toy" / "1.0.0")
    rlds(tmp_path / "tensorflow_datasets" / "robot" / "1.0.0")
    write("train-0", image_records([encoded(picture(40, 50))] * 70))
    write("text-0", ({"label": n % 2, "tokens": list(range(n % 9 + 1))} for n in range(100)))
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
