"""With an empty Numba cache, the reference serves until another process has compiled."""

import json

import pytest
from support import encoded, image_records, numbered, picture, plain, run, run_code, write
from torch.utils.data import DataLoader
from torchvision import transforms

from tfbridge import ImageNet, Images, IndexedShards, TFRecordShards, Tokens
from tfbridge.backends import compiling
from tfbridge.backends.numba import jit
from tfbridge.backends.python import parser as reference_parser

CROP = transforms.Compose(
    [transforms.RandomResizedCrop(20), transforms.RandAugment(), transforms.ToTensor()]
)


@pytest.fixture
def path(tmp_path):
    records = image_records([encoded(picture(40, 50, number)) for number in range(60)])
    return write(
        tmp_path / "f", [{**record, "input_ids": [n, 0, 7]} for n, record in enumerate(records)]
    )


@pytest.fixture
def cold(monkeypatch):
    """Makes every part seem missing, and its compiler at work until `is_done` is set."""

    class Compiler:
        is_done = False

    def load(part, real=compiling.load):
        if not compiling.may_compile.get():
            raise compiling.NotCompiled
        return real(part)

    monkeypatch.setattr(compiling, "load", load)
    monkeypatch.setattr(compiling, "_compilers", {})
    monkeypatch.setattr(compiling, "_start_compiler", lambda _: False)
    monkeypatch.setattr(compiling, "is_waiting", lambda: not Compiler.is_done)
    return Compiler


@pytest.mark.parametrize(
    "recipe", [ImageNet(train=True, size=20), Images(CROP), Tokens(4, eos_id=0)]
)
@pytest.mark.parametrize("options", [{"batch_size": 4}, {}, {"batch_size": 4, "shuffle": "stream"}])
@pytest.mark.parametrize("taken", [0, 1, 5, 15])
def test_no_item_depends_on_when_compiling_ends(path, cold, monkeypatch, recipe, options, taken):
    options = {"transform": recipe, "shuffle": True, **options}
    expected = plain(list(TFRecordShards(path, backend="numba", **options)))
    items = iter(TFRecordShards(path, **options))
    first = [next(items) for _ in range(taken)]
    cold.is_done = True
    first += [next(items)] if taken < len(expected) else []
    monkeypatch.delattr(reference_parser, "parse")  # From here on, the kernels serve.
    assert plain(first + list(items)) == expected


def test_the_reference_serves_meanwhile_even_by_number(path, cold, monkeypatch):
    dataset = IndexedShards(path, transform=Tokens(4))
    with monkeypatch.context() as patch:
        patch.delattr("tfbridge.backends.numba.parser.parse")
        first = dataset[3]
        assert len(list(TFRecordShards(path, transform=Tokens(4)))) == 60
    cold.is_done = True
    monkeypatch.delattr(reference_parser, "parse")
    assert plain(dataset[3]) == plain(first)


@pytest.mark.parametrize(
    "steps", [[transforms.GaussianBlur(5)], [transforms.PILToTensor(), transforms.ColorJitter(0.5)]]
)
def test_operations_whose_backends_may_differ_wait_for_their_kernels(
    path, cold, monkeypatch, steps
):
    monkeypatch.delattr("tfbridge.images.augment.reference.run", raising=True)
    dataset = TFRecordShards(path, transform=Images(transforms.Compose(steps)))
    assert len(list(DataLoader(dataset, batch_size=None))) == 60


@pytest.mark.slow
def test_a_real_first_run_says_so_in_a_log_and_fills_the_cache(tmp_path):
    code = """
        import sys, time
        from support import ids, shards
        from torch.utils.data import DataLoader
        from tfbridge.backends import compiling

        def show(dataset, workers):
            found = ids(DataLoader(dataset, batch_size=None, num_workers=workers))
            print(found, "tfbridge.backends.numba.parser" in sys.modules)

        show(shards(sys.argv[1]), 1)
        while compiling.is_waiting():
            time.sleep(0.1)
        compiling.may_compile.set(False)
        show(shards(sys.argv[1]), 0)
    """
    options = {"env": {"NUMBA_CACHE_DIR": str(tmp_path / "kernels")}}
    first, second = (run_code(code, numbered(tmp_path, 2), **options) for _ in range(2))
    assert first.stdout == "[0, 1] False\n[0, 1] True\n"
    assert first.stderr.count("compiling its kernels in the background") == 1
    assert second.stdout == "[0, 1] True\n[0, 1] True\n" and "compiling" not in second.stderr


