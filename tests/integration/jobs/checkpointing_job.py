"""DDP training that saves every third step, and is killed outright at a given one."""

import os
import signal
import sys
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import torch.distributed.nn  # Before the group exists: examples/ranks.py says why.
from support import end_process_group
from torch import nn

from tfbridge import ImageNet, Loader, TFRecordShards


def kill_the_job():
    launcher = psutil.Process().parent()
    for process in [launcher, *launcher.children(recursive=True)]:
        if process.pid != os.getpid():
            process.kill()
    os.kill(os.getpid(), signal.SIGKILL)


def main(data, checkpoint, fatal_step):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    recipe = ImageNet(train=True, size=8)
    loader = Loader(TFRecordShards(data, transform=recipe, batch_size=4, shuffle=True), 1, "cpu")
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Flatten(), nn.Linear(192, 50)))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)

    while loader.epoch < 3:
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            step = loader.epoch * len(loader) + loader.step
            if dist.get_rank() == 0 and step == fatal_step:
                kill_the_job()
            if dist.get_rank() == 0 and step % 3 == 0:
                torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
    end_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
