"""Files that other people's tools wrote give the values that TensorFlow reads from them."""

import hashlib
import json
import warnings

import numpy as np
import pytest
from support import shards

from tfbridge import (
    CorruptRecordError,
    TFBridgeError,
    decode_example,
    decode_sequence_example,
    inspect_records,
    read_records,
)


@pytest.fixture
def files(shared_data):
    public = shared_data / "public"
    expected = json.loads((public / "expected.json").read_text())
    return {public / name: facts for name, facts in expected.items()}


def having(files, *payloads):
    chosen = [(path, facts) for path, facts in files.items() if facts.get("payload") in payloads]
    assert chosen
    return chosen


def values_summary(rows):
    digest, kinds = hashlib.sha256(), set()
    for row in rows:
        if isinstance(row, list):
            kinds.add("bytes")
            digest.update(b"".join(len(value).to_bytes(8, "little") + value for value in row))
        else:
            kinds.add({"int64": "int64", "float32": "float"}[np.asarray(row).dtype.name])
            digest.update(np.asarray(row).tobytes())
    assert len(kinds) <= 1
    kind = min(kinds, default="none")
    return {"kind": kind, "total_values": sum(map(len, rows)), "sha256": digest.hexdigest()}


def check_section(records, expected, has_steps=False):
    assert {key for record in records for key in record} == set(expected)
    for key, facts in expected.items():
        present = [record[key] for record in records if key in record]
        rows = [step for steps in present for step in steps] if has_steps else present
        found = {
            **values_summary([row for row in rows if row is not None]),
            "records_present": len(present),
            "without_kind": sum(row is None for row in rows),
            "total_steps": len(rows),
        }
        assert {name: found[name] for name in facts} == facts, key


def test_payloads(files, backend):
    for path, facts in having(files, "example", "sequence_example", "other"):
        payloads = list(read_records(path))
        assert len(payloads) == facts["records"], path
        assert hashlib.sha256(b"".join(payloads)).hexdigest() == facts["sha256"], path
        (file,) = inspect_records(path, sample=1, records=0)["files"]
        assert (file["compression"] or "none") == facts["compression"], path
        assert list(shards(path, "raw", backend=backend)) == payloads, path


def test_every_entry_is_refused_or_of_a_known_kind(files):
    for path in files.keys() - dict(having(files, "example", "sequence_example", "other")).keys():
        assert "error" in files[path]
        for read in read_records, shards:
            with pytest.raises(CorruptRecordError, match=path.name):
                list(read(path))


def test_examples(files):
    for path, facts in having(files, "example"):
        check_section([decode_example(data) for data in read_records(path)], facts["features"])


def test_sequence_examples(files):
    for path, facts in having(files, "sequence_example"):
        contexts, lists = zip(*map(decode_sequence_example, read_records(path)))
        check_section(contexts, facts["context"])
        check_section(lists, facts["feature_lists"], has_steps=True)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [None, 7])
def test_the_dataset_with_all_features(files, backend, batch_size):
    for path, facts in having(files, "example", "sequence_example"):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the records are SequenceExamples")
            items = list(shards(path, None, batch_size=batch_size, backend=backend))
        for key, expected in facts.get("features", facts.get("context")).items():
            rows = [item[key].values if batch_size else item[key] for item in items if key in item]
            found = values_summary(rows)
            assert found["total_values"] == expected["total_values"], (path, key)
            assert found["sha256"] == expected["sha256"], (path, key)
            assert expected["kind"] in ("none", found["kind"]), (path, key)


def test_other_payloads_are_not_passed_off_as_examples(files, backend):
    for path, _ in having(files, "other"):
        with pytest.raises(TFBridgeError, match='features="raw"'):
            list(shards(path, None, backend=backend))
