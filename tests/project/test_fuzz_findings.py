"""Each input on which fuzzing once found a fault, and the seeds that it starts from."""

import warnings

import pytest
from support import ROOT
from targets import TARGETS

FINDINGS = sorted((ROOT / "tests" / "fixtures" / "fuzz").glob("*"))


@pytest.mark.parametrize("name", TARGETS)
def test_seeds(name, tmp_path):
    for seed in TARGETS[name].seeds():
        TARGETS[name].run(seed, tmp_path)


@pytest.mark.parametrize("path", FINDINGS, ids=lambda path: path.name[:24])
def test_findings(path, tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        TARGETS[path.name.partition("-")[0]].run(path.read_bytes(), tmp_path)
