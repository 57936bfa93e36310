import pickle

import numpy as np
import pytest
import torch
from support import plain, write
from torch.utils.data import DataLoader, default_collate

from tfbridge import FeatureError, Mix, TFRecordShards, Tokens
from tfbridge.text.decoder import TokensDecoder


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


def by_hand(record, length, eos_id, pad_id):
    ids, labels = record["input_ids"][:length], record["labels"][:length]
    padding, positions = length - len(ids), []
    if eos_id is None:
        marks = {"attention_mask": [1] * len(ids) + [0] * padding}
    else:
        for before in [eos_id, *ids][: len(ids)]:
            positions.append(0 if before == eos_id else positions[-1] + 1)
        labels = [label if position else -100 for label, position in zip(labels, positions)]
        marks = {"position_ids": positions + [0] * padding}
    return {"input_ids": ids + [pad_id] * padding, "labels": labels + [-100] * padding, **marks}


@pytest.mark.parametrize("eos_id", [None, 2])
@pytest.mark.parametrize("length", [None, 1, 4, 9])
def test_every_way_to_a_batch_gives_rows_made_by_hand(tmp_path, backend, length, eos_id):
    rng = np.random.default_rng(0)
    sizes = [4, 4, 4, 9, 0, 1, 0, 0, 0, 7, 5, 6]
    rows = [{key: rng.integers(1, 4, size) for key in ("input_ids", "labels")} for size in sizes]
    path, expected = write(tmp_path / "f", rows), []
    for batch in (rows[first : first + 3] for first in range(0, 12, 3)):
        longest = length or max(len(row["labels"]) for row in batch)
        made = [by_hand(plain(row), longest, eos_id, 2) for row in batch]
        expected.append({key: [row[key] for row in made] for key in made[0]})
    recipe = Tokens(length, pad_id=2, labels_key="labels", eos_id=eos_id, truncate=bool(length))
    options = {"transform": pickle.loads(pickle.dumps(recipe)), "backend": backend}
    batched = TFRecordShards(path, batch_size=3, **options)
    assert plain(batched) == plain(DataLoader(TFRecordShards(path, **options), 3)) == expected
    assert plain(DataLoader(batched.indexed(), 3)) == expected
    assert {values.dtype for batch in batched for values in batch.values()} == {torch.int64}


def test_the_longest_of_a_mixed_batch_and_in_workers(tmp_path):
    paths = [write(tmp_path / str(n), [{"input_ids": [n] * n}] * 2) for n in (1, 3)]
    sources = [TFRecordShards(path, transform=Tokens(None), cache=1 << 24) for path in paths]
    (batch,) = Mix(sources, [1, 1], batch_size=4)
    assert sorted(batch["labels"].tolist()) == [[1, -100, -100]] * 2 + [[3, 3, 3]] * 2
    rows = list(DataLoader(TFRecordShards(paths, transform=Tokens(None)), None, num_workers=1))
    assert default_collate(rows[1:3])["attention_mask"].tolist() == [[1, 0, 0], [1, 1, 1]]


@pytest.mark.parametrize(
    ("labels", "message"), [([1], "a label for each of 2 tokens, found 1"), (None, "labels_key=")]
)
def test_labels_that_do_not_fit(tmp_path, labels, message):
    records = [{"input_ids": [1, 2], "y": values} for values in ([1, 2], labels)]
    recipe = Tokens(1, labels_key="y", truncate=True)
    with pytest.raises(FeatureError, match=f"record 1 .*'y'.*{message}"):
        list(TFRecordShards(write(tmp_path / "f", records), transform=recipe, batch_size=2))


@pytest.mark.parametrize(
    "options", [{"truncate": True}, {"labels_key": 1}, {"eos_id": "</s>"}, {"eos_id": True}]
)
def test_unusable_arguments(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Tokens(None, **options)


@pytest.mark.slow
@pytest.mark.parametrize("seq_length", [6, None])
@pytest.mark.parametrize("remainder", ["repeat", "mask", "uneven", "drop"])
@pytest.mark.parametrize("shuffle", [True, "stream"])
def test_batches_that_share_a_job_are_as_they_would_be_alone(
    tmp_path, monkeypatch, seq_length, remainder, shuffle
):
    path = write(tmp_path / "f", [{"input_ids": [n] * (1 + n % 5)} for n in range(2500)])
    options = {
        "batch_size": 7,
        "remainder": remainder,
        "shuffle": shuffle,
        "rank": 1,
        "world_size": 2,
    }
    sizes = []
    real_fill = TokensDecoder._fill

    def fill(decoder, arrays, *arguments):
        sizes.append(len(arrays[0]))
        real_fill(decoder, arrays, *arguments)

    monkeypatch.setattr(TokensDecoder, "_fill", fill)
    together = plain(list(TFRecordShards(path, transform=Tokens(seq_length), **options)))
    assert len(sizes) == 2
    monkeypatch.setattr("tfbridge.text.decoder._MAX_BUNDLED_ROWS", 0)
    assert plain(list(TFRecordShards(path, transform=Tokens(seq_length), **options))) == together
    assert max(sizes[2:]) == 7 and len(sizes[2:]) == len(together)


def test_the_batches_before_a_fault_in_a_shared_job_still_come(tmp_path):
    records = [{"input_ids": [n]} for n in range(40)]
    records[22], records[30] = {"input_ids": [1] * 9}, {"other": 1}  # The latter is found first.
    batches = iter(
        TFRecordShards(write(tmp_path / "f", records), transform=Tokens(2), batch_size=4)
    )
    assert [next(batches)["input_ids"][0, 0] for _ in range(5)] == [0, 4, 8, 12, 16]
    with pytest.raises(FeatureError, match=r"record 22 .*at most 2 tokens"):
        next(batches)
