"""Against a real S3-protocol server, through a proxy that misbehaves."""

import http.client
import itertools
import json
import pickle
import random
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import s3fs
from corpora import COMPRESSORS, DOCUMENTS, JSON_LINES, as_parquet, save_tokenizer
from packing import numbered_documents, packed, prose, save_bpe, tokens_in, write_documents
from prepared import node, prepare
from robots import FRONT, WRIST, all_ids, columns, rlds, shards_of, stored_image
from support import contents, ids, numbered, plain, run_code, shards, stored_ids, write
from torch.utils.data import DataLoader

import tfbridge
from tfbridge import CorruptRecordError, Loader, TFBridgeError, TFDSDataset
from tfbridge.storage import retries


@pytest.fixture
def upload(s3):
    """Copies a directory to a bucket of this test's own, and gives the bucket's URL."""
    bucket = uuid.uuid4().hex
    s3.mkdir(bucket)

    def copy(directory):
        s3.pipe({f"{bucket}/{k}": v for k, v in contents(directory).items()}, ACL="public-read")
        return f"s3://{bucket}"

    return copy


def bulky(directory, num_shards, count, size, compression=None):
    rng = random.Random(0)
    for shard in range(num_shards):
        records = ({"id": shard * count + n, "x": rng.randbytes(size)} for n in range(count))
        write(directory / f"part-{shard}", records, compression)
    return directory


def downloaded(proxy, part="part-"):
    total = sum(size for _, path, size in proxy.served if part in path and "index" not in path)
    proxy.served.clear()
    return total


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("shuffle", [False, True, "stream"])
@pytest.mark.parametrize("protocol", ["s3", "http"])
def test_an_epoch_under_faults_equals_the_local_one(
    tmp_path, proxy, upload, protocol, shuffle, compression
):
    url = upload(numbered(tmp_path, 9, 0, 14, 7, compression=compression))
    if protocol == "http":
        url = [f"{proxy.url}/{url[5:]}/part-{n}" for n in range(4)]
    faults, met = (
        itertools.cycle([503, None, "cut", None, None, 500, None, "drop", *[None] * 6]),
        [],
    )
    proxy.delay, proxy.fault = 0.002, lambda *_: met.append(next(faults)) or met[-1]
    options = {"shuffle": shuffle, "batch_size": 4, "rank": 1, "world_size": 2}
    remote, local = Loader(shards(url, **options)), Loader(shards(tmp_path, **options))
    assert plain(remote) == plain(local)
    assert remote.state_dict() == local.state_dict()
    assert {503, 500, "cut", "drop"} <= set(met)


@pytest.mark.parametrize("shuffle", [True, "stream"])
def test_a_selection_by_a_column_that_is_downloaded_once(tmp_path, proxy, upload, shuffle):
    url = upload(bulky(tmp_path, 3, 20, 10_000))
    remote, local = (shards(path, shuffle=shuffle, batch_size=4) for path in (url, tmp_path))
    assert remote.column("id").tolist() == list(range(60))
    assert downloaded(proxy) >= 600_000
    mask = shards(url, shuffle=shuffle).column("id") % 3 == 1
    assert downloaded(proxy) < 60_000
    assert plain(remote.select(mask)) == plain(local.select(mask))
    assert sorted(ids(remote.select(mask))) == list(range(1, 60, 3))


@pytest.mark.parametrize("split", [True, False])
def test_a_packed_tfds_dataset_is_streamed_once(tmp_path, proxy, upload, split):
    recipe = tfbridge.Tokens(512, tokenizer=save_bpe(tmp_path / "tokenizer.json"), truncate=True)
    records = [{"text": prose(50_000 if n == 5 else 2000, n)} for n in range(200)]
    splits = {"train": [records[:90], records[90:]]}
    local = prepare(tmp_path / "toy" / "1.0.0", {"text": node("Text", "text")}, splits)
    size = sum(path.stat().st_size for path in local.glob("*.tfrecord*"))
    options = {"transform": recipe, "shuffle": "stream", "shuffle_window": 64, "cache": None}
    remote = TFDSDataset(f"{upload(tmp_path)}/toy/1.0.0", **options).packed(split)
    downloaded(proxy)
    assert plain(remote) == plain(TFDSDataset(local, **options).packed(split))
    assert size <= downloaded(proxy, ".tfrecord") < 1.6 * size


