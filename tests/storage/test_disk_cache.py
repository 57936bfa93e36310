import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tfbridge.storage.disk_cache import DiskCache

SIZE, WRITERS = 100_000, 6


def fetch(cache, number):
    mark = bytes([number])
    return cache.read(mark, SIZE, lambda start, end: mark * (end - start), SIZE - 2, SIZE)


def test_downloads_that_end_during_an_eviction_stay_within_the_limit(tmp_path):
    with ThreadPoolExecutor(WRITERS) as pool:
        for attempt in range(200):  # The two meet in about one attempt of seven.
            cache = DiskCache(tmp_path / str(attempt), int(2.5 * SIZE))
            found = list(pool.map(fetch, [cache] * WRITERS, range(WRITERS)))
            assert found == [bytes([number] * 2) for number in range(WRITERS)]
            sizes = [chunk.stat().st_size for chunk in cache.directory.rglob("*.chunk")]
            assert 0 < sum(sizes) <= cache.limit


def flipped(at):
    return lambda kept: kept[:at] + bytes([kept[at] ^ 1]) + kept[at:][1:]


@pytest.mark.parametrize(
    "damage",
    [
        flipped(0),
        flipped(70_000),
        flipped(-1),
        lambda kept: bytes(len(kept)),
        lambda kept: kept[:-1],
    ],
)
def test_a_damaged_chunk_is_downloaded_again_once(tmp_path, damage):
    data, downloads = random.Random(0).randbytes(SIZE), []

    def read(start, end):
        download = lambda *span: downloads.append(span) or data[slice(*span)]  # noqa: E731
        return DiskCache(tmp_path, 10 * SIZE).read(b"file", SIZE, download, start, end)

    read(0, 1)
    (chunk,) = tmp_path.rglob("*.chunk")
    chunk.write_bytes(damage(chunk.read_bytes()))
    for start in [*range(0, SIZE, 9999)] * 2:
        assert read(start, start + 9999) == data[start : start + 9999]
    assert len(downloads) == 2


def test_chunks_without_checksums_count_against_the_limit(tmp_path):
    (tmp_path / "v1").mkdir()
    (tmp_path / "v1/old.chunk").write_bytes(bytes(SIZE))
    fetch(DiskCache(tmp_path, int(1.5 * SIZE)), 0)
    assert [chunk.parent.name for chunk in tmp_path.rglob("*.chunk")] == ["v2"]
