import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import ROOT, run, run_code, torchrun

JOB = Path(__file__).with_name("jobs") / "preparing_job.py"
OFFLINE = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "benchmarks")])}


def test_one_rank_prepares_while_the_other_waits(tmp_path):
    torchrun(2, JOB, tmp_path, "succeeds", env=OFFLINE)
    assert len(list(tmp_path.glob("built-by-*"))) == 1
    first, second = (json.loads(path.read_text()) for path in tmp_path.glob("labels-*"))
    assert len(first) == 10 and sorted(first + second) == list(range(20))


@pytest.mark.parametrize(("fate", "cause"), [("fails", "source is gone"), ("killed", "was killed")])
def test_a_waiting_rank_fails_too_and_the_next_run_starts_afresh(tmp_path, fate, cause):
    """Not under torchrun, which would stop the waiting rank itself."""

    def start(rank, fate=fate):
        variables = {**OFFLINE, "RANK": str(rank), "WORLD_SIZE": "2"}
        return run(JOB, tmp_path, fate, env=variables, check=False)

    with ThreadPoolExecutor(2) as pool:
        ranks = list(pool.map(start, range(2)))
    (built,) = tmp_path.glob("built-by-*")
    waiter = ranks[1 - int(built.name[-1])]
    assert all(rank.returncode for rank in ranks)
    assert "another process failed to prepare counted_dots" in waiter.stderr.splitlines()[-1]
    assert cause in waiter.stderr.splitlines()[-1]
    assert start(0, "succeeds").returncode == 0


def test_a_name_that_tfds_does_not_know(tmp_path):
    code = """
        import sys, offline_tfds, tfbridge
        try:
            tfbridge.TFDSDataset("no_such_thing", sys.argv[1], "train")
        except FileNotFoundError as error:
            print(error)
    """
    assert "no_such_thing is not prepared" in run_code(code, tmp_path, env=OFFLINE).stdout