def test_a_shuffled_long_document_is_downloaded_in_parts(tmp_path, proxy, upload):
    documents = numbered_documents([5, 200_000, 5])
    (path,) = write_documents(tmp_path, documents)
    remote = packed(upload(tmp_path), 4096, shuffle=True, batch_size=2, remainder="uneven")
    downloaded(proxy)
    assert sorted(tokens_in(remote)) == list(range(1, 200_011))
    assert downloaded(proxy) < 2 * path.stat().st_size


def test_naming_remote_files(tmp_path, upload):
    for number in range(2):
        write(tmp_path / "set" / f"x-{number:05d}-of-00002", [{"id": number}])
    numbered(tmp_path / "many", *[1] * 11)
    (tmp_path / "many" / "_SUCCESS").touch()
    (tmp_path / "many" / "info.json").write_text("{}")
    url = upload(tmp_path)
    assert stored_ids(f"{url}/many") == stored_ids(f"{url}/m*/part-*") == list(range(11))
    assert stored_ids([f"{url}/set/x@2", tmp_path / "many/part-7", f"{url}/set/"]) == [
        0,
        1,
        7,
        0,
        1,
    ]
    assert ids(shards([f"{url}/many/part-3", tmp_path / "many/part-7"], None)) == [3, 7]
    for name, message in (
        ("set/x@3", "x-00000-of-00003"),
        ("y*", "matches no"),
        ("", "not searched"),
    ):
        with pytest.raises(FileNotFoundError, match=message):
            shards(f"{url}/{name}")


def test_only_transient_errors_are_tried_again(tmp_path, proxy, upload):
    url = f"{proxy.url}/{upload(numbered(tmp_path, 3))[5:]}/part-0"
    dataset = shards(url)
    for status, expected in (403, 1), (503, retries.ATTEMPTS):
        asked = []
        proxy.fault = lambda method, _: (asked.append(1) or status) if method == "GET" else None  # noqa: B023
        with pytest.raises(OSError, match=f"part-0: .*{status}"):
            list(dataset)
        assert len(asked) == expected


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_after_the_parent_has_connected(tmp_path, upload, context):
    options = {"shuffle": "stream", "batch_size": 3, "shuffle_window": 8}
    dataset = shards(upload(numbered(tmp_path, 20, 20)), disk_cache=1 << 20, **options)
    loader = DataLoader(dataset, None, num_workers=2, multiprocessing_context=context, timeout=120)
    assert plain(loader) == plain(shards(tmp_path, **options))


def test_credentials_reach_no_message_state_or_file_name(tmp_path, cache, proxy, s3, upload):
    bucket, secret = upload(numbered(tmp_path, 4))[5:], "hunter2hunter2"
    signed = s3fs.S3FileSystem(endpoint_url=proxy.url).sign(f"{bucket}/part-0") + f"&t={secret}"
    with_user = f"{proxy.url.replace('://', f'://me:{secret}@')}/{bucket}/part-0"
    for url, options in (
        (signed, {}),
        (with_user, {}),
        (f"s3://{bucket}", {"key": "k", "secret": secret}),
    ):
        proxy.fault = lambda *_: None
        loader = Loader(shards(url, batch_size=2, storage_options=options, disk_cache=9999))
        assert ids(loader) == [0, 1, 2, 3]
        shown = [json.dumps(loader.state_dict()), *contents(cache)]
        dataset = shards(url, storage_options=options)
        wrong = shards(url, {"id": tfbridge.VarLen("bytes")}, storage_options=options)
        for fault, action in (
            (None, lambda: list(wrong)),  # noqa: B023
            (403, lambda: list(dataset)),  # noqa: B023
            (403, lambda: shards(url, storage_options=options)),  # noqa: B023
            (404, lambda: shards(url, storage_options=options)),  # noqa: B023
        ):
            proxy.fault = lambda *_, fault=fault: fault
            with pytest.raises(TFBridgeError) as caught:
                action()
            shown += traceback.format_exception(caught.type, caught.value, caught.tb)
        assert not [text for text in shown if secret in text or "Signature" in text]


