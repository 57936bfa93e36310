from concurrent.futures import ThreadPoolExecutor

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
