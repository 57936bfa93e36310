"""The real clients of each store, against servers on loopback."""

import asyncio
import gzip
import itertools
import json
import os
import random
import subprocess
import sys
import types
from pathlib import Path

import gcsfs.retry
import pytest
import s3fs
from cloud import Cloud, Reply
from support import contents, ids, plain, run_code, shards, stored_ids, write
from torch.utils.data import DataLoader

import tfbridge
from tfbridge import CorruptRecordError, TFBridgeError
from tfbridge.storage import retries

BUCKETS = ["gs", "az", "az in full", "hf"]
WEB = ["plain", "signed", "moved", "weak", "dated"]
SHARDS, RECORDS = 2, 60


@pytest.fixture(autouse=True)
def new_clients(monkeypatch):
    """The same URL leads to another server in each test."""
    monkeypatch.setattr("tfbridge.storage.remote._origins", {})


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_WAIT", 0.001)
    monkeypatch.setattr(
        gcsfs.retry, "asyncio", types.SimpleNamespace(sleep=lambda _: asyncio.sleep(0))
    )
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


def shard(path, first, count=RECORDS):
    rng = random.Random(first)
    return write(path, ({"id": first + n, "x": rng.randbytes(3000)} for n in range(count)))


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    """Has the shards that are in data/."""
    monkeypatch.chdir(tmp_path)
    with Cloud() as cloud:
        for n in range(SHARDS):
            cloud.put(f"d/part-{n}", shard(tmp_path / f"data/part-{n}", n * RECORDS).read_bytes())
        yield cloud


@pytest.fixture
def s3(proxy):
    s3fs.S3FileSystem(skip_instance_cache=True).mkdirs("stores", exist_ok=True)
    return proxy


def remote(cloud, store, *features, **options):
    root, access = cloud.access(store)
    query = "?key=a%2Fb" * (store == "signed")
    paths = f"{root}/d/part-*" if access else [f"{root}/d/part-{n}{query}" for n in range(SHARDS)]
    return shards(paths, *features, storage_options=access, batch_size=10, **options)


def local(**options):
    return shards("data", batch_size=10, **options)


def assert_frugal(dataset, served, sizes, workers, shuffle):
    served.clear()
    found = plain(DataLoader(dataset, None, num_workers=workers, timeout=60 * bool(workers)))
    assert found == plain(local(shuffle=shuffle))
    assert 0 < len(served) <= 1.1 * SHARDS * RECORDS
    assert 1 <= sum(sizes()) / sum(map(len, contents(Path("data")).values())) <= 1.1


EPOCHS = [(0, True), (2, True), (0, "stream"), (2, False)]


@pytest.mark.parametrize(("workers", "shuffle"), EPOCHS)
@pytest.mark.parametrize("store", [*BUCKETS, *WEB, "bare"])
def test_an_epoch_equals_the_local_one_in_a_request_a_read(cloud, store, workers, shuffle):
    dataset = remote(cloud, store, shuffle=shuffle)
    assert_frugal(
        dataset, cloud.served, lambda: (request.size for request in cloud.served), workers, shuffle
    )
    is_read = [request.status == 206 for request in cloud.served]
    # A process is redirected once for each shard, and the Hub's client lists once.
    allowed = {"moved": SHARDS, "hf": SHARDS + 2}.get(store, 0) * max(workers, 1)
    assert is_read.count(False) <= allowed


@pytest.mark.parametrize(("workers", "shuffle"), EPOCHS)
def test_the_same_on_s3(cloud, s3, workers, shuffle):
    s3fs.S3FileSystem(skip_instance_cache=True).put("data/", "stores/d/", recursive=True)
    dataset = shards("s3://stores/d", batch_size=10, shuffle=shuffle)
    assert_frugal(
        dataset, s3.served, lambda: (request[2] for request in s3.served), workers, shuffle
    )
    assert all(method == "GET" and "?" not in path for method, path, _ in s3.served)


@pytest.mark.parametrize("count", [RECORDS, 3, None])
@pytest.mark.parametrize("store", [*BUCKETS, *WEB])
def test_a_replaced_shard_is_an_error_until_the_dataset_is_made_again(cloud, store, count):
    dataset = remote(cloud, store)
    assert ids(dataset) == list(range(120))
    if count is None:
        del cloud.objects["d/part-1"]
    else:
        cloud.put("d/part-1", shard(Path("new"), 1, count).read_bytes())
        assert (len(cloud.objects["d/part-1"].data) == len(cloud.objects["d/part-0"].data)) == (
            count == RECORDS
        )
    with pytest.raises(CorruptRecordError, match=r"part-1 has changed.*Create the dataset again"):
        list(dataset)
    if count:
        assert ids(remote(cloud, store))[RECORDS:] == list(range(1, 1 + count))