def test_without_a_process_to_compile_in_it_compiles_in_place(path, monkeypatch):
    part = compiling.KernelModule("backends.numba.parser")
    monkeypatch.setattr(compiling, "_compilers", {part: None})
    monkeypatch.setattr("sys.executable", str(path) + "-absent")
    assert compiling.load_if_compiled(part) is compiling.load(part)


def test_ranks_that_wait_compile_a_kernel_once_between_them(tmp_path):
    (tmp_path / "user_kernel.py").write_text(
        "from tfbridge.backends.numba.jit import kernel\n"
        "@kernel('float64(float64[::1])')\n"
        "def spread(values):\n"
        "    return values.std()\n"
    )
    code = """
        import multiprocessing, sys
        import tfbridge.backends.numba.jit
        sys.path.insert(0, sys.argv[1])

        def misses(_):
            barrier.wait()
            from user_kernel import spread
            return sum(spread.stats.cache_hits.values()) == 0

        context = multiprocessing.get_context("fork")
        barrier = context.Barrier(3)
        with context.Pool(3) as pool:
            print(sum(pool.map(misses, range(3), 1)))
    """
    assert run_code(code, tmp_path).stdout == "1\n"


def test_the_command_leaves_nothing_to_compile():
    report = json.loads(run("-m", "tfbridge", "compile", "--json").stdout)
    assert report["directory"] == jit.cache_directory() and report["processor"]
    code = """
        import importlib, pathlib
        import tfbridge
        from tfbridge.backends import compiling
        compiling.may_compile.set(False)
        root = pathlib.Path(tfbridge.__file__).parent
        for path in root.rglob("*.py"):
            if "backends.numba.jit import" in path.read_text():
                name = ".".join(path.relative_to(root).with_suffix("").parts)
                importlib.import_module(f"tfbridge.{name}")
        from tfbridge.images.augment.kernels import running
        print(running.prepare(running._FUNCTIONS).any())
    """
    assert run_code(code).stdout == "True\n"


def test_the_command_says_when_it_has_nowhere_to_write(cli, monkeypatch):
    assert "The kernels for" in cli("compile")
    monkeypatch.setattr(jit, "cache_directory", lambda: None)
    assert "NUMBA_CACHE_DIR" in cli("compile", code=2)


def test_a_host_has_one_compiler(tmp_path, monkeypatch):
    part, spawned = compiling.KernelModule("backends.numba.parser"), []
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(compiling, "_compilers", {part: None})
    monkeypatch.setattr(compiling, "_awaited", set())
    monkeypatch.setattr(compiling, "_PROGRAM", "import time; time.sleep(600)")
    other = compiling._start_compiler([part])  # As another worker's.
    try:
        monkeypatch.setattr(compiling, "_spawn", lambda *arguments: spawned.append(arguments))
        assert compiling.is_waiting() and compiling.load_if_compiled(part) is None
    finally:
        other.kill()
        other.communicate()
    assert not compiling.is_waiting() and compiling.load_if_compiled(part)
    assert not spawned


def test_with_nowhere_to_keep_kernels_it_promises_nothing(monkeypatch, caplog):
    monkeypatch.setattr(compiling, "_logged_notices", set())
    monkeypatch.setattr("numba.config.CACHE_LOCATOR_CLASSES", "", raising=False)
    monkeypatch.setattr("numba.core.caching.CacheImpl._locator_classes", [])
    assert jit.kernel("int64(int64)")(lambda number: number + 1)(1) == 2
    assert "NUMBA_CACHE_DIR" in caplog.text and "Later runs" not in caplog.text
