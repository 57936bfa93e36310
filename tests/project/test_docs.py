import re
import shutil

import pytest
import torch
from run import BENCHMARKS
from support import PAGES, ROOT, fork

SNIPPET = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
NEEDS_TENSORFLOW = re.compile("import tensorflow|google.protobuf")  # It brings protobuf.


@pytest.fixture(scope="module")
def sample_data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("manual") / "sample"
    fork(ROOT / "examples" / "sample_data.py", directory)
    return directory


def pages_with_snippets():
    for page in PAGES:
        text = page.read_text()
        if SNIPPET.search(text):
            marks = [pytest.mark.tensorflow] if NEEDS_TENSORFLOW.search(text) else []
            yield pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", list(pages_with_snippets()))
def test_the_snippets_run(page, sample_data, tmp_path, monkeypatch, forking):
    monkeypatch.chdir(shutil.copytree(sample_data, tmp_path / "sample"))
    snippets = SNIPPET.findall(page.read_text())
    if torch.__version__ < "2.3":  # The manual says so.
        snippets = [code for code in snippets if "torch.distributed.checkpoint" not in code]
    exec(compile("\n".join(snippets), str(page), "exec"), {})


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
    targets += [f"benchmark-{name}" for name in BENCHMARKS]
    named = re.findall(r"(?:^|`)make ([a-z-]*[a-z])\b(?!-)", page.read_text(), re.MULTILINE)
    assert set(named) <= set(targets)