@pytest.mark.parametrize("store", [*BUCKETS, *WEB])
def test_no_record_of_a_shard_that_is_replaced_mid_epoch_is_read(cloud, store):
    batches, seen = iter(remote(cloud, store, num_threads=1, read_ahead=1)), []
    seen += ids([next(batches)])
    cloud.put("d/part-0", shard(Path("new"), 60).read_bytes())
    try:
        seen.extend(number for batch in batches for number in ids([batch]))
    except CorruptRecordError:
        assert store != "hf"
    else:
        assert store == "hf"  # Its link leads to the old content.
    assert seen == list(range(len(seen)))


def test_a_server_without_versions_shows_only_another_size(cloud):
    dataset = remote(cloud, "bare")
    cloud.put("d/part-1", cloud.objects["d/part-1"].data + b"more")
    with pytest.raises(CorruptRecordError, match="part-1 has changed"):
        list(dataset)


def test_a_mirror_of_the_hub_that_drops_the_hashes(cloud, monkeypatch):
    def served(handler, name):
        return handler.ranged(cloud.objects[name], {})

    monkeypatch.setattr(cloud.RequestHandlerClass, "hub_resolve", served)
    dataset = remote(cloud, "hf", shuffle=True)
    assert_frugal(
        dataset, cloud.served, lambda: (request.size for request in cloud.served), 0, True
    )
    assert sum("/tree/" in request.path for request in cloud.served) == 1
    cloud.put("d/part-1", cloud.objects["d/part-0"].data)
    with pytest.raises(CorruptRecordError, match="part-1 has changed"):
        list(dataset)


def test_mirrors_with_etags_of_their_own(cloud):
    dataset = remote(cloud, "mirrors", shuffle=True)
    assert plain(dataset) == plain(local(shuffle=True))
    cloud.mirrors = itertools.repeat(7)
    with pytest.raises(CorruptRecordError, match="mirrors answer at this address"):
        list(dataset)


@pytest.mark.parametrize("store", [*BUCKETS, "plain", "google"])
def test_objects_with_a_content_encoding(cloud, store):
    for name, stored in cloud.objects.items():
        cloud.put(name, gzip.compress(stored.data), "gzip" if store != "hf" else None)
    assert plain(remote(cloud, store, shuffle=True)) == plain(local(shuffle=True))


def test_a_content_encoding_on_s3(cloud, s3):
    data = gzip.compress(Path("data/part-0").read_bytes())
    s3fs.S3FileSystem(skip_instance_cache=True).pipe("stores/packed", data, ContentEncoding="gzip")
    assert ids(shards("s3://stores/packed")) == list(range(RECORDS))


@pytest.mark.parametrize("store", BUCKETS)
def test_every_way_of_naming_files(cloud, store):
    (root, access), numbers = cloud.access(store), itertools.count()
    for name in "s/x-00000-of-00002", "s/x-00001-of-00002", "p/day=1/a b", "p/day=2/_0.tfrecord":
        cloud.put(name, write(Path("one"), [{"id": next(numbers)}]).read_bytes())
    cloud.put("p/_SUCCESS", b"")
    cloud.put("p/day=2/empty", b"")
    for name, expected in {
        "s": [0, 1],
        "s/": [0, 1],
        "s/x@2": [0, 1],
        "s/x-00001-of-00002": [1],
        "[s]/x-*": [0, 1],
        "p/*": [2, 3],
        "p/**": [2, 3],
    }.items():
        assert ids(shards(f"{root}/{name}", storage_options=access)) == expected, name
    for name in "s/y*", "nowhere/*", "s/y":
        with pytest.raises(FileNotFoundError, match=f"^{root}/.* matches no"):
            shards(f"{root}/{name}", storage_options=access)


@pytest.mark.parametrize("store", ["gs", "az", "hf", "plain", "moved"])
def test_an_epoch_under_faults(cloud, store):
    dataset = remote(cloud, store, shuffle=True)
    kinds, met = [503, "cut", 429, "drop", 500], []
    faults = itertools.chain.from_iterable([kind, *[None] * 9] for kind in itertools.cycle(kinds))
    cloud.fault = lambda *_: met.append(next(faults)) or met[-1]
    assert plain(dataset) == plain(local(shuffle=True))
    assert set(kinds) <= set(met)


