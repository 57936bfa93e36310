"""Token counts are made once, kept as sidecars, and never trusted against the tokens."""

import json
import pickle
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from packing import own_ids, packed, prose, save_bpe, split_rows, tokens_in, write_documents
from support import contents, fork_code, plain

from tfbridge import FeatureError, build_indexes
from tfbridge.host import shared_array
from tfbridge.sidecars import index_cache
from tfbridge.text.packing import count_store
from tfbridge.text.packing.counting import TokenCounter
from tfbridge.text.tokenizing import DocumentTokenizer

TEXTS = [prose(size, seed) for seed, size in enumerate([30, 4000, 500, 2500, 80, 10] * 2)]


@pytest.fixture
def tokenizer(tmp_path):
    return save_bpe(tmp_path / "tokenizer.json")


@pytest.fixture
def paths(tmp_path):
    return write_documents(tmp_path / "texts", TEXTS, 4)


@pytest.fixture
def counted(monkeypatch):
    """The number of records in each group that has been counted."""
    sizes = []
    real = TokenCounter.count
    monkeypatch.setattr(
        TokenCounter, "count", lambda *a: sizes.append(len(a[1].starts)) or real(*a)
    )
    return sizes


def rows(paths, tokenizer, length=100, **options):
    return plain(list(packed(paths, length, recipe={"tokenizer": tokenizer}, **options)))


def expected(tokenizer, length=100, texts=TEXTS):
    return split_rows(own_ids(tokenizer, texts), length)


@pytest.mark.parametrize("are_bundled", [False, True])
def test_counts_serve_every_length_and_every_copy_of_the_tokenizer(
    tmp_path, paths, tokenizer, counted, monkeypatch, are_bundled
):
    monkeypatch.setattr(index_cache, "MANY_SHARDS", 2 if are_bundled else 1000)
    assert rows(paths, tokenizer) == expected(tokenizer)
    copy = tmp_path / "copy.json"
    copy.write_text(json.dumps(json.loads(Path(tokenizer).read_text()), indent=2, sort_keys=True))
    assert rows(paths, copy, 37) == expected(tokenizer, 37)
    assert packed(paths, 99_999, False, {"tokenizer": copy}).num_records == 1
    assert sum(counted) == len(TEXTS)


def test_another_tokenizer_or_shard_is_counted_again(tmp_path, paths, tokenizer, counted):
    rows(paths, tokenizer)
    save_bpe(tokenizer, "llama")
    assert rows(paths, tokenizer) == expected(tokenizer)
    without_end = packed(paths, 100, recipe={"tokenizer": tokenizer, "eos_token": ""})
    assert tokens_in(without_end) == tokens_in(packed(paths, 100, recipe={"tokenizer": tokenizer}))
    assert sum(counted) == 3 * len(TEXTS)
    write_documents(tmp_path / "texts", TEXTS[::-1], 4)
    assert rows(paths, tokenizer) == expected(tokenizer, texts=TEXTS[::-1])


@pytest.mark.parametrize("place", [0, 60, 140, -1])
def test_damaged_counts_are_made_again(paths, tokenizer, cache, place):
    rows(paths, tokenizer)
    for path in cache.glob("indexes/*.tokens-*"):
        data = bytearray(path.read_bytes())
        data[place] ^= 1
        path.write_bytes(data)
    assert rows(paths, tokenizer) == expected(tokenizer)


@pytest.mark.parametrize("options", [{}, {"on_error": "skip"}, {"shuffle": True, "batch_size": 1}])
@pytest.mark.parametrize("split", [True, False])
def test_counts_that_disagree_are_an_error_whose_advice_works(
    paths, tokenizer, monkeypatch, options, split
):
    def open_rows():
        return packed(paths, 100 if split else 9999, split, {"tokenizer": tokenizer}, **options)

    right = tokens_in(open_rows())
    real = DocumentTokenizer._ids_of
    # As if another release of the library took commas apart.
    monkeypatch.setattr(
        DocumentTokenizer,
        "_ids_of",
        lambda self, texts: real(self, [text.replace(",", ",,") for text in texts]),
    )
    with pytest.raises(FeatureError, match=r"part-\d: record \d .*than was counted") as raised:
        list(open_rows())
    pattern, directory = re.search(r"delete the files (\S+) in (\S+),", str(raised.value)).groups()
    for path in Path(directory).glob(pattern):
        path.unlink()
    assert len(tokens_in(open_rows())) == len(right) + "".join(TEXTS).count(",")


def test_the_index_command_counts_ahead(cli, paths, tokenizer, counted, cache):
    total = sum(map(len, own_ids(tokenizer, TEXTS)))
    printed = cli("index", "texts", "--tokenizer", tokenizer, "--index-dir", "kept")
    assert f"Counted {total:,} tokens" in printed
    assert len(list(Path("kept").glob("*.tokens-*"))) == len(paths)
    shutil.rmtree(cache)
    assert rows(paths, tokenizer, index_dir="kept") == expected(tokenizer)
    assert sum(counted) == len(TEXTS)
    assert "need --tokenizer" in cli("index", "texts", "--text-key", "text", code=2)
    assert "--text-key" in cli(
        "index", "texts", "--tokenizer", tokenizer, "--text-key", "a", code=1
    )


