"""Train a small robot policy on a mix of two RLDS datasets, with checkpoints that resume.

    torchrun --standalone --nproc-per-node 2 examples/train_policy.py --output run
    torchrun --standalone --nproc-per-node 8 examples/train_policy.py --output run --data DIR

DIR is a TFDS data directory with bridge_dataset and libero_spatial_no_noops. Without it, the script
draws small datasets of its own. Run it again, on any number of ranks, to go on from the checkpoint.
"""

from __future__ import annotations

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from drawn_episodes import write_datasets
from ranks import among_ranks, report
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tfbridge import Frames, Loader, Mix, Normalizer, write_statistics

HISTORY, CHUNK, ACTIONS = [-1, 0], 4, 7
CAMERAS = "image", "wrist"


def bridge(episode: dict[str, Any]) -> dict[str, Any] | None:
    steps = episode["steps"]
    if not steps["language_instruction"][0]:
        return None
    # Its first action is empty, and it has no wrist camera.
    return {"image": steps["observation"]["image_0"][1:], "action": steps["action"][1:]}


def libero(episode: dict[str, Any]) -> dict[str, Any]:
    seen, action = episode["steps"]["observation"], episode["steps"]["action"]
    action[:, -1] = 1 - action[:, -1].clip(0, 1)  # So that 1 is an open gripper, as in Bridge.
    return {"image": seen["image"], "wrist": seen["wrist_image"], "action": action}


DATASETS = {"bridge_dataset": (bridge, 0.6), "libero_spatial_no_noops": (libero, 0.4)}


class Policy(nn.Module):
    """From the cameras' latest images to a chunk of actions."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.eyes = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(3 * len(HISTORY), width, 4, 4),
                nn.GELU(),
                nn.Conv2d(width, width, 3, 2, 1),
                nn.GELU(),
                nn.AdaptiveAvgPool2d(4),
                nn.Flatten(),
            )
            for _ in CAMERAS
        )
        self.head = nn.Sequential(
            nn.Linear(16 * width * len(CAMERAS), 128), nn.GELU(), nn.Linear(128, CHUNK * ACTIONS)
        )

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        seen = []
        for eye, camera in zip(self.eyes, CAMERAS):
            pixels = batch[camera].movedim(-1, 2).flatten(1, 2) / 127.5 - 1
            is_there = ~batch[f"{camera}_is_pad"][:, -1:]
            seen.append(eye(pixels) * is_there)
        return self.head(torch.cat(seen, 1)).unflatten(1, (CHUNK, ACTIONS))


def open_datasets(data_dir: Path, side: int) -> dict[str, Frames]:
    options = {
        "windows": {**dict.fromkeys(CAMERAS, HISTORY), "action": range(CHUNK)},
        "resize": {"image": side, "wrist": side // 2},
        "optional_images": ["wrist"],
        # Each dataset is scaled by its own statistics. The gripper stays as it is.
        "normalize": {"action": Normalizer("quantiles", mask=[True] * 6 + [False])},
    }
    return {
        name: Frames(name, data_dir, "train", episode=standardise, **options)
        for name, (standardise, _) in DATASETS.items()
    }


def train(args: argparse.Namespace, device: torch.device) -> None:
    ranks, datasets = dist.get_world_size(), open_datasets(args.data, args.size)
    if args.batch_size % ranks:
        raise SystemExit(f"error: --batch-size must be a multiple of the {ranks} ranks")
    weights = [weight for _, weight in DATASETS.values()]
    mix = Mix(
        list(datasets.values()), weights, batch_size=args.batch_size // ranks, remainder="drop"
    )
    loader = Loader(mix, device=device)
    report(f"{' + '.join(map(str, mix.counts))} frames an epoch, {ranks} rank(s) on {device.type}")

    torch.manual_seed(0)
    model = DistributedDataParallel(Policy().to(device))
    optimizer = torch.optim.AdamW(model.parameters(), args.lr)
    parts, step = {"model": model.module, "optimizer": optimizer, "loader": loader}, 0
    if (path := args.output / "checkpoint.pt").exists():
        saved = torch.load(path, map_location=device)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        step = saved["step"]
        report(f"resuming at step {step}")
    if dist.get_rank() == 0:  # Inference needs them, to turn predictions into actions.
        write_statistics(args.output / "dataset_statistics.json", datasets)

    while step < args.steps:
        for batch in loader:
            errors = (model(batch) - batch["action"]).abs().mean(-1)
            loss = (errors * ~batch["action_is_pad"]).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if step % args.save_every == 0 or step == args.steps:
                dist.all_reduce(total := loss.detach())
                report(f"step {step}: loss {total / ranks:.4f}")
                save(
                    path, {"step": step, **{name: own.state_dict() for name, own in parts.items()}}
                )
            if step == args.steps:
                break


def save(path: Path, checkpoint: dict[str, Any]) -> None:
    if dist.get_rank() == 0:  # The loader's state is the same on every rank.
        torch.save(checkpoint, partial := path.with_suffix(".partial"))
        partial.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="a TFDS data directory")
    parser.add_argument("--output", type=Path, required=True, help="a directory that ranks share")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=48, help="over all ranks")
    parser.add_argument("--size", type=int, help="of the main camera; 224, or 32 without --data")
    parser.add_argument("--lr", type=float, default=0.002)
    args = parser.parse_args()
    args.size = args.size or (224 if args.data else 32)
    with among_ranks() as device, tempfile.TemporaryDirectory(prefix="tfbridge-demo-") as scratch:
        if args.data is None:
            os.environ["TFBRIDGE_CACHE"] = scratch  # Its indexes go away with it.
            args.data = Path(scratch)
            write_datasets(args.data)
        train(args, device)


if __name__ == "__main__":
    main()
