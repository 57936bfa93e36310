import re
import sys
from pathlib import Path
from unittest import mock

import pytest
from apache_beam.io.localfilesystem import LocalFileSystem
from apache_beam.options.pipeline_options import GoogleCloudOptions, PipelineOptions, SetupOptions
from apache_beam.runners.dataflow.dataflow_runner import DataflowPipelineResult
from support import contents, numbered, run, stored_ids, write

import tfbridge
from tfbridge import read_records
from tfbridge.tools.rebalance import on_beam

DIRECT = ["rebalance", "--runner", "DirectRunner", "--num_output_files", 5]
TWO_PROCESSES = [
    "--beam-option=--direct_running_mode=multi_processing",
    "--beam-option=--direct_num_workers=2",
]


def test_records_on_two_processes(cli):
    numbered(Path("in"), 700, 0, 31)
    write(Path("in/plain.gz"), [b"", b"\xff" * (2 << 20)])
    write(Path("in/packed"), [b"no Example"], "gzip")
    flags = "--input_path", "in/*", "--output_path", "out/x"
    finished = run("-m", "tfbridge", *DIRECT, *flags, *TWO_PROCESSES)
    assert "Wrote 734 records" in finished.stdout
    assert list(contents(Path("out"))) == [f"x-0000{n}-of-00005tfrecord" for n in range(5)]
    assert sorted(read_records("out")) == sorted(read_records("in"))
    sizes = [len(list(read_records(f"out/{name}"))) for name in contents(Path("out"))]
    assert sizes == [147, 147, 147, 147, 146]


def test_csv_gives_the_shards_of_the_local_run(cli):
    Path("a.csv").write_text('n;text\n1;"two\nlines"\n2;b\n', "utf-16")
    Path("b.csv").write_text("n;text\nn;text\n3;c")
    flags = "--input_path", "*.csv", "--filetype", "csv", "--suffix", ".gz"
    assert "Pass --header" in cli(*DIRECT, *flags, "--output_path", "beam/x", code=1)
    assert "Left out 1 row(s)" in cli(*DIRECT, *flags, "--header", "--output_path", "beam/x")
    cli("rebalance", *flags, "--header", "--output_path", "local/x", "--num_output_files", 5)
    assert contents(Path("beam")) == contents(Path("local"))


def test_quoting_is_detected_and_compared_on_the_workers(cli):
    Path("a.tsv").write_text('"We left\t1\nIt rained.\t2\n"So\t3\n')
    Path("b.tsv").write_text('"two\nlines"\t4\n')
    flags = *DIRECT, "--filetype", "csv", "--no-header", "--overwrite", "--output_path", "beam/x"
    assert "Wrote 3 records" in cli(*flags, "--input_path", "a.tsv")
    assert "--quoting none" in cli(*flags, "--input_path", "*.tsv", code=1)
    assert "Wrote 5 records" in cli(*flags, "--input_path", "*.tsv", "--quoting", "none")


@pytest.mark.parametrize("mode", [[], TWO_PROCESSES])
def test_a_failed_job_says_why_and_leaves_the_old_set(cli, mode):
    path = numbered(Path("in"), 9) / "part-0"
    flags = "--input_path", "in", "--output_path", "out/x", "--overwrite"
    cli("rebalance", *flags, "--num_output_files", 2)
    before = contents(Path("out"))
    path.write_bytes(path.read_bytes()[:-2])
    failed = run("-m", "tfbridge", *DIRECT, *flags, *mode, check=False)
    assert failed.returncode == 1
    assert re.search(r"^tfbridge: error: \S*part-0: record 8 .*truncated", failed.stderr, re.M)
    assert mode or "Traceback" not in failed.stderr
    assert contents(Path("out")) == before


class Bucket(LocalFileSystem):
    """bucket://name/key is the local path bucket:/name/key, so URLs need no server."""

    @classmethod
    def scheme(cls):
        return "bucket"


def test_urls_go_through_beams_file_systems(cli):
    numbered(Path("bucket:/in"), 7, 5)
    write(Path("bucket:/in/part-0.spec"), [{"id": 99}])
    flags = "--input_path", "bucket://in/*", "--output_path", "bucket://out/x"
    cli(*DIRECT, *flags)
    assert "--overwrite" in cli(*DIRECT, *flags, code=2)
    cli(*DIRECT, *flags, "--num_output_files", 2, "--overwrite")
    assert list(contents(Path("bucket:/out"))) == [f"x-0000{n}-of-00002tfrecord" for n in range(2)]
    assert sorted(stored_ids("bucket:/out")) == list(range(12))
    assert "matched by the input" in cli(*DIRECT, *flags, "--output_path", "bucket://in/x", code=2)


