"""Compare detection, segmentation and video with the same transform in a DataLoader.

The DataLoader has a worker for each core. The part "memory" measures what a stalled pass holds with
100 masks an image, and with long videos.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from baselines.scene_datasets import Scenes, Videos
from generating import scenes
from generating.images import IMAGE, write_repeated
from measuring.batches import Batches, records_per_second
from measuring.machine import count_cores, scaled, scratch_folder
from measuring.processes import in_fork, in_new_process
from measuring.rounds import interleaved, ratios, spread
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.transforms import v2

import tfbridge
from suite.bounds import stalled_peak_mb
from tfbridge import Boxes, Clips, Images, Masks, TFRecordShards

NUM_SCENES = 200
NUM_VIDEOS = 32
VIDEO_FRAMES = 120
CLIP_FRAMES = 16
EPOCH_RECORDS = 1024
WARM_UP_SECONDS = 1
STALLED_SECONDS = 3
# Whether each uses tensors, and whether its workers hand over their batches. The last is no loader:
# it shows how much of the others' time goes to copying into shared memory.
PEERS = {
    "DataLoader, Pillow": (False, True),
    "DataLoader, tensors": (True, True),
    "the same, no batches": (True, False),
}

DETECTION = {"boxes": Boxes(scenes.BOXES), "labels": scenes.LABELS}
GREY = (123, 117, 104)
FILL = {Image.Image: GREY, tv_tensors.Image: GREY, "others": 0}
DTYPES = {tv_tensors.Image: torch.float32, "others": None}


def to_floats(dtypes: dict[object, object] = DTYPES) -> list[v2.Transform]:
    return [
        v2.ToImage(),
        v2.ToDtype(dtypes, scale=True),
        v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        v2.ToPureTensor(),
    ]


class Job(NamedTuple):
    """A transform, and its targets. Those are None for video."""

    transform: v2.Compose
    targets: dict[str, Any] | None
    batch_size: int

    def recipe(self) -> Images | Clips:
        if self.targets is None:
            return Clips(self.transform, train=True, frames=CLIP_FRAMES)
        return Images(self.transform, targets=self.targets)


JOBS = {
    "segmentation": Job(
        v2.Compose(
            [
                v2.RandomResize(260, 1040),
                v2.RandomHorizontalFlip(),
                v2.RandomCrop(480, pad_if_needed=True, fill={tv_tensors.Mask: 255, "others": 0}),
                *to_floats({**DTYPES, tv_tensors.Mask: torch.int64}),
            ]
        ),
        {"mask": Masks(scenes.CLASSES)},
        batch_size=16,
    ),
    "detection": Job(
        v2.Compose(
            [
                v2.RandomPhotometricDistort(),
                v2.RandomZoomOut(FILL),
                v2.RandomIoUCrop(),
                v2.RandomHorizontalFlip(),
                v2.SanitizeBoundingBoxes(),
                v2.Resize((640, 640)),
                *to_floats(),
            ]
        ),
        DETECTION,
        batch_size=16,
    ),
    "instances": Job(
        v2.Compose(
            [
                v2.ScaleJitter((1024, 1024)),
                v2.RandomCrop(1024, pad_if_needed=True, fill=FILL),
                v2.RandomHorizontalFlip(),
                v2.SanitizeBoundingBoxes(),
                *to_floats(),
            ]
        ),
        {**DETECTION, "masks": Masks(scenes.INSTANCES, instances=True)},
        batch_size=4,
    ),
    "video": Job(
        v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), *to_floats()]),
        None,
        batch_size=8,
    ),
}


def run(
    images: Path,
    rounds: int = 5,
    seconds: float = 4,
    only: Sequence[str] = (*JOBS, "memory"),
    scale: float = 1,
) -> None:
    with scratch_folder() as scratch:
        print(f"{count_cores()} cores. Samples a second: median (range)")
        for name in only:
            if name in JOBS:
                compare(name, images, scratch / name, rounds, seconds, scale)
        if "memory" in only:
            measure_memory(images, scratch, scale)


def write_shards(records: list[scenes.Record], directory: Path, count: int) -> list[str]:
    """Repeat the records to `count`. Videos are SequenceExamples, as DMVR writes them."""
    examples = []
    for record in records:
        if scenes.CLIP_LABEL in record:
            context = {scenes.CLIP_LABEL: record[scenes.CLIP_LABEL]}
            examples.append(tfbridge.encode_sequence_example(context, {IMAGE: record[IMAGE]}))
        else:
            examples.append(tfbridge.encode_example(record))
    return write_repeated(examples, directory, count)


def repeat_epochs(loader: Any) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.repeat(loader))


def our_batches(job: Job, files: list[str]) -> Iterator[Any]:
    recipe = job.recipe()
    assert not recipe.python_steps
    dataset = TFRecordShards(files, transform=recipe, batch_size=job.batch_size, shuffle=True)
    return repeat_epochs(dataset)


def count_only(samples: list[Any]) -> list[torch.Tensor]:
    return [torch.empty(len(samples), 0)]


def their_batches(
    job: Job, records: list[scenes.Record], uses_tensors: bool, hands_over: bool
) -> Iterator[Any]:
    repeated = list(itertools.islice(itertools.cycle(records), EPOCH_RECORDS))
    if job.targets is None:
        dataset = Videos(repeated, job.transform, CLIP_FRAMES, uses_tensors)
    else:
        dataset = Scenes(repeated, job.transform, list(job.targets), uses_tensors)
    options = {"num_workers": count_cores(), "persistent_workers": True, "shuffle": True}
    collate = dataset.collate if hands_over else count_only
    return repeat_epochs(DataLoader(dataset, job.batch_size, collate_fn=collate, **options))


def form_of(value: Any) -> object:
    """Return the dtypes and shapes in a batch, without the number of objects."""
    if isinstance(value, dict):
        return {name: (tensor.dtype, tensor.shape[1:]) for name, tensor in value.items()}
    if isinstance(value, list):
        return list(map(form_of, value))
    return value.dtype, value.shape


def trial(open_batches: functools.partial, seconds: float) -> tuple[float, object]:
    """Return a contender's samples a second, and the form of its batches."""
    batches = open_batches()
    form = form_of(list(next(batches)))
    images: Batches = ({"image": batch[0]} for batch in batches)
    return records_per_second(images, seconds, min(seconds, WARM_UP_SECONDS)), form


