import pytest
from bucket import CREDENTIALS, Proxy, s3_server

from tfbridge.storage import retries


@pytest.fixture(scope="module")
def port():
    with s3_server() as port:
        yield port


@pytest.fixture
def proxy(port, monkeypatch):
    """The way to an S3 server, which s3:// takes."""
    for name, value in CREDENTIALS.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(retries, "_FIRST_WAIT", 0.001)
    with Proxy(port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy


@pytest.fixture
def s3(port, proxy):
    """A client that goes straight to that server."""
    import s3fs  # Not above, because `make test-gpu` loads this file without it.

    return s3fs.S3FileSystem(endpoint_url=f"http://127.0.0.1:{port}", use_listings_cache=False)
