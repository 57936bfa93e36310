"""Records with long lists of numbers, which are read and parsed into memory that is reused."""

import numpy as np
import pytest
from support import write

from tfbridge import CorruptRecordError, FixedLen, TFRecordShards

SIZE = 30_000
FEATURES = {
    "id": FixedLen((), "int64"),
    "floats": FixedLen((SIZE,), "float32"),
    "flags": FixedLen((SIZE,), "int64"),
    "mixed": FixedLen((SIZE,), "int64"),
}


def record(number):
    rng = np.random.default_rng(number)
    runs = np.repeat(rng.choice([-1, 0, 1, 127, 128, -(2**63), 2**40], SIZE), rng.integers(1, 40))
    return {
        "id": number,
        "floats": rng.random(SIZE, np.float32),
        "flags": rng.integers(0, 2, SIZE),
        "mixed": runs[:SIZE],
    }


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("large") / "f", map(record, range(48)))


def assert_is_whole(batch):
    for row, number in enumerate(batch["id"].tolist()):
        for key, values in record(number).items():
            assert np.array_equal(batch[key][row], values), (number, key)


@pytest.mark.parametrize("shuffle", [False, True])
def test_batches_that_are_kept_are_never_overwritten(path, shuffle):
    batches = TFRecordShards(path, FEATURES, batch_size=4, shuffle=shuffle)
    kept = [batch for step, batch in enumerate(batches) if step % 3 == 0]
    assert len(kept) == 4
    for batch in kept:
        assert_is_whole(batch)


def test_a_slice_that_is_kept_is_never_overwritten(path):
    rows = [
        batch["mixed"].numpy()[1, :50] for batch in TFRecordShards(path, FEATURES, batch_size=4)
    ]
    assert np.array_equal(rows, [record(number)["mixed"][:50] for number in range(1, 48, 4)])


def test_a_small_feature_that_is_kept_holds_no_large_buffer(path):
    import tracemalloc

    tracemalloc.start()
    try:
        ids = [batch["id"] for batch in TFRecordShards(path, FEATURES, batch_size=4)]
        held, _ = tracemalloc.get_traced_memory()
        del ids
        assert held - tracemalloc.get_traced_memory()[0] < 100_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("offset", [20, 300, 600, 70_001, -9])
def test_one_changed_bit_anywhere_is_noticed(tmp_path, offset):
    path = tmp_path / "f"
    write(path, [record(0)])
    data = bytearray(path.read_bytes())
    data[offset] ^= 4
    path.write_bytes(data)
    with pytest.raises(CorruptRecordError):
        list(TFRecordShards(path, FEATURES, batch_size=1))
