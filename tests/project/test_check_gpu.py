"""`make test-gpu` fails where it could not do its job, and forgets no CUDA test."""

import re
import shutil
import sys

import pytest
from check_gpu import holds_cuda_tests, outcome
from support import ROOT, run, without_packages

SCRIPT = ROOT / "tests" / "check_gpu.py"


def test_it_fails_without_a_gpu():
    finished = run(SCRIPT, env={"CUDA_VISIBLE_DEVICES": ""}, check=False)
    assert finished.returncode == 1
    assert "sees no CUDA device" in finished.stderr and not finished.stdout


def test_missing_packages_are_named_with_their_command(tmp_path):
    finished = run(SCRIPT, env=without_packages(tmp_path, "PIL", "google_crc32c"), check=False)
    assert finished.returncode == 1
    assert f"{sys.executable} -m pip install google-crc32c pillow\n" in finished.stderr


def test_a_wrong_folder_is_named_before_anything_runs(tmp_path):
    finished = run(SCRIPT, "--images", tmp_path / "none", check=False)
    assert finished.returncode == 1 and "none is not a folder" in finished.stderr


@pytest.mark.parametrize(
    ("code", "seconds", "expected"),
    [
        ("pass", 60, "ok"),
        ("raise SystemExit(5)", 60, "FAILED"),
        ("import time; time.sleep(600)", 1, "FAILED: stopped after 1 s"),
    ],
)
def test_a_part_that_fails_or_overruns_is_reported(code, seconds, expected):
    assert outcome(["-c", code], seconds) == expected


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("@pytest.mark.cuda\ndef test_a(): ...", True),
        ("pytestmark = [pytest.mark.cuda]", True),
        ("class TestA:\n    def test_a(self, gpu): ...", True),
        ("@pytest.fixture\ndef model(device): ...", True),
        ("def helper(device): ...\ndef test_a(path): Loader(path, device='cuda:99')", False),
    ],
)
def test_the_files_with_cuda_tests_are_recognised(tmp_path, code, expected):
    (tmp_path / "test_a.py").write_text(code)
    assert holds_cuda_tests(tmp_path / "test_a.py") == expected


@pytest.mark.slow
def test_a_cuda_test_that_it_would_miss_stops_the_suite(tmp_path):
    shutil.copy(ROOT / "tests" / "conftest.py", tmp_path)
    hidden = "def test_a(): ...\nimport pytest\ntest_a = getattr(pytest.mark, 'cuda')(test_a)"
    (tmp_path / "test_hidden.py").write_text(hidden)
    finished = run("-m", "pytest", "--rootdir", tmp_path, tmp_path, check=False)
    assert finished.returncode and re.search("would miss .*test_hidden.py", finished.stderr)


def test_no_test_looks_for_a_gpu_by_itself():
    """It would skip without the mark, and so never be chosen."""
    asking = re.compile(r"cuda\.(is_available|device_count)\(")
    assert [p.name for p in ROOT.glob("tests/**/test_*.py") if asking.search(p.read_text())] == []
