"""Compare the datasets in a directory with what TFDS gave, where TensorFlow cannot be imported."""

import hashlib
import json
import struct
import sys
from pathlib import Path

sys.modules["tensorflow"] = sys.modules["tensorflow_datasets"] = None

import pytest  # noqa: E402
import torch  # noqa: E402

from tfbridge import Ragged, TFDSDataset  # noqa: E402


def described(value, expected):
    row_lengths, rows = [], len(value) if isinstance(value, Ragged) else None
    while isinstance(value, Ragged):
        row_lengths, value = [*row_lengths, value.lengths.tolist()], value.values
    if isinstance(value, bytes):
        dtype, shape, data = "bytes", [], value
    elif isinstance(value, list):
        dtype, shape = "bytes", [len(value)]
        data = b"".join(struct.pack("<Q", len(item)) + item for item in value)
    else:
        array = value.numpy()
        if not hasattr(torch, expected["dtype"]):  # An old torch has widened it.
            array = array.astype(expected["dtype"])
        dtype, shape, data = array.dtype.name, list(array.shape), array.tobytes()
    found = {"dtype": dtype, "shape": shape, "sha256": hashlib.sha256(data).hexdigest()}
    if row_lengths:
        found.update(row_lengths=row_lengths, shape=[rows, *[None] * len(row_lengths), *shape[1:]])
    return found


def flattened(item, expected, path=""):
    if isinstance(item, dict):
        parts = (flattened(value, expected, f"{path}/{k}".lstrip("/")) for k, value in item.items())
        return {key: value for part in parts for key, value in part.items()}
    if expected[path]["dtype"] == "dataset":
        steps = flattened({str(n): step for n, step in enumerate(item)}, expected, path)
        return {path: {"dtype": "dataset", "shape": [len(item)]}, **steps}
    return {path: described(item, expected[path])}


def main(root, backend):
    examples = expressions = 0
    for file in sorted(root.glob("*.expected.json")):
        for path, listed in json.loads(file.read_text())["datasets"].items():
            name = ":".join(path.rsplit("/", 1))

            def opened(split, name=name):
                return TFDSDataset(name, root, split, False, as_supervised=False, backend=backend)

            for split, expected in listed["splits"].items():
                dataset = opened(split)
                for _ in "decoded", "cached":
                    found = list(map(flattened, dataset, expected))
                    assert found == expected and len(dataset) == len(expected), (name, split)
                assert dataset.cached_bytes
                examples += len(found)
            for split, ids in listed.get("split_ids", {}).items():
                assert [example["id"].decode() for example in opened(split)] == ids, (name, split)
                expressions += 1
            for split in listed.get("split_errors", {}):
                with pytest.raises(ValueError):
                    opened(split)
    print(examples, expressions)


main(Path(sys.argv[1]), sys.argv[2])
