import numpy as np
import pytest
import torch
from support import write
from torch.utils.data import DataLoader

from tfbridge import FeatureError, TFRecordShards, Tokens


@pytest.mark.parametrize("fast", [True, False])
def test_short_windows_are_padded_and_masked(tmp_path, backend, fast):
    rows = [[5, 9, 0], [9], np.empty(0, int), [1, 2, 3], [4, 5, 6]]
    path = write(tmp_path / "f", ({"ids": row} for row in rows))
    recipe, sizes = Tokens(3, key="ids", pad_id=9), (3, None) if fast else (None, 3)
    dataset = TFRecordShards(path, transform=recipe, batch_size=sizes[0], backend=backend)
    padded, full = DataLoader(dataset, sizes[1])
    assert {name: values.tolist() for name, values in padded.items()} == {
        "input_ids": [[5, 9, 0], [9, 9, 9], [9, 9, 9]],
        "attention_mask": [[1, 1, 1], [1, 0, 0], [0, 0, 0]],
        "labels": [[5, 9, 0], [9, -100, -100], [-100, -100, -100]],
    }
    assert {values.dtype for values in full.values()} == {torch.int64}
    full["input_ids"].zero_()
    assert (full["labels"].tolist(), full["attention_mask"].tolist()) == (rows[3:], [[1] * 3] * 2)


@pytest.mark.parametrize(
    ("record", "message"),
    [({"input_ids": [1] * 4}, "at most 3 tokens, found 4"), ({"tokens": [1]}, "key absent")],
)
def test_a_record_that_does_not_fit(tmp_path, record, message):
    path = write(tmp_path / "f", [{"input_ids": [1, 2]}, record])
    with pytest.raises(FeatureError, match=f"record 1 .*{message}"):
        list(TFRecordShards(path, transform=Tokens(3), batch_size=2))
