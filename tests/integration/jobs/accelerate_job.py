"""Passes loaders through `prepare`, and records what each gives, or the error."""

import json
import sys
from pathlib import Path

from accelerate import Accelerator, DataLoaderConfiguration
from support import ids, shards
from torch.utils.data import DataLoader

from tfbridge import Loader


def outcome(loader):
    try:
        return [ids([batch]) for batch in loader]
    except ValueError as error:
        return str(error)


def main(data, output):
    results = {}
    for dispatch in None, True, False:
        config = DataLoaderConfiguration(dispatch_batches=dispatch)
        accelerator = Accelerator(cpu=True, dataloader_config=config)
        loader = Loader(shards(data, batch_size=4, shuffle=True), device=accelerator.device)
        loader = accelerator.prepare(loader)
        results[f"Loader {dispatch}"] = [outcome(loader), outcome(loader)]
        results[f"DataLoader {dispatch}"] = [
            outcome(accelerator.prepare(DataLoader(shards(data), 4, num_workers=workers)))
            for workers in (0, 1)
        ]
        unsharded = DataLoader(shards(data, rank=0, world_size=1), 4)
        results[f"unsharded {dispatch}"] = outcome(accelerator.prepare(unsharded))

    accelerator.register_for_checkpointing(loader)
    next(iter(loader))
    accelerator.save_state(output / "checkpoint")
    accelerator.wait_for_everyone()
    loader.set_epoch(0)
    accelerator.load_state(output / "checkpoint")
    results["resumed"] = outcome(loader)
    (output / f"rank-{accelerator.process_index}").write_text(json.dumps(results))
    accelerator.end_training()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
