import numpy as np
import pytest
import torch
from support import contents, numbered, run_code, shards, stored_ids

from tfbridge import (
    Ragged,
    RecordWriter,
    ShardedWriter,
    TFBridgeError,
    decode_example,
    encode_example,
    read_records,
)
from tfbridge.backends import selection


@pytest.fixture(params=["python", "numba"])
def backend(request, monkeypatch):
    monkeypatch.setattr(selection, "_SMALL_JOB", 0 if request.param == "numba" else 1 << 60)


def every_kind(num_rows, seed):
    rng = np.random.default_rng(seed)
    lengths = torch.from_numpy(rng.integers(0, 4, num_rows))
    total = int(lengths.sum())
    floats = torch.from_numpy(rng.normal(size=(num_rows, 6)))
    return {
        "id": torch.from_numpy(rng.integers(-(2**63), 2**63 - 1, num_rows)),
        "float32": floats.float().requires_grad_(),
        "float64": floats,
        "bfloat16": floats.bfloat16().reshape(num_rows, 2, 3).transpose(1, 2),
        "strided": floats.float()[:, 1],
        "big-endian": floats.numpy().astype(">f4"),
        "no values": np.empty((num_rows, 0), np.float32),
        "bool": floats > 0,
        "uint8": rng.integers(0, 256, (num_rows, 2), np.uint8),
        "tokens": Ragged(torch.arange(total), lengths),
        "boxes": Ragged(torch.rand(total, 4), lengths),
        "words": Ragged([b"w%d" % number for number in range(total)], lengths),
        "names": [f"é{row}" for row in range(num_rows)],
        "strings": np.array([f"s{row}" for row in range(num_rows)]),
        "numbers": list(range(num_rows)),
        "some missing": [[0.5] * row if row % 3 else None for row in range(num_rows)],
        "null among numbers": [row if row % 2 else b"" for row in range(num_rows)],
        "tensors": [torch.arange(length) for length in lengths],
    }


def as_written_alone(batch, row):
    record = {key: values[row] for key, values in batch.items()}
    return encode_example({**record, "words": np.array(record["words"], object)})


@pytest.mark.parametrize("valid_share", [None, 0, 0.5, 1])
@pytest.mark.parametrize("num_rows", [0, 1, 2, 7, 40])
def test_each_valid_row_is_stored_as_write_stores_it(tmp_path, backend, num_rows, valid_share):
    batch = every_kind(num_rows, seed=num_rows)
    rows = range(num_rows)
    valid = None
    if valid_share is not None:
        valid = torch.from_numpy(np.random.default_rng(0).random(num_rows) < valid_share)
        rows = valid.nonzero().ravel().tolist()
    with RecordWriter(tmp_path / "x") as writer:
        writer.write(b"first")
        writer.write_batch(batch, valid)
    expected = [as_written_alone(batch, row) for row in rows]
    assert list(read_records(tmp_path / "x")) == [b"first", *expected]


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("sizes", [{"num_shards": 1}, {"num_shards": 3}, {"max_shard_bytes": 150}])
def test_batches_and_single_records_fill_the_same_shards(tmp_path, backend, sizes, compression):
    with ShardedWriter(tmp_path / "rows/x", compression=compression, **sizes) as by_row:
        for number in range(20):
            by_row.write({"id": number})
    with ShardedWriter(tmp_path / "batches/x", compression=compression, **sizes) as by_batch:
        by_batch.write_batch({"id": torch.arange(8)})
        by_batch.write({"id": 8})
        by_batch.write_batch({"id": range(9, 20)})
    assert by_batch.num_records == 20
    assert list(map(stored_ids, by_batch.paths)) == list(map(stored_ids, by_row.paths))


def test_the_filler_of_a_masked_dataset_is_left_out(tmp_path):
    with RecordWriter(tmp_path / "out/x") as writer:
        for batch, valid in shards(numbered(tmp_path, 7), batch_size=3, remainder="mask"):
            writer.write_batch(batch, valid)
    assert stored_ids(tmp_path / "out/x") == list(range(7))


