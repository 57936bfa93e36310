"""Fuzz the readers with atheris, and the Numba kernels behind them with bounds checking.

    python fuzz/run.py [TARGET ...] [--seconds N]

An input that fails is saved in tests/fixtures/fuzz, where the test suite runs it from then on.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

ROOT = Path(__file__).parents[1]
KERNEL_FILES = [
    "backends/numba/**/*.py",
    "**/*kernels/*.py",
    "**/*kernel.py",
    "**/kernels.py",
    "images/augment/drawing/*.py",
    "images/imagenet/crop_sampler.py",
    "images/philox.py",
]
FINDINGS = ROOT / "tests" / "fixtures" / "fuzz"
NAMES = "framing", "example", "arrays", "image", "jpeg", "tfds", "pickle"


def fuzz(name: str, seconds: int, scratch: Path) -> None:
    import atheris

    # Numba reads its kernels' bytecode, so those modules stay as they are. Atheris wants each name.
    package = ROOT / "tfbridge"
    files = [path for pattern in KERNEL_FILES for path in package.glob(pattern)]
    excluded = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in files]
    with atheris.instrument_imports(include=["tfbridge"], exclude=excluded):
        from targets import TARGETS

        import tfbridge

    tfbridge.set_limits(image_pixels=1 << 20, record_bytes=1 << 24, decompressed_bytes=1 << 22)
    tfbridge.set_limits(feature_values=1 << 20)
    warnings.simplefilter("ignore")
    (corpus := scratch / name).mkdir()
    for number, seed in enumerate(TARGETS[name].seeds()):
        (corpus / str(number)).write_bytes(seed)
    FINDINGS.mkdir(exist_ok=True)
    flags = f"-max_total_time={seconds}", f"-artifact_prefix={FINDINGS}/{name}-", "-timeout=10"
    flags += ("-keep_seed=1",)  # Seeds that differ only inside a kernel look alike to atheris.
    work = scratch / "work"
    work.mkdir(exist_ok=True)
    atheris.Setup([name, str(corpus), *flags], lambda data: TARGETS[name].run(data, work))
    atheris.Fuzz()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(NAMES))
    parser.add_argument("--seconds", type=int, default=120)
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        return fuzz(options.targets[0], options.seconds, options.inside)
    with tempfile.TemporaryDirectory(prefix="tfbridge-fuzz-") as scratch:
        environment = {**os.environ, "NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": scratch}
        command = [sys.executable, __file__, f"--seconds={options.seconds}", f"--inside={scratch}"]
        failed = [
            name
            for name in options.targets or NAMES
            if subprocess.run([*command, name], env=environment, check=False).returncode
        ]
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
