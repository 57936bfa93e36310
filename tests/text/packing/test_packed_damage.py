"""What a damaged record costs a packed dataset."""

import itertools
import os

import pytest
from packing import in_any_order, numbered_documents, packed, split_rows, tokens_in, write_documents
from support import plain

from tfbridge import CorruptRecordError, Mix, TFRecordShards

DOCUMENTS = numbered_documents([5] * 40 + [130] + [5] * 40)
LONG = 40


def damage(path, record, place=0.5, keeps_time=True):
    """Flip a byte of a record's payload."""
    status = os.stat(path)
    sizes = [len(payload) for payload in TFRecordShards(path, "raw")]
    data = bytearray(path.read_bytes())
    data[sum(sizes[:record]) + 16 * record + 12 + int(sizes[record] * place)] ^= 1
    path.write_bytes(data)
    if keeps_time:
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def padded(path):
    """Documents with so much beside them that a file's fingerprint misses a changed byte."""
    return write_documents(path, [{"input_ids": ids, "pad": bytes(50_000)} for ids in DOCUMENTS])


@pytest.mark.parametrize("split", [True, False])
def test_a_record_that_is_damaged_before_counting_is_left_out(tmp_path, caplog, split):
    (path,) = write_documents(tmp_path, DOCUMENTS)
    damage(path, LONG, keeps_time=False)
    with pytest.raises(CorruptRecordError, match="part-0: record 40 "):
        packed(path, 256, split)
    dataset = packed(path, 8, split, on_error="skip")
    intact = DOCUMENTS[:LONG] + DOCUMENTS[LONG + 1 :]
    assert sorted(tokens_in(dataset)) == list(itertools.chain(*intact))
    assert "left out a damaged record" in caplog.text and "record 40 " in caplog.text
    with pytest.raises(CorruptRecordError, match="1 records are damaged, and 0 may be skipped"):
        packed(path, 8, split, on_error="skip", max_skipped=0)
    with pytest.raises(CorruptRecordError, match="part-0: record 40 "):
        packed(path, 256, split)  # The counts that skip it are kept apart.


@pytest.mark.parametrize("shuffle", [False, True, "stream"])
def test_later_damage_costs_only_the_rows_that_it_touches(tmp_path, shuffle):
    (path,) = padded(tmp_path)
    options = {"shuffle": shuffle, "batch_size": 4, "on_error": "skip", "remainder": "mask"}
    ranks = [packed(path, 8, rank=r, world_size=3, max_skipped=1, **options) for r in range(3)]
    damage(path, LONG)
    epochs = [list(dataset) for dataset in ranks]
    assert [len(steps) for steps in epochs] == [len(ranks[0])] * 3
    rows = [
        {key: values[row] for key, values in batch.items()}
        for batch, valid in itertools.chain(*epochs)
        for row in valid.nonzero().flatten()
    ]
    lost = set(DOCUMENTS[LONG])
    expected = [row for row in split_rows(DOCUMENTS, 8) if not lost & set(row["input_ids"])]
    assert in_any_order(rows) == in_any_order(expected)
    assert max(dataset.num_skipped for dataset in ranks) == 1  # One record, though 17 rows.


def test_later_damage_names_its_record_after_the_intact_batches(tmp_path):
    (path,) = padded(tmp_path)
    dataset = packed(path, 8, batch_size=5)
    mix = Mix([packed(path, 8)], [1])
    damage(path, LONG)
    batches = []
    with pytest.raises(CorruptRecordError, match=r"packed row 25: .*part-0: record 40 at byte"):
        batches.extend(dataset)
    assert tokens_in(batches) == list(range(1, 201))
    with pytest.raises(CorruptRecordError, match="part-0: record 40 at byte"):
        list(mix)


def test_damage_in_a_long_record_is_found_by_the_rows_that_read_it(tmp_path):
    documents = numbered_documents([3, 400_000])
    (path,) = write_documents(tmp_path, documents)
    options = {"batch_size": 1, "shuffle": True}
    strict = packed(path, 4000, **options)
    lenient = packed(path, 4000, on_error="skip", remainder="uneven", **options)
    damage(path, 1, place=0.437)
    with pytest.raises(CorruptRecordError, match=r"record 1 .*have changed since"):
        list(strict)
    rows = [ids for batch in plain(list(lenient)) for ids in batch["input_ids"]]
    expected = {tuple(row["input_ids"]) for row in split_rows(documents, 4000)}
    assert set(map(tuple, rows)) < expected
    assert len(rows) >= len(expected) - 2