@pytest.mark.parametrize(("store", "tries"), [("gs", 6), ("az", 8), ("hf", 8), ("plain", 8)])
def test_tries_do_not_multiply(cloud, store, tries):
    root, access = cloud.access(store)
    dataset, asked = shards(f"{root}/d/part-0", storage_options=access, batch_size=RECORDS), []
    list(dataset)  # So that any link is known.
    cloud.fault = lambda _, path: None if "/api/" in path else asked.append(path) or 503
    with pytest.raises(OSError, match=r"part-0: .*tried several times"):
        list(dataset)
    assert len(asked) == tries


def test_tries_do_not_multiply_on_s3(cloud, s3):
    s3fs.S3FileSystem(skip_instance_cache=True).put("data/part-0", "stores/one")
    dataset, asked = shards("s3://stores/one", batch_size=RECORDS), []
    s3.fault = lambda *_: asked.append(1) or 503
    with pytest.raises(OSError, match="tried several times"):
        list(dataset)
    assert len(asked) == retries.ATTEMPTS


@pytest.mark.parametrize("headers", [{"Retry-After": "70"}, {"RateLimit": '"api";r=0;t=70'}])
@pytest.mark.parametrize("part", ["/api/datasets/user/repo", "/tree/", "/resolve/"])
def test_the_hub_is_left_alone_for_as_long_as_it_asks(cloud, monkeypatch, part, headers):
    refusals, waits = [Reply(429, headers=headers)], []
    for module in "tfbridge.storage.retries", "huggingface_hub.utils._http":
        monkeypatch.setattr(f"{module}.time", types.SimpleNamespace(sleep=waits.append))
    cloud.fault = lambda _, path: refusals.pop() if refusals and part in path else None
    assert ids(remote(cloud, "hf")) == list(range(120))
    assert list(map(int, waits)) in ([70], [71])


def test_one_listing_of_the_hub_serves_all_of_a_folder(cloud):
    root, access = cloud.access("hf")
    for number in range(40):
        cloud.put(f"s/x-{number:05d}-of-00040", write(Path("one"), [{"id": number}]).read_bytes())
    assert shards(f"{root}/s/x@40", storage_options=access).num_records == 40
    assert sum(request.path.startswith("/api/") for request in cloud.served) <= 4


@pytest.mark.parametrize("store", ["hf", "moved"])
def test_a_link_that_expires_is_asked_for_again(cloud, store):
    dataset, requests = remote(cloud, store, shuffle=True), itertools.count()
    is_link = ("/cdn/", "/web/plain/")
    cloud.fault = lambda _, path: 403 if path.startswith(is_link) and next(requests) == 9 else None
    assert plain(dataset) == plain(local(shuffle=True))
    assert 403 in {request.status for request in cloud.served}


SECRET = {"Authorization": "Bearer hf_secrettoken"}


@pytest.mark.parametrize(
    "options", [None, {"headers": SECRET}, {"client_kwargs": {"headers": SECRET}}]
)
def test_credentials_do_not_follow_a_link_to_another_server(cloud, options):
    root, access = cloud.access("moved" if options else "hf")
    assert len(ids(shards(f"{root}/d/part-0", storage_options=options or access))) == RECORDS
    sent = {
        (request.headers["Host"] in cloud.url, request.headers["Authorization"])
        for request in cloud.served
    }
    assert sent == {(True, SECRET["Authorization"]), (False, None)}


def test_naming_google_objects_lists_nothing(cloud):
    root, access = cloud.access("gs")
    assert (
        shards([f"{root}/d/part-0", f"{root}/d/part-1"], storage_options=access).num_records == 120
    )
    assert not [request for request in cloud.served if request.path.rstrip("/").endswith("/o")]


def test_an_index_that_another_host_replaces_while_it_is_opened(google, monkeypatch):
    tfbridge.build_indexes("gs://bucket/d", "gs://bucket/indexes")
    monkeypatch.setenv("TFBRIDGE_CACHE", "another host")

    def replace(_, path):
        if "/download/" in path and "indexes/part-" in path:
            name = path.partition("/o/")[2]
            google.put(name, google.objects[name].data)

    google.fault = replace
    assert ids(shards("gs://bucket/d", index_dir="gs://bucket/indexes")) == list(range(120))


