"""A default `torch.load` opens what datasets yield, and pickling keeps it whole."""

import pickle

import pytest
import torch
from prepared import prepare
from released import FIXTURES
from support import plain, run_code, shards, write
from torch.utils.data import default_collate

from tfbridge import FeatureList, Ragged, TFDSDataset, VarLen, encode_sequence_example

RECORDS = [{"ids": [1, 2], "words": [b"", b"a"], "x": [0.5]}, {"ids": [], "words": [b"b"]}]


def kinds(item):
    if isinstance(item, dict):
        return type(item), {key: kinds(value) for key, value in item.items()}
    is_nested = isinstance(item, (list, tuple))
    return type(item), list(map(kinds, item)) if is_nested else getattr(item, "dtype", None)


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize("features", ["all", "specs", "raw", "lists", "tfds"])
def test_every_kind_of_item(tmp_path, features, batch_size):
    path = write(tmp_path / "f", RECORDS)
    if features == "tfds":
        prepare(tmp_path / "toy")
        dataset = TFDSDataset(tmp_path / "toy", as_supervised=False, batch_size=batch_size)
    elif features == "lists":
        write(path, [encode_sequence_example({}, {"steps": [[b"a"], [b"b", b""]]})] * 2)
        dataset = shards(path, {"steps": FeatureList("bytes")}, batch_size=batch_size)
    else:
        specs = {"ids": VarLen("int64"), "words": VarLen("bytes")}
        asked = {"all": None, "specs": specs, "raw": "raw"}[features]
        dataset = shards(path, asked, batch_size=batch_size)
    items = list(dataset)
    torch.save(items, tmp_path / "saved")
    for copy in torch.load(tmp_path / "saved"), pickle.loads(pickle.dumps(items)):
        assert plain(copy) == plain(items) and kinds(copy) == kinds(items)


def test_loaded_examples_can_be_written_to_and_collate_as_before(tmp_path):
    torch.save(list(shards(write(tmp_path / "f", RECORDS), None)), tmp_path / "saved")
    examples = torch.load(tmp_path / "saved")
    examples[0]["ids"][0] = 7
    batch = default_collate(examples)
    assert type(batch["ids"]) is Ragged and plain(batch["ids"]) == [[7, 2], []]


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["torch, tfbridge", "tfbridge, torch; tfbridge.Ragged"])
def test_a_batch_of_the_first_release_opens_in_a_new_process(imports):
    code = f"import sys, {imports}; print(torch.load(sys.argv[1])['ids'].values.tolist())"
    assert run_code(code, FIXTURES / "batch.pt").stdout == "[1, 2, 3, 4]\n"
