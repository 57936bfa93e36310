import shutil

import pytest
from support import ROOT, run, run_code

from tfbridge.backends.numba.jit import kernel


def test_a_kernel_that_names_a_missing_module_is_refused():
    """Otherwise an edit to a module that has moved would leave a stale kernel in use."""
    with pytest.raises(FileNotFoundError, match="moved_away"):
        kernel("int64(int64)", uses=["backends/numba/primitives/bits", "moved_away"])(
            lambda number: number
        )


def test_kernels_compile_from_a_zip_archive(tmp_path):
    """Spark ships Python packages to its workers in that form."""
    archive = shutil.make_archive(tmp_path / "code", "zip", ROOT, "tfbridge")
    code = """
        import sys
        sys.path.insert(0, sys.argv[1])
        from tfbridge.backends.numba import jit
        uses = ["backends/numba/primitives/bits", "images/philox"]
        double = jit.kernel("int64(int64)", uses=uses)(lambda n: 2 * n)
        print(jit.__file__.startswith(sys.argv[1]), double(21))
    """
    assert run_code(code, archive).stdout == "True 42\n"


def test_each_processor_has_cache_files_of_its_own(tmp_path):
    (tmp_path / "user_kernel.py").write_text(
        "from tfbridge.backends.numba.jit import kernel\n"
        "@kernel('int64(int64)')\n"
        "def double(number):\n"
        "    return 2 * number\n"
    )
    for processor in {}, {"NUMBA_CPU_NAME": "generic"}:
        run(
            tmp_path / "user_kernel.py",
            env={"NUMBA_CACHE_DIR": str(tmp_path / "kernels"), **processor},
        )
    names = [path.name for path in (tmp_path / "kernels").rglob("*double*.nbi")]
    assert sorted("generic" in name for name in names) == [False, True]


@pytest.mark.slow
def test_the_kernels_give_the_same_pixels_on_a_processor_without_avx2(tmp_path):
    code = """if True:
        import io, numpy as np
        from PIL import Image
        from tfbridge.images.codecs.jpeg_kernels import decoder
        file = io.BytesIO()
        noise = np.random.default_rng(0).integers(0, 256, (40, 56, 3), np.uint8)
        Image.fromarray(noise).save(file, "JPEG")
        jpeg = np.frombuffer(file.getvalue(), np.uint8)
        pixels = decoder.decode_area(jpeg, np.array([0, 0, 40, 56]), False, decoder.memory())
        rgba = pixels[: 40 * 56].view(np.uint8).reshape(40, 56, 4)
        print(np.array_equal(rgba[..., :3], Image.open(file)))
    """
    settings = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_CPU_NAME": "generic"}
    assert run_code(code, env=settings).stdout == "True\n"