def compare(
    name: str, images: Path, directory: Path, rounds: int, seconds: float, scale: float
) -> None:
    job = JOBS[name]
    if job.targets is None:
        records = scenes.make_videos(images, scaled(NUM_VIDEOS, scale), VIDEO_FRAMES)
    else:
        records = scenes.make_scenes(images, scaled(NUM_SCENES, scale))
    files = write_shards(records, directory, scaled(EPOCH_RECORDS, scale, job.batch_size))
    contenders = {"tfbridge": functools.partial(our_batches, job, files)}
    for peer, settings in PEERS.items():
        contenders[peer] = functools.partial(their_batches, job, records, *settings)
    trials = {
        contender: functools.partial(in_fork, trial, open_batches, seconds)
        for contender, open_batches in contenders.items()
    }
    results = interleaved(trials, rounds)
    loaders = ["tfbridge", *(peer for peer, (_, hands_over) in PEERS.items() if hands_over)]
    forms = [form for loader in loaders for _, form in results[loader]]
    if any(form != forms[0] for form in forms):
        raise SystemExit(f"{name}: the contenders' batches differ: {forms}")
    rates = {contender: [rate for rate, _ in pairs] for contender, pairs in results.items()}
    print(f"\n{name:<24}{'samples a second':<26}tfbridge is so many times as fast")
    for contender, contender_rates in rates.items():
        times = spread(ratios(rates["tfbridge"], contender_rates)) if contender in PEERS else ""
        print(f"{contender:<24}{spread(contender_rates, ',.0f'):<26}{times}")


def peak_mb(name: str, files: list[str], batch_size: int, read_ahead: int, seconds: float) -> float:
    options = {"batch_size": batch_size, "num_threads": 32, "read_ahead": read_ahead}
    return stalled_peak_mb(files, {"transform": JOBS[name].recipe(), **options}, seconds)


def measure_memory(images: Path, scratch: Path, scale: float) -> None:
    """Report the peak of a pass on 32 threads, which includes the batches that its loop holds."""

    def report(title: str, files: list[str], name: str, batch_size: int, read_ahead: int) -> None:
        peak = in_new_process(peak_mb, name, files, batch_size, read_ahead, STALLED_SECONDS * scale)
        print(f"{title:<48}{read_ahead / 1e6:>7,.0f} MB{peak:>7,.0f} MB")

    print(f"\n{'':<48}read_ahead      peak")
    count = scaled(256, scale)
    crowds = write_shards(scenes.make_scenes(images, 16, 100), scratch / "crowds", count)
    for read_ahead in 1 << 30, 2 << 30:
        report("100 masks of 1,024 x 1,024, batches of 2", crowds, "instances", 2, read_ahead)
    for num_frames in VIDEO_FRAMES, 10 * VIDEO_FRAMES:
        videos = scenes.make_videos(images, 2, scaled(num_frames, scale))
        files = write_shards(videos, scratch / f"videos-{num_frames}", scaled(32, scale)) * 8
        title = f"videos of {num_frames:,} frames, batches of 8"
        report(title, files, "video", 8, 1 << 30)
