"""Run the CUDA tests, then measure images a second by thread count, and what two ResNets lose.

    make test-gpu [PYTHON=python3] [IMAGES=folder/of/jpegs]

It runs this checkout with the packages that this Python has, and installs and downloads nothing.
Options that are not listed here go to `benchmarks/run.py gpu`.
"""

# Only the standard library is imported here, so that whatever else is missing can be named.
from __future__ import annotations

import argparse
import ast
import contextlib
import importlib.util
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = {
    "google_crc32c": "google-crc32c",
    "zlib_ng": "zlib-ng",
    "numba": "numba",
    "numpy": "numpy",
    "PIL": "pillow",
    "platformdirs": "platformdirs",
    "pytest": "pytest",
    "simplejpeg": "simplejpeg",
    "torch": "torch",
    "torchvision": "torchvision",
    "tqdm": "tqdm",
}
SECONDS = 460
TESTS_SHARE = 0.55  # Of the time. The benchmark has the rest, and whatever the tests leave.
# The fixtures of conftest.py that have a case with the `cuda` mark.
CUDA_FIXTURES = {"device", "gpu"}
DESCRIBE_GPU = """
import sys, torch, torchvision
versions = f"torch {torch.__version__}, torchvision {torchvision.__version__}"
if not torch.cuda.is_available():
    advice = "Check nvidia-smi and CUDA_VISIBLE_DEVICES"
    if torch.version.cuda is None:
        advice = "It was built without CUDA: name another Python, as in make test-gpu PYTHON=path"
    sys.exit(f"error: {sys.executable} ({versions}) sees no CUDA device. {advice}.")
print(f"{torch.cuda.get_device_name()}, {versions}")
"""


def holds_cuda_tests(path: Path) -> bool:
    """Return whether a file names the `cuda` mark, or a fixture that has it.

    Other files are not even imported, as many need packages that a GPU machine may lack.
    """
    return any(
        (isinstance(node, ast.Attribute) and ast.unparse(node).endswith("mark.cuda"))
        or (isinstance(node, ast.FunctionDef) and _takes_cuda_fixture(node))
        for node in ast.walk(ast.parse(path.read_bytes()))
    )


def _takes_cuda_fixture(function: ast.FunctionDef) -> bool:
    is_run_by_pytest = function.name.startswith("test") or bool(function.decorator_list)
    parameters = {parameter.arg for parameter in function.args.args}
    return is_run_by_pytest and not CUDA_FIXTURES.isdisjoint(parameters)


def require_packages() -> None:
    if sys.version_info < (3, 9):  # noqa: UP036
        sys.exit("error: this needs Python 3.9 or later. Name one: make test-gpu PYTHON=path")
    missing = [
        package for module, package in PACKAGES.items() if not importlib.util.find_spec(module)
    ]
    if missing:
        command = shlex.join([sys.executable, "-m", "pip", "install", *missing])
        sys.exit(f"error: this Python lacks {', '.join(missing)}. Run:\n    {command}")


def run_python(arguments: list[str], seconds: float) -> str:
    """Run Python on this checkout, and say how it ended. Nothing that it started outlives it."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    settings = {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    process = subprocess.Popen(
        [sys.executable, *arguments], cwd=ROOT, env=os.environ | settings, start_new_session=True
    )
    try:
        return "FAILED" if process.wait(seconds) else "ok"
    except subprocess.TimeoutExpired:
        return f"FAILED: stopped after {seconds:.0f} s"
    finally:
        # Interrupted first, so that pytest reports and the benchmark removes its shards.
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGINT)
            process.wait(5)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--images", type=Path, help="a folder of JPEGs; by default it makes some")
    parser.add_argument("--limit", type=float, default=SECONDS, help="seconds, for everything")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, where the tests skip")
    args, for_benchmark = parser.parse_known_args()
    deadline = time.monotonic() + args.limit

    def seconds_left() -> float:
        return max(deadline - time.monotonic(), 0)

    require_packages()
    if args.images and not args.images.is_dir():
        sys.exit(f"error: {args.images} is not a folder. Name a folder of JPEGs, or drop IMAGES.")
    if args.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    else:
        outcome = run_python(["-c", DESCRIBE_GPU], seconds_left())
        if outcome != "ok":
            sys.exit(f"Finding a GPU: {outcome}")

    test_files = sorted(ROOT.glob("tests/**/test_*.py"))
    files = [str(path) for path in test_files if holds_cuda_tests(path)]
    tests = ["-m", "pytest", "-q", "-m", "cuda", "-p", "no:cacheprovider", *files]
    benchmark = ["benchmarks/run.py", "gpu", "--rounds", "3", "--seconds", "1"]
    if args.images:
        benchmark += ["--images", str(args.images.resolve())]
    if args.rehearse:
        benchmark += ["--device", "cpu"]
    results = {"CUDA tests": run_python(tests, TESTS_SHARE * seconds_left())}
    results["Benchmark"] = run_python([*benchmark, *for_benchmark], seconds_left())
    print()
    if args.rehearse:
        print("This was a rehearsal: nothing ran on a GPU.")
    for name, result in results.items():
        print(f"{name}: {result}")
    if set(results.values()) != {"ok"}:
        sys.exit(1)


if __name__ == "__main__":
    main()
