import ast
import shutil
import zipfile

import pytest
from support import ROOT, numbered, run, run_code

import tfbridge

LAYERS = [
    ["errors", "limits"],
    ["example", "plan"],
    ["records"],
    ["backends"],
    ["vision", "text", "tfds"],
    ["loading"],
    ["tools"],
    ["cli"],
]
HEIGHT = {package: height for height, layer in enumerate(LAYERS) for package in layer}


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_a_package_imports_only_from_the_layers_below_it():
    for path in (ROOT / "tfbridge").glob("*/**/*.py"):
        own = path.relative_to(ROOT).parts[1]
        for module in imported_modules(path):
            if module.startswith("tfbridge."):
                other = module.split(".")[1]
                assert other == own or HEIGHT[other] < HEIGHT[own], f"{path} imports {module}"


def test_every_public_name_resolves():
    assert [getattr(tfbridge, name).__name__ for name in tfbridge.__all__] == tfbridge.__all__


def test_heavy_libraries_load_only_when_needed(tmp_path):
    code = """
        import sys, tfbridge

        def show():
            print(*sorted({"torch", "numba", "tensorflow", "google.protobuf"} & set(sys.modules)))

        with tfbridge.RecordWriter(sys.argv[1]) as writer:
            writer.write({"id": 1})
        tfbridge.decode_example(next(tfbridge.read_records(sys.argv[1])))
        show()
        list(tfbridge.TFRecordShards(sys.argv[1]))
        show()
    """
    assert run_code(code, tmp_path / "f").stdout == "\nnumba torch\n"


def test_without_numba_there_is_one_warning(tmp_path):
    code = """
        import sys, warnings
        from support import ids, shards
        sys.modules["numba"] = None
        warnings.simplefilter("always", UserWarning)
        print(ids(shards(sys.argv[1])), ids(shards(sys.argv[1])))
    """
    finished = run_code(code, numbered(tmp_path, 2))
    assert finished.stdout == "[0, 1] [0, 1]\n"
    assert finished.stderr.count("slower python backend") == 1


@pytest.fixture
def source(tmp_path):
    shutil.copytree(ROOT / "tfbridge", tmp_path / "tfbridge")
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


def test_the_wheel_is_pure_typed_and_complete(source):
    run(
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "-w",
        source,
        source,
    )
    (wheel,) = source.glob("tfbridge-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if "dist-info" not in name}
    modules = {path.relative_to(ROOT).as_posix() for path in (ROOT / "tfbridge").rglob("*.py")}
    assert packed == modules | {"tfbridge/py.typed"}
