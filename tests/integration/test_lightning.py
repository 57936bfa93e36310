import json
from pathlib import Path

import pytest
import torch
from support import epoch_steps, ids, numbered, run, shards

from tfbridge import Loader


@pytest.fixture(scope="module")
def both_ways(tmp_path_factory):
    data, output = numbered(tmp_path_factory.mktemp("data"), 21), tmp_path_factory.mktemp("output")
    script = Path(__file__).parent / "jobs" / "lightning_job.py"
    run(script, data, output, env={"TFBRIDGE_CACHE": str(output)})
    return data, [json.loads((output / f"rank-{rank}").read_text()) for rank in range(2)]


@pytest.fixture(params=["plain", "with device"])
def job(both_ways, request):
    data, ranks = both_ways
    return data, [ways[request.param] for ways in ranks]


def test_each_epoch_has_its_own_order_and_each_rank_its_share(job):
    data, ranks = job
    for rank, runs in enumerate(ranks):
        expected = [epoch_steps(data, e, batch_size=4, rank=rank, world_size=2) for e in range(3)]
        assert runs["unbroken"] == [step for steps in expected for step in steps]


@pytest.mark.parametrize("way", ["no workers", "workers", "persistent workers"])
def test_a_plain_dataloader_has_the_same_epochs(both_ways, way):
    for ways in both_ways[1]:
        assert ways[way] == ways["plain"]["unbroken"]


@pytest.mark.parametrize(
    "checkpoint", [*(f"step-step={n}" for n in range(1, 9)), "end-step=3", "end-step=6"]
)
def test_a_checkpoint_continues_the_stream(job, checkpoint):
    for runs in job[1]:
        assert runs[checkpoint] == runs["unbroken"][int(checkpoint.partition("=")[2]) :]


def test_batches_are_on_the_device_before_lightning_would_copy_them(tmp_path, device):
    lightning = pytest.importorskip("lightning")  # `make test-gpu` does without it.
    data, arrived = numbered(tmp_path, 8), []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def train_dataloader(self):
            return Loader(shards(data, batch_size=4), device=self.trainer.strategy.root_device)

        def on_before_batch_transfer(self, batch, dataloader_idx):
            arrived.append((batch["id"].device.type, ids([batch])))
            return batch

        def training_step(self, batch):
            return (self.weight * batch["id"]).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    lightning.Trainer(accelerator=device, devices=1, max_epochs=1, barebones=True).fit(Model())
    assert arrived == [(device, [0, 1, 2, 3]), (device, [4, 5, 6, 7])]
