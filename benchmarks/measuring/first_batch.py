"""Time a first batch, from before tfbridge is imported but after torch is.

So this module must not import tfbridge at its top, nor anything that does.
"""

from __future__ import annotations

import sys
import time

from baselines.transforms import make_transform

from measuring.processes import in_fork

KINDS = ("ImageNet", "Tokens", "Frames", "Images")  # Images is last: its transform imports timm.


def seconds_to_first_batch(kind: str, paths: object, options: dict[str, object]) -> float:
    """Return the seconds that importing tfbridge, opening a dataset and drawing a batch take.

    That happens in a fork, so that one process, which imports torch once, can time several kinds.
    """
    import torch.utils.data  # noqa: F401

    if "tfbridge" in sys.modules:
        raise RuntimeError("tfbridge has been imported already")
    transform = make_transform("crop-and-flip") if kind == "Images" else None
    return in_fork(_time_first_batch, kind, paths, options, transform)


def _time_first_batch(
    kind: str, paths: object, options: dict[str, object], transform: object
) -> float:
    from torch.utils.data import DataLoader

    started = time.perf_counter()
    import tfbridge

    if kind == "Frames":
        dataset = tfbridge.Frames(paths, **options)
    else:
        if kind == "ImageNet":
            recipe = tfbridge.ImageNet(train=True)
        elif kind == "Images":
            recipe = tfbridge.Images(transform)
        else:
            recipe = tfbridge.Tokens(options.pop("length"))
        dataset = tfbridge.TFRecordShards(paths, transform=recipe, shuffle=True, **options)
    batches = iter(DataLoader(dataset, batch_size=None))
    next(batches)
    return time.perf_counter() - started
