"""Fits on 2 processes, saving at every step and epoch, and then resumes from each checkpoint."""

import json
import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from support import ids, shards
from torch.utils.data import DataLoader

from tfbridge import Loader

WORKERS = {
    "no workers": {},
    "workers": {"num_workers": 2},
    "persistent workers": {"num_workers": 2, "persistent_workers": True},
}


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.steps = []

    def training_step(self, batch):
        self.steps.append(ids([batch]))
        return self.layer(batch["id"][:, None].float()).mean()

    def validation_step(self, batch):
        self.layer(batch["id"][:, None].float())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class WithDevice(Recorder):
    """Makes its loaders as the manual says to."""

    def __init__(self, data):
        super().__init__()
        self.data = data

    def train_dataloader(self):
        dataset = shards(self.data, batch_size=4, shuffle=True)
        return Loader(dataset, device=self.trainer.strategy.root_device)

    def val_dataloader(self):
        return Loader(shards(self.data, batch_size=4), device=self.trainer.strategy.root_device)


def fit(data, output, checkpoint=None, with_device=False):
    savers = [
        ModelCheckpoint(output, "step-{step}", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint(output, "end-{step}", save_top_k=-1),
    ]
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=3,
        callbacks=[] if checkpoint else savers,
        enable_checkpointing=not checkpoint,
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
    )
    if with_device:
        model, loaders = WithDevice(data), ()
    else:  # Built before the process group exists, where only WORLD_SIZE is set.
        datasets = shards(data, batch_size=4, shuffle=True), shards(data, batch_size=4)
        model, loaders = Recorder(), map(Loader, datasets)
    trainer.fit(model, *loaders, ckpt_path=checkpoint)
    return trainer.global_rank, model.steps


def fit_plain_loader(data, workers):
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "barebones": True}
    trainer, model = lightning.Trainer(max_epochs=3, limit_val_batches=0, **options), Recorder()
    trainer.fit(model, DataLoader(shards(data, batch_size=4, shuffle=True), None, **workers))
    return model.steps


if __name__ == "__main__":
    data, output = map(Path, sys.argv[1:])
    runs = {}
    for way in "plain", "with device":
        rank, steps = fit(data, output / way, None, way == "with device")
        runs[way] = {"unbroken": steps}
        for path in sorted((output / way).glob("*.ckpt")):
            runs[way][path.stem] = fit(data, output / way, path, way == "with device")[1]
    for name, workers in WORKERS.items():
        runs[name] = fit_plain_loader(data, workers)
    (output / f"rank-{rank}").write_text(json.dumps(runs))
    torch.distributed.barrier()
