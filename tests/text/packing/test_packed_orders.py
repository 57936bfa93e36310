"""Packed rows go through every order as records do."""

import itertools
import json
import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packing import in_any_order, numbered_documents, packed, split_rows, tokens_in, write_documents
from support import plain
from torch.utils.data import DataLoader

from tfbridge import Loader, Mix, TFRecordShards, Tokens
from tfbridge.errors import ArgumentError
from tfbridge.records.format.shard import Shard
from tfbridge.records.sources.fetch import Fetcher
from tfbridge.records.sources.held_windows import HeldWindows
from tfbridge.text.packing import whole_rows

DOCUMENTS = numbered_documents(np.random.default_rng(0).integers(0, 17, 300))
TOKENS = list(itertools.chain(*DOCUMENTS))
BOTH_MODES = pytest.mark.parametrize("split", [True, False])


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_documents(tmp_path_factory.mktemp("documents"), DOCUMENTS, 7)


@pytest.fixture(scope="module", autouse=True)
def small_blocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(whole_rows, "_BLOCK_ROWS", 8)
        yield


def valid_tokens(steps):
    return tokens_in({"input_ids": batch["input_ids"][valid]} for batch, valid in steps)


@settings(max_examples=40)
@given(
    split=st.booleans(),
    shuffle=st.sampled_from([False, True, "stream"]),
    batch_size=st.integers(1, 6),
    world_sizes=st.tuples(st.integers(1, 5), st.integers(1, 5)),
    steps_before=st.integers(1, 5),
    seed=st.integers(0, 9),
)
def test_every_token_comes_once_across_a_resume_on_other_ranks(
    paths, split, shuffle, batch_size, world_sizes, steps_before, seed
):
    options = {"shuffle": shuffle, "batch_size": batch_size, "seed": seed, "remainder": "mask"}
    if shuffle == "stream":
        options["shuffle_window"] = 10

    def loaders(size):
        ranks = [{"rank": rank, "world_size": size} for rank in range(size)]
        return [Loader(packed(paths, 16, split, **options, **rank)) for rank in ranks]

    before, after = map(loaders, world_sizes)
    whole_epochs = [list(loader) for loader in loaders(world_sizes[0])]
    assert {len(steps) for steps in whole_epochs} == {len(before[0])}
    assert sorted(valid_tokens(itertools.chain(*whole_epochs))) == TOKENS

    steps = [step for loader in before for step in itertools.islice(loader, steps_before)]
    for loader in after:
        loader.load_state_dict(before[0].state_dict())
    rests = [list(loader) for loader in after]
    assert len(set(map(len, rests))) == 1
    assert sorted(valid_tokens(itertools.chain(steps, *rests))) == TOKENS


@BOTH_MODES
def test_each_epoch_has_the_same_rows_in_another_order(paths, split):
    dataset = packed(paths, 16, split, shuffle=True)
    first, second = plain([list(dataset), list(dataset)])
    assert first != second
    assert in_any_order(first) == in_any_order(second) == in_any_order(packed(paths, 16, split))


def test_a_state_is_refused_by_other_rows(paths):
    def records(length=16):
        return TFRecordShards(paths, transform=Tokens(length), batch_size=2)

    state = Loader(records().packed()).state_dict()
    reordered = records().select(range(299, -1, -1))
    for other in records(17).packed(), records().packed(split=False), reordered.packed():
        with pytest.raises(ArgumentError, match="other packed rows"):
            Loader(other).load_state_dict(state)
    with pytest.raises(ArgumentError, match=r"packing \(now none\)"):
        Loader(records()).load_state_dict(state)
    with pytest.raises(ArgumentError, match="no packing"):
        Loader(records().packed()).load_state_dict(Loader(records()).state_dict())
    mixes = [Loader(Mix([packed(paths, n)], [1], epoch_size=9, batch_size=2)) for n in (16, 17)]
    with pytest.raises(ArgumentError, match="other data"):
        mixes[0].load_state_dict(mixes[1].state_dict())


@pytest.mark.parametrize("numbers", [range(0, 300, 3), range(100, 130), [299, 4, 4, 150, 17]])
def test_records_are_selected_before_packing(paths, numbers):
    chosen = [DOCUMENTS[number] for number in numbers]
    dataset = TFRecordShards(paths, transform=Tokens(16)).select(numbers)
    assert plain(list(dataset.packed())) == split_rows(chosen, 16)
    assert sorted(tokens_in(dataset.packed(False))) == sorted(itertools.chain(*chosen))
    streamed = Mix([dataset.packed()], [1], shuffle="stream")
    assert in_any_order(streamed) == in_any_order(split_rows(chosen, 16))