def test_rows_that_are_left_out_may_hold_anything(tmp_path):
    with RecordWriter(tmp_path / "x") as writer:
        writer.write_batch({"x": np.array([0.5, 1e300]), "y": [1, object()]}, valid=[True, False])
    assert list(read_records(tmp_path / "x")) == [encode_example({"x": 0.5, "y": 1})]


NESTED = Ragged(Ragged(torch.arange(2), torch.tensor([1, 1])), torch.tensor([2]))


@pytest.mark.parametrize(
    ("batch", "valid", "message"),
    [
        ({"id": [1, 2], "x": torch.ones(3)}, None, "'x' has 3 rows, and 'id' has 2"),
        ({"id": [1, 2], "split": "ab"}, None, "'split': expected a tensor.*Repeat a single"),
        ({"id": [1], "loss": torch.tensor(0.5)}, None, "'loss': expected a tensor"),
        ({"meta": {"a": [1]}}, None, "flatten a dict"),
        (({"id": [1]}, [True]), None, r"write_batch\(batch, valid\)"),
        ({}, None, "a batch is a dict"),
        ({"id": [1, 2]}, [0, 1], "a bool for each of the 2 rows, not int64"),
        ({"id": [1, 2]}, [True], "a bool for each of the 2 rows"),
        ({"id": torch.ones(2)}, None, "'id' is float32, and was int64 before"),
        ({"time": np.array([1.0, 1700000050.5])}, None, "'time': float32 would turn 1700000050.5"),
        ({"time": [[1.0], [1700000050.5]]}, None, "'time': row 1: float32 would turn"),
        ({"id": np.array([2**63], np.uint64)}, None, "does not fit in int64"),
        ({"name": ["a", float("nan")]}, None, "'name': its rows mix bytes and float32"),
        ({"x": NESTED}, None, "this Ragged is nested"),
        ({"x": Ragged(torch.arange(3), torch.tensor([2]))}, None, "do not add up to the 3 values"),
    ],
)
def test_a_refused_batch_writes_nothing_and_the_writer_goes_on(tmp_path, batch, valid, message):
    with RecordWriter(tmp_path / "x") as writer:
        writer.write({"id": 0})
        with pytest.raises(TFBridgeError, match=f"the batch from record 1 on: .*{message}"):
            writer.write_batch(batch, valid)
        writer.write_batch({"id": [1]})
    assert stored_ids(tmp_path / "x") == [0, 1]


def test_write_points_a_ragged_batch_to_write_batch(tmp_path):
    with pytest.raises(ValueError, match="use write_batch"), RecordWriter(tmp_path / "x") as writer:
        writer.write({"tokens": Ragged(torch.arange(3), torch.tensor([1, 2]))})
    assert contents(tmp_path) == {}


def test_small_batches_of_arrays_load_neither_torch_nor_numba(tmp_path):
    code = """
        import sys, numpy, tfbridge
        with tfbridge.ShardedWriter(sys.argv[1], num_shards=1) as writer:
            writer.write_batch({"id": numpy.arange(3)})
        print({"torch", "numba"} & set(sys.modules))
    """
    assert run_code(code, tmp_path / "x").stdout == "set()\n"
    assert stored_ids(tmp_path) == [0, 1, 2]


@pytest.mark.cuda
def test_tensors_on_a_gpu(tmp_path):
    batch = {
        "x": torch.ones(2, 3, dtype=torch.bfloat16),
        "y": Ragged(torch.arange(3), torch.tensor([1, 2])),
    }
    on_gpu = {key: values.to("cuda") for key, values in batch.items()}
    with RecordWriter(tmp_path / "x") as writer:
        writer.write_batch(on_gpu, torch.tensor([False, True], device="cuda"))
    (record,) = map(decode_example, read_records(tmp_path / "x"))
    assert {key: values.tolist() for key, values in record.items()} == {"x": [1] * 3, "y": [1, 2]}