@pytest.mark.parametrize("shuffle", [False, "stream"])
@pytest.mark.parametrize("new_ids", [range(100, 140), range(3), None])
def test_an_object_that_changes_mid_epoch_is_an_error(tmp_path, s3, upload, shuffle, new_ids):
    url = upload(numbered(tmp_path, 40))
    window = {"shuffle_window": 2} if shuffle else {}
    batches = iter(shards(url, batch_size=1, num_threads=1, shuffle=shuffle, **window))
    seen = ids([next(batches)])
    if new_ids is None:
        s3.rm(f"{url}/part-0")
    else:
        upload(write(tmp_path / "part-0", ({"id": n} for n in new_ids)).parent)
    with pytest.raises(CorruptRecordError, match="part-0 has changed"):
        seen.extend(number for batch in batches for number in ids([batch]))
    assert max(seen) < 40


def test_a_prepared_index_in_the_bucket_spares_every_scan(
    tmp_path, proxy, upload, cli, monkeypatch
):
    url = upload(bulky(tmp_path / "data", 4, 50, 10_000))
    cli("index", url, "--index-dir", f"{url}/indexes")
    monkeypatch.setenv("TFBRIDGE_CACHE", str(tmp_path / "another host"))
    downloaded(proxy)
    dataset = shards(url, index_dir=f"{url}/indexes")
    assert dataset.num_records == 200 and downloaded(proxy) < 40_000
    assert ids(pickle.loads(pickle.dumps(dataset))) == list(range(200))


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_each_of_8_ranks_downloads_about_its_share(tmp_path, proxy, upload, compression):
    url = upload(bulky(tmp_path, 67, 10, 50_000, compression))
    size, seen = sum(map(len, contents(tmp_path).values())), []
    shards(url)
    assert downloaded(proxy) < 1.1 * size
    for rank in range(8):
        seen += ids(shards(url, shuffle="stream", rank=rank, world_size=8, remainder="uneven"))
        assert downloaded(proxy) < 1.3 * size / 8
    assert sorted(seen) == list(range(670))


def test_tfds_lengths_take_the_place_of_an_index(tmp_path, cache, proxy, upload):
    directory = prepare(tmp_path / "toy" / "1.0.0")
    url, options = (
        upload(tmp_path),
        {"split": "train[1:]+test", "shuffle": "stream", "batch_size": 2},
    )
    remote = Loader(TFDSDataset("toy", url, shuffle_window=4, **options))
    first = plain([next(iter(remote))])
    remote.load_state_dict(remote.state_dict())
    found = first + plain(remote)
    assert not list(cache.rglob("*.tfbindex"))
    assert found == plain(TFDSDataset(directory, shuffle_window=4, **options))
    assert len(list(TFDSDataset(f"{url}/toy/1.0.0"))) == 10
    info = directory / "dataset_info.json"
    for count, message in (5, "found more"), (7, "found fewer"):
        info.write_text(info.read_text().replace('"6"', f'"{count}"').replace('"5"', f'"{count}"'))
        with pytest.raises(
            CorruptRecordError, match=f"00001-of-00002: expected {count} .*{message}"
        ):
            list(TFDSDataset("toy", upload(tmp_path), cache=None, **options))


def test_two_jobs_share_one_scan_and_one_disk_cache(tmp_path, cache, proxy, upload):
    url = upload(bulky(tmp_path, 6, 20, 50_000))
    code = """
        import sys
        from support import ids, shards
        dataset = shards(sys.argv[1], shuffle="stream", seed=int(sys.argv[2]), disk_cache=10**7)
        print(sorted(ids(dataset)) == list(range(120)))
    """
    with ThreadPoolExecutor(2) as pool:
        outputs = [job.stdout for job in pool.map(lambda seed: run_code(code, url, seed), range(2))]
    assert outputs == ["True\n"] * 2
    assert downloaded(proxy) < 1.1 * 6 * 20 * 50_000


