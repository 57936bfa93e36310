"""Opens a dataset that TFDS must generate first. Arguments: the data directory, and its fate."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
from offline_tfds import tfds

from tfbridge import TFDSDataset

root, fate, rank = Path(sys.argv[1]), sys.argv[2], os.environ["RANK"]


class Announced:
    """Lets the builder go on only once the other rank has said that it is waiting."""

    def write(self, text):
        if "waiting while" in text:
            (root / "waiting").touch()
        return sys.__stderr__.write(text)

    def __getattr__(self, name):
        return getattr(sys.__stderr__, name)


class CountedDots(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {"image": tfds.features.Image(shape=(2, 2, 3)), "label": np.int64}
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "label"),
        )

    def _split_generators(self, _):
        (root / f"built-by-{rank}").touch()
        while not (root / "waiting").exists():
            time.sleep(0.05)
        if fate == "killed":
            os.kill(os.getpid(), 9)
        if fate == "fails":
            raise RuntimeError("the source is gone")
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        return ((n, {"image": np.full((2, 2, 3), n, np.uint8), "label": n}) for n in range(20))


sys.stderr = Announced()
dataset = TFDSDataset("counted_dots", root, "train")
labels = [int(label) for image, label in dataset.read_single_image() if (image == label).all()]
(root / f"labels-{rank}").write_text(json.dumps(labels))
