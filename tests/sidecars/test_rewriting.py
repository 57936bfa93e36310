"""A file that is rewritten with its size, time and ends is not taken for the old one."""

import gzip
import os
import shutil

import pytest
from support import write

from tfbridge import Loader, TFRecordShards
from tfbridge.features.columns.codec import ColumnCodec
from tfbridge.records.format import index
from tfbridge.sidecars import stat_cache
from tfbridge.storage import local


def labels(path, count, marked=range(0)):
    write(path, [{"label": int(number in marked)} for number in range(count)])
    os.utime(path, (0, 0))
    return path


def loader(path):
    return Loader(TFRecordShards(path, batch_size=10))


@pytest.mark.parametrize(
    ("count", "marked"),
    [(350, range(160, 161)), (6000, range(700, 1500)), (6000, range(4400, 5200))],
)
@pytest.mark.parametrize("has_roster", [False, True])
def test_columns_and_states_follow_the_middle(tmp_path, monkeypatch, count, marked, has_roster):
    monkeypatch.setattr(stat_cache, "MANY_SHARDS", 1 if has_roster else 1000)
    path = labels(tmp_path / "f", count)
    state = loader(path).state_dict()
    assert TFRecordShards(path).column("label").sum() == 0
    labels(path, count, marked)
    assert TFRecordShards(path).column("label").sum() == len(marked)
    with pytest.raises(ValueError, match=r"other data .*rewritten"):
        loader(path).load_state_dict(state)


def test_a_state_still_suits_a_copy_a_compressed_copy_and_the_other_way(tmp_path):
    path = labels(tmp_path / "f", 6000, range(2000, 3000))
    (tmp_path / "f.gz").write_bytes(gzip.compress(path.read_bytes()))
    loaders = [loader(other) for other in (path, shutil.copy(path, tmp_path / "g"), f"{path}.gz")]
    for saving in loaders:
        for loading in loaders:
            loading.load_state_dict({**saving.state_dict(), "position": 30})
            assert loading.step == 3


def test_sidecars_of_version_0_1_serve_until_their_file_changes(tmp_path, monkeypatch, cache):
    path = labels(tmp_path / "f", 6000)
    with monkeypatch.context() as old:  # It took no samples.
        old.setattr(local, "_read_middle_samples", lambda *_: b"")
        TFRecordShards(path).column("label")
    with monkeypatch.context() as unscanned:
        unscanned.delattr(index, "scan")
        unscanned.setattr(ColumnCodec, "scan", None)
        for _ in range(2):
            assert TFRecordShards(path).column("label").tolist() == [0] * 6000
    labels(path, 6000, range(2000, 4000))
    assert TFRecordShards(path).column("label").sum() == 2000
