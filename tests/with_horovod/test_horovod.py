import json
from pathlib import Path

import pytest
import torch
from support import ROOT, epoch_steps, last_score, numbered, run

LAUNCHERS = {
    "horovodrun": ["horovodrun", "-np", "2", "-H", "localhost:2"],
    "mpirun": ["mpirun", "-np", "2"],
}


@pytest.fixture(scope="module", params=LAUNCHERS)
def launcher(request):
    return LAUNCHERS[request.param]


@pytest.fixture(scope="module")
def job(launcher, tmp_path_factory):
    data, output = numbered(tmp_path_factory.mktemp("data"), 37), tmp_path_factory.mktemp("output")
    script = Path(__file__).with_name("horovod_job.py")
    run(script, data, output, launcher=launcher, env={"TFBRIDGE_CACHE": str(output)})
    return data, [json.loads((output / f"process-{n}").read_text()) for n in range(2)]


def test_the_dataset_says_where_its_rank_came_from(job):
    for rank, results in enumerate(job[1]):
        assert results["before init"] == [rank, 2, "PMI_RANK and PMI_SIZE"]
        assert results["after init"] == [rank, 2, "Horovod"]
        assert results["local"] == [rank, 2, "Horovod's local rank"]


def test_ranks_that_change_between_epochs_are_followed(job):
    data, processes = job
    for process, results in enumerate(processes):
        for case, epoch, rank in ("first", 0, process), ("swapped", 1, 1 - process):
            expected = epoch_steps(data, epoch, batch_size=4, rank=rank, world_size=2)
            assert results[case] == [expected, expected]


def test_a_rank_that_is_left_alone_finishes_the_epoch(job):
    first, second = job[1]
    steps = first["before shrinking"] + second["before shrinking"] + first["alone"]
    assert sorted(number for step in steps for number in step) == list(range(37))


def test_a_second_rank_may_not_replace_the_shards_of_the_first(job):
    first, second = job[1]
    assert first["writing"] is None
    assert "ranks 0 and 1 both write" in second["writing"]


def test_the_example_learns_and_resumes_on_one_rank(launcher, tmp_path):
    script, checkpoint = ROOT / "examples" / "train_horovod.py", tmp_path / "run.pt"
    two_ranks = run(script, "--epochs", 2, "--checkpoint", checkpoint, launcher=launcher).stdout
    correct, seen = last_score(two_ranks)
    assert seen == 601
    assert correct > seen / 2
    assert torch.load(checkpoint)["loader"]["epoch"] == 2

    alone = run(script, "--epochs", 3, "--checkpoint", checkpoint).stdout
    assert "starting at epoch 3, step 0 of 125" in alone
    assert last_score(alone)[0] > seen / 2
