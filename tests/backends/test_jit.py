import pytest

from tfbridge.backends.numba.jit import kernel


def test_a_kernel_that_names_a_missing_module_is_refused():
    """Otherwise an edit to a module that has moved would leave a stale kernel in use."""
    with pytest.raises(FileNotFoundError, match="moved_away"):
        kernel("int64(int64)", uses=["bits", "moved_away"])(lambda number: number)
