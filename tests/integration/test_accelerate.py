import json
from pathlib import Path

import pytest
from support import epoch_steps, numbered, torchrun


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    data, output = numbered(tmp_path_factory.mktemp("data"), 24), tmp_path_factory.mktemp("output")
    script = Path(__file__).parent / "jobs" / "accelerate_job.py"
    torchrun(2, script, data, output, env={"TFBRIDGE_CACHE": str(output)})
    return data, [json.loads((output / f"rank-{rank}").read_text()) for rank in range(2)]


@pytest.mark.parametrize("dispatch", [None, True, False])
class TestPrepare:
    def test_a_loader_keeps_all_the_data(self, job, dispatch):
        data, ranks = job
        for rank, results in enumerate(ranks):
            assert results[f"Loader {dispatch}"] == [
                epoch_steps(data, epoch, batch_size=4, rank=rank, world_size=2) for epoch in (0, 1)
            ]

    def test_a_plain_dataloader_is_refused_on_every_rank(self, job, dispatch):
        for results in job[1]:
            for message in results[f"DataLoader {dispatch}"]:
                assert "use tfbridge.Loader(" in message

    def test_a_dataset_told_not_to_shard_is_left_to_accelerate(self, job, dispatch):
        seen = [n for results in job[1] for step in results[f"unsharded {dispatch}"] for n in step]
        assert sorted(seen) == list(range(24))


def test_a_registered_loader_resumes(job):
    data, ranks = job
    for rank, results in enumerate(ranks):
        assert results["resumed"] == epoch_steps(data, 2, batch_size=4, rank=rank, world_size=2)[1:]
