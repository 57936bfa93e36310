"""Each use of another library's private parts, against that library. A failure means it changed.

accelerate's and Trainer's are in tests/integration/test_accelerate.py and test_trainer.py. Those of
process groups are in tests/distributed/test_agreement.py, and those of v2 steps in
tests/images/augment/test_image_habits.py.
"""

import ast
import multiprocessing
import re

import fsspec
import numpy as np
import pytest
import torch
from support import ROOT, run, run_code
from torch.utils.data import DataLoader, IterableDataset, default_collate

from tfbridge.host import upstream


def test_no_other_module_imports_a_private_name():
    for path in (ROOT / "tfbridge").rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text())) if path.name != "upstream.py" else ()
        for node in nodes:
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                assert not re.search(r"[ .]_[a-zA-Z]|unsafe", ast.unparse(node)), path


def test_workers_end_though_their_iterator_is_kept():
    before = set(multiprocessing.active_children())
    batches = iter(DataLoader(range(100), num_workers=2))
    assert len(set(multiprocessing.active_children()) - before) == 2
    upstream.end_workers(batches)
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize("batch_size", [None, 1])
def test_a_dataset_can_tell_that_it_is_being_batched(batch_size):
    class Asking(IterableDataset):
        def __iter__(self):
            yield any(dataset is self for dataset, _ in upstream.datasets_being_batched())

    assert bool(next(iter(DataLoader(Asking(), batch_size)))) == (batch_size is not None)


def test_pending_requests_show_how_far_the_loop_has_got():
    loader = DataLoader(range(9), num_workers=2, persistent_workers=True)
    first = upstream.pending_requests(batches := iter(loader))
    assert [min(first), *(min(first, default=None) for _ in batches)] == [*range(9), None]
    assert min(upstream.pending_requests(iter(loader))) == 0 and not first
    upstream.end_workers(batches)


def test_a_dataset_can_see_who_fetches_it():
    class Asking(IterableDataset):
        def __iter__(self):
            yield upstream.items_being_fetched(), upstream.current_fetcher().dataset is self

    assert [part.item() for part in next(iter(DataLoader(Asking(), 5)))] == [5, True]
    assert upstream.starting_iterator() is upstream.current_fetcher() is None


def test_operations_on_a_marked_tensor_give_plain_ones():
    class Marked(torch.Tensor):
        __torch_function__ = upstream.plain_torch_function()

    assert type(torch.ones(1).as_subclass(Marked) + 1) is torch.Tensor


def test_default_collate_consults_the_registry(monkeypatch):
    monkeypatch.setitem(upstream.collation_registry(), complex, lambda batch, **_: sum(batch))
    assert default_collate([1j, 2j]) == 3j


def test_numba_leaves_reference_counts_out_of_helpers():
    import numba

    numba.njit(lambda: np.empty(1))()
    with pytest.raises(Exception, match="NRT required but not enabled"):
        numba.njit(**upstream.NUMBA_WITHOUT_REFERENCE_COUNTS)(lambda: np.empty(1))()


@pytest.mark.slow
@pytest.mark.tensorflow
def test_tensorflow_runs_from_its_first_operation():
    code = """
        import tensorflow as tf
        from tfbridge.host.upstream import is_tensorflow_running
        tf.config.list_physical_devices()
        print(is_tensorflow_running(), int(tf.constant(1) + 1), is_tensorflow_running())
    """
    assert run_code(code).stdout == "False 2 True\n"


def test_the_transform_of_a_classifiers_weights_is_of_the_named_class():
    from torchvision.models import ResNet18_Weights

    preset = type(ResNet18_Weights.DEFAULT.transforms())
    assert (preset.__name__, preset.__module__) == upstream.WEIGHTS_TRANSFORM


@pytest.mark.parametrize("kind", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_modules_hooks_are_seen(kind):
    module = torch.nn.Identity().eval()
    assert not upstream.is_altered(module)
    getattr(module, kind)(print)
    assert upstream.is_altered(module)


def test_a_url_is_spelled_as_in_listings():
    system = fsspec.filesystem("memory")
    system.pipe_file("memory://upstream/a", b"")
    assert system.glob("memory://upstream/*") == [
        upstream.path_within(system, "memory://upstream/a")
    ]


def test_an_array_made_while_a_process_is_being_spawned_is_shared(tmp_path):
    script = """
import ctypes, multiprocessing, sys
from multiprocessing.sharedctypes import RawArray
from tfbridge.host import upstream

class Late:
    def __getstate__(self):
        self.array = RawArray(ctypes.c_int16, 7)
        return vars(self)

def fill(late):
    late.array[0] = 5

if __name__ == "__main__":
    upstream.allow_sharing(ctypes.c_int16 * 7)
    child = multiprocessing.get_context("spawn").Process(target=fill, args=[late := Late()])
    child.start()
    child.join()
    print(late.array[0])
"""
    (tmp_path / "script.py").write_text(script)
    assert run(tmp_path / "script.py").stdout == "5\n"


def test_an_unbatched_map_style_loader_fetches_one_item_at_a_time():
    class Sizes:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return upstream.items_being_fetched()

    assert list(DataLoader(Sizes(), batch_size=None)) == [1, 1, 1]


def test_we_can_tell_that_the_profiler_is_recording():
    assert not upstream.is_profiling()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        assert upstream.is_profiling()
    assert not upstream.is_profiling()


@pytest.mark.parametrize("options", [{}, {"batch_size": 1}, {"collate_fn": bool}])
def test_a_dataset_can_tell_that_nothing_will_touch_its_items(options):
    class Asking(IterableDataset):
        def __iter__(self):
            yield upstream.hands_items_straight_on(self)

    loader = DataLoader(Asking(), **{"batch_size": None, **options})
    assert bool(next(iter(loader))) == (not options)