def test_the_disk_cache_keeps_its_limit_and_survives_damage(tmp_path, upload):
    url, kept = upload(bulky(tmp_path / "data", 6, 4, 25_000)), tmp_path / "kept"
    for _ in range(2):
        assert ids(shards(url, disk_cache=250_000, disk_cache_dir=kept)) == list(range(24))
        chunks = list(kept.rglob("*.chunk"))
        assert 0 < sum(chunk.stat().st_size for chunk in chunks) <= 250_000
        chunks[0].write_bytes(b"cut short")


def test_slow_ways_of_reading_warn(tmp_path, upload):
    url = upload(numbered(tmp_path, 1001))
    with pytest.warns(UserWarning, match='every record is requested by itself.*shuffle="stream"'):
        shards(url, shuffle=True)
    code = """
        import sys
        from support import shards
        from torch.utils.data import DataLoader
        list(DataLoader(shards(sys.argv[1], shuffle="stream", batch_size=500), None, num_workers=2))
    """
    assert "each of the 2 workers downloads all" in run_code(code, url).stderr


def test_damage_in_a_bucket_is_skipped(tmp_path, upload):
    path = numbered(tmp_path, 6) / "part-0"
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    dataset = shards(upload(tmp_path), on_error="skip", remainder="uneven", shuffle="stream")
    assert sorted(ids(dataset)) == [0, 1, 2, 4, 5]


def test_the_tools_read_and_write_buckets(tmp_path, s3, upload, cli):
    numbered(tmp_path / "up" / "in", 7, 5)
    write(tmp_path / "up/train/train.tfrecords", ({"id": n} for n in range(4)))
    (tmp_path / "up/rows.csv").write_text("id,name\n1,a\n2,b\n")
    (tmp_path / "up/ids.bin").write_bytes(bytes(64))
    url = upload(tmp_path / "up")
    assert json.loads(cli("inspect", f"{url}/in", "--json"))["records"] == 12
    assert json.loads(cli("verify", f"{url}/in", "--json"))["damage"] == []
    rebalance = "rebalance", "--input-path", f"{url}/in/*", "--num-output-files"
    cli(*rebalance, 3, "--output-path", f"{url}/out/x")
    assert "--overwrite" in cli(*rebalance, 2, "--output-path", f"{url}/out/x", code=2)
    cli(*rebalance, 2, "--output-path", f"{url}/out/x", "--overwrite")
    assert len(s3.ls(f"{url}/out")) == 2 and stored_ids(f"{url}/out") == list(range(12))
    assert "matched by the input" in cli(*rebalance, 2, "--output-path", f"{url}/in/x", code=2)
    cli("split", "--data-dir", url, "--gpus-per-host", 2)
    assert stored_ids(f"{url}/train/1/train_1.tfrecords") == [2, 3]
    tfbridge.rebalance(f"{url}/rows.csv", f"{url}/csv/x", 2, filetype="csv", header=True)
    assert s3.cat(f"{url}/csv/x-00001-of-00002") == b"id,name\n2,b\n"
    assert (
        tfbridge.write_windows(f"{url}/ids.bin", f"{url}/w", 8, 8, 1, dtype="uint16")["records"]
        == 4
    )
    with tfbridge.ShardedWriter(f"{url}/new/x", num_shards=2) as writer:
        writer.write({"id": 9})
    assert stored_ids(writer.paths) == [9]


def requests(proxy):
    return sum(m == "GET" and "tfrecord" in p and "index" not in p for m, p, _ in proxy.served)


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("shuffle", [False, True, "stream"])
def test_frames_from_a_bucket_equal_local_ones(tmp_path, upload, proxy, shuffle, compression):
    url = upload(rlds(tmp_path, [[4, 1, 0, 37], [3, 5]], compression=compression))
    options = {"windows": {FRONT: [-1, 0]}, "goal": [WRIST], "shuffle": shuffle, "batch_size": 8}
    options.update({"shuffle_window": 12} if shuffle == "stream" else {})
    tfbridge.build_indexes(url, f"{url}/indexes", frames=True)
    opening = 4500  # Each shard is first recognised by its start.
    once = sum(path.stat().st_size + opening for path in shards_of(tmp_path))
    assert downloaded(proxy, "tfrecord") < once
    faults = itertools.cycle([None, None, None, 503, None, None, "cut"])
    proxy.fault = lambda *_: next(faults)
    remote = tfbridge.Frames(url, index_dir=f"{url}/indexes", **options)
    assert plain(list(remote)) == plain(list(tfbridge.Frames(tmp_path, **options)))


