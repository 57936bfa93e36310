"""What `bench` runs and reports. Stages are told apart by a clock that only the test advances."""

import itertools
import json
import os
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from PIL import Image
from support import contents, encoded, picture, write

import tfbridge
from tfbridge.backends.numba import parser as numba_parser
from tfbridge.images.codecs.jpeg_kernels import decoder
from tfbridge.images.imagenet import kernels as numba_pixels
from tfbridge.pipeline.outputs import DecodedBatch
from tfbridge.records.sources.fetch import Fetcher
from tfbridge.tools.bench import sweep as bench_sweep
from tfbridge.tools.bench.advice import Situation, advice_for, sample_jpegs
from tfbridge.tools.bench.charts import Panel, write_chart
from tfbridge.tools.bench.sweep import Outcome, Setting, choose_setting, settings_to_try

JPEG = encoded(picture(40, 50))
BRIEF = "--seconds", 0.01, "--rounds", 1, "--batch-size", 4
ONE = *BRIEF, "--workers", 0, "--threads", 1, "--backends", "numba"
STAGES = ["read", "CRC", "parse", "decode", "transform", "hand-over"]


def test_without_a_path_it_makes_its_own_data_and_leaves_nothing(cli, cache, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", os.getcwd())
    monkeypatch.setattr("tfbridge.tools.bench.report.cores_of_rank", lambda: 2)
    report = json.loads(cli("bench", *BRIEF, "--json"))
    assert [row["stage"] for row in report["stages"]] == STAGES
    assert sum(row["share"] for row in report["stages"]) == pytest.approx(1)
    tried = [(row["backend"], row["num_workers"], row["num_threads"]) for row in report["sweep"]]
    assert tried == settings_to_try(2, ["numba", "python"], (), ())
    for row in *report["stages"], *report["sweep"], report["best"]:
        expected = row["records_per_second"] * report["record_bytes"] / 1e6
        assert row["mb_per_second"] == pytest.approx(expected, rel=1e-4) and expected > 0
    assert not contents(Path()) and not contents(cache)


@pytest.mark.parametrize(
    ("stage", "owner", "name"),
    [
        ("read", Fetcher, "fetch"),
        ("CRC", numba_parser, "check"),
        ("parse", numba_parser, "parse_batch"),
        ("decode", decoder, "read_sizes"),
        ("transform", numba_pixels, "render"),
        ("hand-over", DecodedBatch, "as_batch"),
    ],
    ids=STAGES,
)
def test_the_slow_stage_is_named(cli, slow_down, stage, owner, name):
    slow_down(owner, name, 1e6)
    write("f", [{"photo": encoded(picture(40, 50), "PNG")}] * 9)
    assert f"The bottleneck is {stage}. " in cli("bench", "f", *ONE)


OWN_DATASETS = """
import tfbridge, torch
plain = tfbridge.TFRecordShards("f", {"id": tfbridge.FixedLen((), "int64")}, backend="python")
loader = torch.utils.data.DataLoader(plain, 4)
def images(**options):
    recipe = tfbridge.ImageNet(image_key="photo", label_key=None, size=8, **options)
    return tfbridge.TFRecordShards("f", transform=recipe, batch_size=3, shuffle=True)
mapped = lambda: images().map_batches(len)
on_device = lambda: images(on_device="normalize")
mix = tfbridge.Mix([plain, plain], [1, 1], epoch_size=5, batch_size=2)
number = 7
"""


@pytest.fixture
def own_datasets(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.delitem(sys.modules, "own_data", raising=False)
    Path("own_data.py").write_text(OWN_DATASETS)
    write("f", [{"photo": JPEG, "id": 1}] * 9)


@pytest.mark.parametrize(
    ("name", "facts", "stages"),
    [
        ("plain", (9, 64, "none", "python"), ["read", "CRC", "parse", "hand-over"]),
        ("loader", (9, 64, "none", "python"), ["read", "CRC", "parse", "hand-over"]),
        ("mix", (5, 2, "global", "python"), ["read", "CRC", "parse", "hand-over"]),
        ("mapped", (9, 3, "global", "numba"), [*STAGES, "map_batches"]),
        ("on_device", (9, 3, "global", "numba"), STAGES),
    ],
)
def test_it_times_the_users_own_dataset(cli, own_datasets, name, facts, stages):
    flags = "--seconds", 0.01, "--rounds", 1, "--workers", 0, "--threads", 1, 2, "--json"
    report = json.loads(cli("bench", "--dataset", f"own_data:{name}", *flags))
    assert tuple(report[key] for key in ("records", "batch_size", "shuffle", "backend")) == facts
    assert [row["stage"] for row in report["stages"]] == stages
    assert [row["num_threads"] for row in report["sweep"]] == [1, 2]
    assert report["record_bytes"] == pytest.approx(os.path.getsize("f") / 9, abs=1)


def test_the_code_printed_for_a_dataset_runs(cli, own_datasets):
    printed = cli("bench", "--dataset", "own_data:mapped", *BRIEF[:4], "--workers", 0)
    assert list(advised(printed)) == [1, 1, 1]


def test_a_dataset_is_timed_as_it_is(cli, own_datasets):
    for flags, message in [
        (["own_data:number"], "has the type int. Name a TFRecordShards"),
        (["own_data:absent"], "a dataset in it"),
        (["own_data"], "MODULE:NAME"),
        (["own_data:plain", "f"], "leave out paths"),
        (["own_data:plain", "--seq-length", 8], "leave out --seq-length"),
    ]:
        assert message in cli("bench", "--dataset", *flags, code=2)


def test_the_rate_counts_records_and_not_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(
        bench_sweep, "time", SimpleNamespace(perf_counter=itertools.count().__next__)
    )
    path = write(tmp_path / "f", [{"id": 1}] * 7)
    report = tfbridge.bench_records(
        path, batch_size=4, workers=[0], threads=[1], backends=["numba"]
    )
    assert report["sweep"][0]["trials"] == [7 / 2] * 3


@pytest.mark.parametrize(
    ("records", "flags", "workload", "absent"),
    [
        ([{"photo": JPEG, "id": 1}], [], "resnet training on 'photo'", []),
        ([{"a": JPEG, "b": JPEG}], ["--image-key", "b", "--evaluation"], "evaluation on 'b'", []),
        ([{"photo": JPEG}], ["--recipe", "none"], "1 feature(s)", ["decode", "transform"]),
        ([{"photo": JPEG}, {"id": [1, 2]}], [], "2 feature(s)", ["decode", "transform"]),
        ([{"input_ids": [1, 2]}], ["--seq-length", 8], "Tokens(8)", ["decode"]),
        ([tfbridge.encode_sequence_example({}, {"a": [[1]]})], [], "1 f", ["decode", "transform"]),
        ([b"\xffother"], [], "raw payloads", ["parse", "decode", "transform"]),
    ],
    ids=["images", "chosen", "undecoded", "sparse", "tokens", "lists", "raw"],
)
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_the_workload_follows_the_records(cli, records, flags, workload, absent, compression):
    write("f", records * 5, compression)
    report = json.loads(cli("bench", "f", *ONE, *flags, "--json"))
    assert workload in report["workload"]
    assert [row["stage"] for row in report["stages"]] == [s for s in STAGES if s not in absent]
    order = "none" if "--evaluation" in flags else "stream" if compression else "global"
    assert report["shuffle"] == order


def advised(printed):
    """The loader that the printed code makes."""
    lines = [line for line in printed.splitlines() if line.startswith("    ")]
    exec(textwrap.dedent("\n".join(lines)), names := {})
    return names["loader"]


@pytest.mark.parametrize(
    ("record", "flags", "expected"),
    [
        ({"a'\n": JPEG}, ["--recipe", "darknet", "--evaluation"], [(4, 3, 256, 256)]),
        ({"photo": JPEG}, ["--transform", "timed_own:crop"], [(4, 3, 9, 9)]),
        ({"photo": JPEG}, ["--transform", "./timed_own.py:Own.make"], [(4, 3, 7, 7)]),
        ({"photo": JPEG}, ["--transform", "timed_own:recipe"], [(4, 3, 9, 9)]),
        ({"input_ids": [1, 2]}, ["--seq-length", 8], [(4, 8)] * 3),
        ({"it's": [1, 2]}, [], [(4, 2)]),
    ],
)
def test_the_printed_code_loads_what_was_timed(cli, monkeypatch, record, flags, expected):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.delitem(sys.modules, "timed_own", raising=False)
    Path("timed_own.py").write_text(
        "import tfbridge, torchvision.transforms as t\n"
        "crop = t.Compose([t.RandomResizedCrop(9), t.ToTensor()])\n"
        "recipe = tfbridge.Images(crop, image_key='photo', label_key=None)\n"
        "class Own:\n"
        "    make = staticmethod(lambda: t.Compose([t.CenterCrop(7), t.ToTensor()]))\n"
    )
    write("f", [record] * 8)
    batch = next(iter(advised(cli("bench", "f", *ONE, *flags))))
    parts = batch.values() if isinstance(batch, dict) else batch
    assert [
        (part.padded() if hasattr(part, "padded") else part).shape for part in parts
    ] == expected


def test_it_never_advises_what_is_so_already(tmp_path):
    def advice(stage, image=JPEG, backend="numba", shuffle="stream"):
        jpegs = sample_jpegs([write(tmp_path / "f", [{"photo": image}] * 3)], "photo")
        return advice_for(stage, Situation(backend, shuffle, True, False, jpegs))

    for stage in STAGES:
        assert advice(stage) and "numba" not in advice(stage) and "stream" not in advice(stage)
    assert "numba" in advice("parse", backend="python")
    assert "stream" in advice("read", shuffle="global")
    assert "optimize`" in advice("decode") and "--short-side" not in advice("decode")
    large = advice("decode", encoded(picture(400, 500), restart_marker_blocks=2))
    assert "optimize`" not in large and "--short-side" in large
    for image in (
        encoded(picture(40, 50), restart_marker_blocks=2),
        encoded(picture(400, 500), "PNG"),
    ):
        assert "optimize" not in advice("decode", image)


def test_the_advice_runs_and_the_charts_show_the_results(cli):
    write("f", [{"photo": JPEG}] * 9)
    printed = cli("bench", "f", *ONE, "--chart", "new/chart.svg")
    assert [batch[0].shape for batch in advised(printed)] == [(n, 3, 224, 224) for n in (4, 4, 1)]
    assert "step 3 of 3: Trying numba, workers 0, threads 1" in printed
    texts = [node.text for node in ElementTree.parse("new/chart.svg").iter()]
    assert {*STAGES, "numba, workers 0, threads 1"} <= set(texts)
    cli("bench", "f", *ONE, "--chart", "chart.png")
    with Image.open("chart.png") as chart:
        assert (0x0B, 0x6B, 0xCB) in [
            colour for _, colour in chart.convert("RGB").getcolors(1 << 16)
        ]


def test_the_settings_tried():
    assert settings_to_try(6, ["numba", "python"], (), ()) == [
        *(("numba", 0, threads) for threads in (1, 2, 4, 6)),
        *(("numba", *pair) for pair in ((1, 6), (2, 3), (4, 1), (6, 1))),
        ("python", 0, 6),
        ("python", 6, 1),
    ]
    assert len(settings_to_try(6, ["numba", "python"], [0, 3], [1, 5])) == 8


def test_workers_are_advised_only_for_a_clear_gain():
    alone, with_workers, failed = (Setting("numba", workers, 1) for workers in (0, 2, 4))
    for rate, expected in (105, alone), (120, with_workers):
        outcomes = {alone: Outcome([100]), with_workers: Outcome([1, rate, 900])}
        assert choose_setting({failed: Outcome([], "killed"), **outcomes}) == expected


def test_a_setting_whose_workers_fail_is_reported_and_the_rest_go_on(cli, monkeypatch):
    def rate(dataset, workers, *_):
        if workers:
            raise RuntimeError("unable to allocate shared memory")
        return 5.0

    monkeypatch.setattr(bench_sweep, "_rate", rate)
    write("f", [{"id": 1}] * 9)
    printed = cli("bench", "f", *BRIEF)
    assert "failed: unable to allocate" in printed and "num_workers=0" in printed
    assert "no setting worked" in cli("bench", "f", *BRIEF, "--workers", 2, code=1)


def test_bad_input(cli):
    os.mkdir("in")
    write("in/f", [{"id": 1}] * 9)
    write("empty", [])
    Path("old.svg").write_text("mine")
    for flags, message in [
        (["--chart", "in/chart.svg"], "would be read as part of in"),
        (["--chart", "old.svg"], "--overwrite"),
        (["--chart", "chart.pdf"], ".svg or .png"),
        (["--recipe", "resnet"], "no feature does"),
        (["--image-key", "id"], "'id' does not"),
        (["--seconds", "nan"], "positive number"),
        (["--threads", 0], "threads"),
        (["--batch-size", 0], "batch_size"),
    ]:
        assert message in cli("bench", "in", *flags, code=2)
    assert "holds no records" in cli("bench", "empty", code=1)
    damaged = bytearray(Path("in/f").read_bytes())
    damaged[-6] ^= 1
    Path("in/f").write_bytes(damaged)
    assert "record 8" in cli("bench", "in", code=1)


def test_without_matplotlib_a_chart_is_refused_before_any_work(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install 'matplotlib" in cli("bench", "absent", "--chart", "chart.svg", code=2)


def test_labels_stay_text_in_a_chart(tmp_path):
    write_chart([Panel("<b>&", {"$x_1$ and $y$": 1.0}, [])], tmp_path / "chart.svg")
    texts = {node.text for node in ElementTree.parse(tmp_path / "chart.svg").iter()}
    assert {"<b>&", "$x_1$ and $y$"} <= texts
