import gc
import importlib.util
import multiprocessing
import os
import shutil
from pathlib import Path

import pytest
from check_gpu import holds_cuda_tests
from support import BACKENDS, run

from tfbridge import set_limits

PEERS = Path(__file__).with_name("peers")

# TensorFlow otherwise probes for a cloud host, and gloo picks an interface by the host's name.
os.environ["NO_GCE_CHECK"] = "true"
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
# S3 clients otherwise look for credentials on a cloud host.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# Hugging Face's datasets otherwise counts each load at its own host.
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0")
# albumentations otherwise looks for a newer version of itself.
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
# Idle threads of torch otherwise spin, on the cores that other test processes need.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"

if importlib.util.find_spec("hypothesis"):  # `make test-gpu` does without it.
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=int(os.environ.get("PROPERTY_EXAMPLES", "200")),
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TFBRIDGE_CACHE", str(directory))
    return directory


def pytest_addoption(parser):
    parser.addoption(
        "--without-tensorflow", action="store_true", help="leave out the tests marked tensorflow"
    )


def pytest_ignore_collect(collection_path, config):
    """Those files import TensorFlow, so deselecting their tests would come too late."""
    if collection_path == PEERS and config.getoption("--without-tensorflow"):
        return True
    return None


def pytest_sessionstart(session):
    """With an empty cache, the reference would stand in for the kernels that tests are about."""
    if not hasattr(session.config, "workerinput"):
        run("-m", "tfbridge", "compile", timeout=1200)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--without-tensorflow"):
        left_out = [item for item in items if item.get_closest_marker("tensorflow")]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if not item.get_closest_marker("tensorflow")]


def pytest_itemcollected(item):
    if PEERS in item.path.parents:
        item.add_marker(pytest.mark.tensorflow)
    if item.get_closest_marker("cuda"):
        import torch

        item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"))


def pytest_collection_finish(session):
    # Otherwise every full collection walks all the objects of torch and TensorFlow.
    gc.collect()
    gc.freeze()
    files = {item.path for item in session.items if item.get_closest_marker("cuda")}
    if missed := sorted(str(path) for path in files if not holds_cuda_tests(path)):
        raise pytest.UsageError(
            f"`make test-gpu` would miss the CUDA tests in {', '.join(missed)}. Use "
            "pytest.mark.cuda there, or add their fixture to CUDA_FIXTURES in tests/check_gpu.py."
        )


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def limits():
    """`set_limits`, for one test."""
    before = set_limits()
    yield set_limits
    set_limits(**before)


@pytest.fixture(scope="session")
def shared_data():
    default = Path(__file__).parents[2] / "shared" / "data"
    directory = Path(os.environ.get("TFBRIDGE_TEST_DATA", default))
    if not directory.is_dir():
        pytest.skip("the third-party test data is absent; TFBRIDGE_TEST_DATA names its directory")
    return directory


@pytest.fixture
def forking():
    """For transforms that cannot be pickled. From Python 3.14, forking is not the default."""
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


@pytest.fixture
def jpegtran():
    if not (os.environ.get("TFBRIDGE_JPEGTRAN") or shutil.which("jpegtran")):
        pytest.skip("jpegtran is not installed")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.cuda)])
def gpu(request, monkeypatch):
    """Makes "cuda" usable. It is a `SimulatedGpu`, or None where the GPU is real."""
    from simulated_gpu import SimulatedGpu

    return SimulatedGpu(monkeypatch) if request.param == "simulated" else None


@pytest.fixture
def slow_down(monkeypatch):
    """Makes each call of a function seem, to the counters of its own thread, to take longer."""
    import threading
    import time

    from tfbridge.host import counters
    from tfbridge.pipeline import record_source, waiting

    this_thread = threading.local()

    def pass_time(seconds):
        this_thread.delay = getattr(this_thread, "delay", 0) + seconds

    def patch(owner, name, seconds):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: (pass_time(seconds), real(*given))[1])

    for module in counters, record_source, waiting:
        monkeypatch.setattr(
            module, "perf_counter", lambda: time.perf_counter() + getattr(this_thread, "delay", 0)
        )
    patch.pass_time = pass_time
    return patch


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in `tmp_path`, checks its exit code, and returns what it printed."""
    from tfbridge.cli.main import main

    monkeypatch.chdir(tmp_path)

    def command(*arguments, code=0):
        assert main(list(map(str, arguments))) == code, capsys.readouterr()
        printed = capsys.readouterr()
        return printed.out + printed.err

    return command


@pytest.fixture(params=["python", "numba"])
def tool_backend(request, monkeypatch):
    """The tools choose by the input's size. This makes them use one backend, in small blocks."""
    from tfbridge.backends import selection
    from tfbridge.tools import blocks
    from tfbridge.tools.convert import json_tables
    from tfbridge.tools.inputs import parquet
    from tfbridge.tools.windows import windows

    monkeypatch.setattr(selection, "_SMALL_JOB", 0 if request.param == "numba" else 2**62)
    monkeypatch.setattr(blocks, "_BLOCK_BYTES", 100)
    monkeypatch.setattr(parquet, "_MAX_ROWS", 3)
    monkeypatch.setattr(json_tables, "_GROWTH", 1)
    monkeypatch.setattr(windows, "_TOKENS_AT_ONCE", 300)