def test_counting_ahead_takes_the_recipes_other_arguments(tmp_path, tokenizer, counted):
    paths = write_documents(tmp_path / "texts", [{"body": "ta ko"}])
    special = {"eos_token": "", "bos_token": "<s>"}
    report = build_indexes(paths, tokenizer=tokenizer, text_key="body", **special)
    dataset = packed(paths, 9, recipe={"tokenizer": tokenizer, "key": "body", **special})
    assert len(tokens_in(dataset)) == report["tokens"]
    assert counted == [1]
    assert list(contents(tmp_path / "texts")) == ["part-0"]


def test_the_bar_shows_the_records_counted_here_or_before(paths, tokenizer, monkeypatch):
    class Bar:
        def __init__(self, desc, total, initial, **_):
            self.shown = [desc, total, initial]
            bars.append(self.shown)

        def update(self, count):
            self.shown[-1] += count

        def close(self):
            self.shown.append("closed")

    bars = []
    monkeypatch.setattr(count_store, "tqdm", Bar)
    rows(paths[:2], tokenizer)
    rows(paths, tokenizer)
    rows(paths, tokenizer)
    assert bars == [["Counting tokens", 6, 6, "closed"], ["Counting tokens", 12, 12, "closed"]]


def test_an_error_does_not_wait_for_other_shards_to_be_counted(tmp_path, tokenizer, monkeypatch):
    (bad,) = write_documents(tmp_path / "bad", [b"\xff"])
    (large,) = write_documents(tmp_path / "large", ["ta " * 99] * 500)
    monkeypatch.setattr(count_store, "BATCH_CHARACTERS", 1)  # A group for each record.
    real_count, real_cancel = TokenCounter.count, count_store.CountStore._cancel_scans
    has_begun, is_cancelled, groups = threading.Event(), threading.Event(), []

    def count(counter, payloads):
        if len(payloads.buffer) > 99:
            groups.append(payloads)
            has_begun.set()
            assert is_cancelled.wait(60)
        assert has_begun.wait(60)
        return real_count(counter, payloads)

    monkeypatch.setattr(TokenCounter, "count", count)
    monkeypatch.setattr(
        count_store.CountStore,
        "_cancel_scans",
        lambda store: (real_cancel(store), is_cancelled.set()),
    )
    with pytest.raises(FeatureError, match="expected UTF-8"):
        rows([bad, large], tokenizer)
    assert 0 < len(groups) <= 8


RANK = """
    import os, sys, time
    from pathlib import Path
    from packing import packed, tokens_in
    from tfbridge.host import shared_array
    from tfbridge.text.packing import count_store, parts

    texts, tokenizer, log, split = sys.argv[1:]
    shared_array.MAX_PRIVATE = 0

    def wait_for_both(event):
        deadline = time.monotonic() + 60
        while len({line for line in Path(log).read_text().splitlines() if event in line}) < 2:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def note(event):
        with open(log, "a") as file:
            file.write(f"{event} {os.getpid()}\\n")

    def scan(*arguments, real=count_store._CountCodec.scan, **options):
        note("scan")
        wait_for_both("scan")
        return real(*arguments, **options)

    def read_counts(*arguments, real=parts.Documents.read_counts):
        note("plan")
        return real(*arguments)

    count_store._CountCodec.scan = scan
    parts.Documents.read_counts = read_counts
    dataset = packed(texts, 9999, split == "True", {"tokenizer": tokenizer})
    note("open")
    wait_for_both("open")
    print(sum(tokens_in(dataset)))
"""


@pytest.mark.parametrize("split", [True, False])
def test_ranks_share_the_counting_and_one_plan(tmp_path, paths, tokenizer, split):
    log = tmp_path / "log"
    log.touch()
    with ThreadPoolExecutor(2) as pool:
        arguments = RANK, tmp_path / "texts", tokenizer, log, split
        ranks = [pool.submit(fork_code, *arguments) for _ in range(2)]
    assert {int(rank.result().stdout) for rank in ranks} == {
        sum(map(sum, own_ids(tokenizer, TEXTS)))
    }
    events = [line.split() for line in log.read_text().splitlines()]
    scanners = [pid for event, pid in events if event == "scan"]
    assert (len(scanners), len(set(scanners))) == (len(paths), 2)
    assert [event for event, _ in events].count("plan") == 1


def test_a_large_plan_takes_few_descriptors_and_pickles_whole(paths, tokenizer, monkeypatch):
    monkeypatch.setattr(shared_array, "MAX_PRIVATE", 0)
    before = psutil.Process().num_fds()
    dataset = packed(paths, 100, recipe={"tokenizer": tokenizer})
    assert psutil.Process().num_fds() - before <= 6
    pickled = pickle.dumps(dataset)
    del dataset
    assert plain(list(pickle.loads(pickled))) == expected(tokenizer)
