import ast
import shutil
import zipfile

import pytest
from support import ROOT, numbered, run, run_code

import tfbridge

LAYERS = [
    ["arrays", "errors", "importing", "moved", "version"],
    ["fixed_arguments", "limits", "pickling"],
    ["example", "plan"],
    ["host"],
    ["distributed", "storage"],
    ["records.format"],
    ["sidecars"],
    ["records.sources"],
    ["backends"],
    ["features"],
    ["batches", "tfds"],
    ["pipeline"],  # The core ends here.
    ["images", "text", "writing"],
    ["datasets"],
    ["episodes"],
    ["tools"],
    ["__init__"],
    ["cli"],
    ["__main__"],
]
HEIGHT = {package: height for height, layer in enumerate(LAYERS) for package in layer}


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def layer_of(module):
    """`import tfbridge`, and any public name taken from it, count as the package's `__init__`."""
    inside = f"{module}.".removeprefix("tfbridge.")
    return next((layer for layer in HEIGHT if inside.startswith(f"{layer}.")), "__init__")


def upward_imports(package):
    for path in sorted(package.rglob("*.py")):
        layer = layer_of(".".join(path.relative_to(package).with_suffix("").parts))
        assert layer != "__init__" or path.name == "__init__.py", f"{path} is in no layer"
        for module in imported_modules(path):
            other = layer_of(module) if module.partition(".")[0] == "tfbridge" else layer
            if other != layer and HEIGHT[other] >= HEIGHT[layer]:
                yield f"{path.name} imports {module}"


def test_a_package_imports_only_from_the_layers_below_it():
    assert list(upward_imports(ROOT / "tfbridge")) == []


@pytest.mark.parametrize(
    "line", ["import tfbridge", "from tfbridge import Mix", "from tfbridge.example import wire"]
)
def test_an_upward_import_is_noticed(tmp_path, line):
    (tmp_path / "plan").mkdir()
    (tmp_path / "plan" / "new.py").write_text(f"from tfbridge import errors\n{line}")
    assert len(list(upward_imports(tmp_path))) == 1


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
