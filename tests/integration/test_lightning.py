import json
from pathlib import Path

import pytest
from support import epoch_steps, numbered, run


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    data, output = numbered(tmp_path_factory.mktemp("data"), 21), tmp_path_factory.mktemp("output")
    script = Path(__file__).parent / "jobs" / "lightning_job.py"
    run(script, data, output, env={"TFBRIDGE_CACHE": str(output)})
    return data, [json.loads((output / f"rank-{rank}").read_text()) for rank in range(2)]


def test_each_epoch_has_its_own_order_and_each_rank_its_share(job):
    data, ranks = job
    for rank, runs in enumerate(ranks):
        expected = [epoch_steps(data, e, batch_size=4, rank=rank, world_size=2) for e in range(3)]
        assert runs["unbroken"] == [step for steps in expected for step in steps]


@pytest.mark.parametrize(
    "checkpoint", [*(f"step-step={n}" for n in range(1, 9)), "end-step=3", "end-step=6"]
)
def test_a_checkpoint_continues_the_stream(job, checkpoint):
    for runs in job[1]:
        assert runs[checkpoint] == runs["unbroken"][int(checkpoint.partition("=")[2]) :]