def test_dataflow_gets_the_originals_options(cli, monkeypatch):
    seen = []

    def stop(options):
        seen.append(options)
        raise RuntimeError("not started")

    monkeypatch.setattr(on_beam, "_match", lambda pattern: ["gs://b/in"] * (pattern == "gs://b/i*"))
    monkeypatch.setattr(on_beam.beam, "Pipeline", stop)
    flags = ["--runner", "DataflowRunner", "--input_path", "gs://b/i*", "--output_path", "gs://b/o"]
    assert "needs --project, --region" in cli("rebalance", *flags, code=2)
    flags += ["--project", "p", "--region", "r", "--beam-option=--max_num_workers=3"]
    assert "not started" in cli("rebalance", *flags, code=1)

    (options,) = seen
    assert isinstance(options, PipelineOptions)
    cloud = options.view_as(GoogleCloudOptions)
    assert (cloud.project, cloud.region) == ("p", "r")
    assert (cloud.temp_location, cloud.staging_location) == ("gs://b/o/tmp", "gs://b/o/tmp/staging")
    assert re.fullmatch(r"shard-rebalancer-\d{6}-\d{6}", cloud.job_name)
    assert options.view_as(SetupOptions).extra_packages[0].endswith(".whl")
    every = options.get_all_options()
    assert (every["runner"], every["max_num_workers"]) == ("DataflowRunner", 3)


@pytest.mark.parametrize("is_accepted", [True, False])
def test_ctrl_c_cancels_a_dataflow_job(monkeypatch, is_accepted, recwarn):
    """Beam's own result object, on a stand-in for the service."""
    service = mock.Mock(**{"modify_job_state.return_value": is_accepted})
    runner = mock.Mock(dataflow_client=service)
    job = DataflowPipelineResult(mock.Mock(id="job-7"), runner, PipelineOptions([]))
    monkeypatch.setattr(job, "_update_job", lambda: None)
    monkeypatch.setattr(job, "_get_job_state", lambda: "RUNNING")
    monkeypatch.setattr(job, "wait_until_finish", mock.Mock(side_effect=KeyboardInterrupt))
    monkeypatch.setattr(on_beam.beam.Pipeline, "run", lambda _: job)
    monkeypatch.setattr(on_beam, "_match", lambda pattern: ["gs://b/in"] * (pattern == "gs://b/i*"))
    with pytest.raises(KeyboardInterrupt):
        tfbridge.rebalance("gs://b/i*", "gs://b/o", 2, runner="DirectRunner")
    service.modify_job_state.assert_called_once_with("job-7", "JOB_STATE_CANCELLED")
    warned = [str(warning.message) for warning in recwarn]
    assert any("job-7 is still running" in message for message in warned) != is_accepted


def test_the_workers_wheel_installs_and_needs_no_more_than_beam_has(tmp_path, monkeypatch):
    wheel = on_beam.worker_wheel(tmp_path)
    run("-m", "pip", "install", "--no-index", "--no-deps", "--target", tmp_path / "site", wheel)
    code = (
        "import sys; sys.modules.update(dict.fromkeys(sys.argv[1:]))\n"
        "import tfbridge.tools.rebalance.beam_steps as steps; print(steps.__file__)"
    )
    absent = ["torch", "numba", "PIL", "simplejpeg", "platformdirs", "tqdm"]
    monkeypatch.chdir(tmp_path / "site")
    assert str(tmp_path / "site") in run("-c", code, *absent).stdout


def test_without_beam_the_error_names_the_install(cli, monkeypatch):
    import tfbridge.tools.rebalance

    monkeypatch.setitem(sys.modules, "apache_beam", None)
    monkeypatch.delitem(sys.modules, "tfbridge.tools.rebalance.on_beam")
    monkeypatch.delattr(tfbridge.tools.rebalance, "on_beam")
    assert "pip install" in cli(*DIRECT, "--input_path", "a", "--output_path", "b", code=2)
