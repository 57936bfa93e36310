import gc
import sys

import pytest

from tfbridge.importing import import_without_gc

NAME = "module_that_notes_the_collector"


@pytest.fixture
def module_file(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    path = tmp_path / f"{NAME}.py"
    path.write_text("import gc\nwas_collecting = gc.isenabled()\n")
    yield path
    sys.modules.pop(NAME, None)
    gc.enable()


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_collector_is_paused_and_then_left_as_it_was(module_file, is_enabled):
    if not is_enabled:
        gc.disable()
    assert not import_without_gc(NAME).was_collecting
    assert gc.isenabled() == is_enabled


def test_the_collector_runs_again_after_a_failed_import(module_file):
    module_file.write_text("1 / 0\n")
    with pytest.raises(ZeroDivisionError):
        import_without_gc(NAME)
    assert gc.isenabled()


def test_objects_that_the_program_froze_stay_frozen(module_file):
    gc.freeze()
    try:
        import_without_gc(NAME)
        assert gc.get_freeze_count() > 0
    finally:
        gc.unfreeze()


def test_the_import_leaves_nothing_frozen(module_file):
    gc.unfreeze()
    import_without_gc(NAME)
    assert gc.get_freeze_count() == 0