def test_neighbouring_images_are_one_request_and_a_stream_makes_few(tmp_path, upload, proxy):
    url, options = upload(rlds(tmp_path, [[160, 160]])), {"features": ["id", FRONT]}
    one = columns("front", keep=lambda steps: steps["id"] == 1100)
    frames = tfbridge.Frames(url, episode=one, windows={"front": range(-3, 1)}, **options)
    proxy.served.clear()
    assert len(list(frames)) == requests(proxy) == 1

    options.update(windows={FRONT: [-1, 0]}, batch_size=8)
    frames = tfbridge.Frames(url, shuffle="stream", shuffle_window=64, **options)
    proxy.served.clear()
    assert sorted(ids(frames)) == all_ids([[160, 160]])
    assert requests(proxy) <= 5 * 8 * 2  # Each of 5 windows has at most 2 stretches of 8 lanes.
    images = sum(len(stored_image(FRONT, n)) for n in all_ids([[160, 160]]))
    assert images < downloaded(proxy, "tfrecord") < 1.5 * images


@pytest.mark.parametrize("protocol", ["s3", "http"])
def test_corpora_and_tables_by_url(cli, upload, proxy, protocol):
    Path("in").mkdir()
    Path("in/a.jsonl.zst").write_bytes(COMPRESSORS["zst"](JSON_LINES.encode()))
    Path("in/b.parquet").write_bytes(as_parquet({"text": DOCUMENTS * 9}, row_group_size=4))
    save_tokenizer("tokenizer.json")
    bucket = upload(Path("in"))
    url = bucket if protocol == "s3" else bucket.replace("s3:/", proxy.url)
    for place, output in ("in", "local"), (url, "remote"):
        inputs = f"{place}/a.jsonl.zst", f"{place}/b.parquet"
        cli("windows", *inputs, output, "--tokenizer", "tokenizer.json")
        cli("convert", *inputs, f"{output}/rows")
    assert contents(Path("remote")) == contents(Path("local"))
    assert len(list(tfbridge.read_records("remote/rows*"))) == 30


def test_a_url_may_name_a_version(tmp_path, s3, upload):
    bucket = upload(numbered(tmp_path, 1))[5:]
    s3.make_bucket_versioned(bucket)
    versions = []
    for count in 2, 3:
        data = (numbered(tmp_path, count) / "part-0").read_bytes()
        versions.append(s3.call_s3("put_object", Bucket=bucket, Key="f", Body=data)["VersionId"])
    for count, version in zip((2, 3), versions):
        url = f"s3://{bucket}/f?versionId={version}"
        assert ids(shards(url)) == stored_ids(url) == list(range(count))


def test_every_request_says_that_the_requester_pays(tmp_path, proxy, upload, monkeypatch):
    url, payers = upload(numbered(tmp_path, 3, 2)), []
    parse_headers = http.client.parse_headers

    def noting(*arguments, **options):
        headers = parse_headers(*arguments, **options)
        if "Authorization" in headers:  # It is a request that has reached the proxy.
            payers.append(headers["x-amz-request-payer"])
        return headers

    monkeypatch.setattr(http.client, "parse_headers", noting)
    options = {"storage_options": {"requester_pays": True}, "index_dir": f"{url}/indexes"}
    for cache in "first", "second":
        monkeypatch.setenv("TFBRIDGE_CACHE", str(tmp_path / cache))
        assert ids(shards(f"{url}/part-*", **options)) == list(range(5))
    assert set(payers) == {"requester"}