def test_rows_are_selected_weighted_and_indexed_after_packing(paths):
    rows = split_rows(DOCUMENTS, 16)
    dataset = packed(paths, 16)
    assert plain(list(dataset.select([9, 2]))) == [rows[9], rows[2]]
    weighted = dataset.select([9, 2]).weighted([3, 1], epoch_size=4)
    assert in_any_order(weighted) == in_any_order([rows[9]] * 3 + [rows[2]])
    indexed = dataset.indexed()
    assert len(indexed) == len(rows)
    assert plain([indexed[-1], *indexed.__getitems__([5, 4, 5])]) == [
        rows[n] for n in (-1, 5, 4, 5)
    ]


@pytest.mark.parametrize("shuffle", [True, "stream"])
def test_a_mix_of_packed_datasets_weights_tokens(tmp_path, shuffle):
    web = write_documents(tmp_path / "web", [[1] * 4] * 400, 3)
    code = write_documents(tmp_path / "code", [[2] * 128] * 20, 2)
    members = [packed(web, 16), packed(code, 16)]
    tokens = tokens_in(Mix(members, [0.8, 0.2], epoch_size=200, batch_size=8, shuffle=shuffle))
    assert (tokens.count(1), tokens.count(2)) == (160 * 16, 40 * 16)


@BOTH_MODES
@pytest.mark.parametrize("window", [3, 40])
@pytest.mark.parametrize("every", [1, 3])
def test_a_stream_reads_compressed_shards_in_sequence(tmp_path, monkeypatch, split, window, every):
    documents = [*DOCUMENTS, list(range(10**6, 10**6 + 200))[: 200 if split else 9], *DOCUMENTS]
    paths = write_documents(tmp_path, documents, 4, "gzip")
    stored = plain(list(packed(paths, 16, split)))
    dataset = packed(paths, 16, split, shuffle="stream", shuffle_window=window, batch_size=1)
    dataset = dataset.select(range(0, len(stored), every))
    opened, held = [], []
    real_open, real_hold = Shard.open, HeldWindows.hold
    monkeypatch.setattr(Shard, "open", lambda *a, **k: opened.append(a) or real_open(*a, **k))
    monkeypatch.setattr(
        HeldWindows, "hold", lambda *a: held.append(len(a[0].windows)) or real_hold(*a)
    )
    monkeypatch.setattr(Fetcher, "fetch", lambda *_: pytest.fail("a record was read at random"))
    rows = [{key: values[0] for key, values in batch.items()} for batch in dataset]
    assert in_any_order(rows) == in_any_order(stored[::every])
    assert len(opened) <= 2 * len(paths)  # The rows of one shard end in the next.
    assert held


@pytest.mark.parametrize("shuffle", [True, "stream"])
def test_a_cache_serves_the_records_of_rows(paths, monkeypatch, shuffle):
    dataset = packed(paths, 16, cache=1 << 20, shuffle=shuffle)
    assert sorted(tokens_in(dataset)) == TOKENS
    assert dataset.cached_bytes
    monkeypatch.setattr(Fetcher, "fetch", lambda *_: pytest.fail("a cached record was read"))
    assert sorted(tokens_in(dataset)) == TOKENS


@BOTH_MODES
def test_workers_pickles_and_maps_give_the_same_batches(paths, split):
    def make():
        return packed(paths, 16, split, shuffle=True, batch_size=5)

    expected = plain(list(make()))
    assert plain(list(DataLoader(make(), None, num_workers=2))) == expected
    assert plain(list(pickle.loads(pickle.dumps(make())))) == expected
    records = TFRecordShards(paths, transform=Tokens(16), shuffle=True, batch_size=5)
    assert list(records.map_batches(plain).packed(split)) == expected


def test_the_bench_command_times_a_packed_dataset(cli, paths, monkeypatch):
    module = SimpleNamespace(rows=packed(paths, 16, batch_size=4, backend="python"))
    monkeypatch.setitem(sys.modules, "own_rows", module)
    flags = "--seconds", 0.01, "--rounds", 1, "--workers", 0, "--threads", 1, "--json"
    report = json.loads(cli("bench", "--dataset", "own_rows:rows", *flags))
    assert (report["records"], report["backend"]) == (-(-len(TOKENS) // 16), "python")
