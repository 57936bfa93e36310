import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# TensorFlow otherwise probes for a cloud host, and gloo picks an interface by the host's name.
os.environ["NO_GCE_CHECK"] = "true"
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"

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


@pytest.fixture(params=["python", "numba"])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def shared_data():
    default = Path(__file__).parents[2] / "shared" / "data"
    directory = Path(os.environ.get("TFBRIDGE_TEST_DATA", default))
    if not directory.is_dir():
        pytest.skip("the third-party test data is absent; TFBRIDGE_TEST_DATA names its directory")
    return directory


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return request.param