def test_a_server_that_ignores_ranges(cloud):
    with pytest.raises(OSError, match="ignores Range requests; download"):
        remote(cloud, "whole")


def test_a_chunk_that_is_damaged_in_the_cache_or_on_its_way_there(cloud):
    options = {"shuffle": True, "disk_cache": 10**7, "disk_cache_dir": "kept"}
    dataset, expected = remote(cloud, "plain", **options), plain(local(shuffle=True))
    for chunk in Path("kept").rglob("*.chunk"):
        chunk.write_bytes(bytes(chunk.stat().st_size))
    assert plain(dataset) == expected

    for chunk in Path("kept").rglob("*.chunk"):
        chunk.unlink()
    data = bytearray(cloud.objects["d/part-0"].data)
    data[50_000] ^= 1
    once = [Reply(200, bytes(data))]
    cloud.fault = lambda _, path: once.pop() if once and path.endswith("part-0") else None
    dataset.set_epoch(0)
    assert plain(dataset) == expected and not once
    cloud.served.clear()
    dataset.set_epoch(0)
    assert plain(dataset) == expected and not cloud.served


@pytest.fixture
def google(cloud, monkeypatch):
    """The tools take no storage_options, so fsspec's configuration leads them here."""
    import fsspec.config

    monkeypatch.setitem(fsspec.config.conf, "gs", cloud.access("gs")[1])
    return cloud


def test_the_tools_read_and_write_google_storage(google, cli):
    cli("index", "gs://bucket/d", "--index-dir", "gs://bucket/indexes")
    assert json.loads(cli("verify", "gs://bucket/d", "--json"))["records"] == 120
    flags = "rebalance", "--input-path", "gs://bucket/d", "--output-path", "gs://bucket/out/x"
    cli(*flags, "--num-output-files", 3)
    cli(*flags, "--num-output-files", 2, "--overwrite")
    assert stored_ids("gs://bucket/out") == list(range(120))
    folders = [name.partition("/")[0] for name in sorted(google.objects)]
    assert folders == ["d", "d", "indexes", "indexes", "out", "out"]


def test_a_bucket_that_refuses_writes_says_so_before_the_work(google):
    google.fault = lambda method, _: 403 if method == "POST" else None
    with pytest.raises(TFBridgeError, match="Forbidden"):
        tfbridge.ShardedWriter("gs://bucket/out/x", num_shards=2)
    google.fault = lambda method, _: 403 if method == "DELETE" else None
    with tfbridge.ShardedWriter("gs://bucket/out/x", num_shards=2) as writer:
        writer.write({"id": 7})
    assert stored_ids("gs://bucket/out") == [7]
    with pytest.raises(TFBridgeError, match="cannot be removed"):
        tfbridge.ShardedWriter("gs://bucket/out/x", num_shards=2, overwrite=True)


OVER_GRPC = """
    import json, sys
    import gcsfs, grpc
    from google.cloud.storage_control_v2.services.storage_control import transports
    from support import ids, shards
    from torch.utils.data import DataLoader

    # As it does for Google's own endpoint.
    gcsfs.GCSFileSystem._serves_control_api = lambda self: True
    transports.StorageControlGrpcAsyncIOTransport.create_channel = staticmethod(
        lambda *_, **__: grpc.aio.insecure_channel(f"127.0.0.1:{sys.argv[2]}")
    )
    dataset = shards("gs://bucket/d", storage_options=json.loads(sys.argv[1]), batch_size=10)
    for workers in 0, 2:
        loader = DataLoader(dataset, None, num_workers=workers, timeout=30 * workers)
        print(ids(loader) == list(range(120)), flush=True)
"""


@pytest.mark.parametrize("is_asked_for", [False, True])
def test_google_storage_with_forked_workers(cloud, is_asked_for):
    command = [sys.executable, Path(__file__).with_name("jobs") / "google_layout.py"]
    switch = {"GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "true"} if is_asked_for else {}
    assert "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT" not in os.environ
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            arguments = json.dumps(cloud.access("gs")[1]), server.stdout.readline().strip()
            job = run_code(OVER_GRPC, *arguments, env=switch, check=False)
        finally:
            server.terminate()
        assert ("asked" in server.stdout.read()) == is_asked_for
    assert job.stdout.split() == ["True"] * (2 - is_asked_for), job.stderr
    assert ('multiprocessing_context="spawn"' in job.stderr) == is_asked_for
