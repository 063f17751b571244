"""The check in C++ lets good calls through, and changes no result and no finding."""

import contextlib
import dataclasses
import threading

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from cudadoc.capture.errors import StoppedCallError
from cudadoc.capture.native import CONSIDER_EVERY, build
from cudadoc.capture.watcher import Watcher
from tests.capture.forks import on_gpu
from tests.capture.native.building import needs_compiler
from tests.capture.test_protection import filling, process_group
from tests.kernel import LOAD_PROTECTED

pytestmark = [pytest.mark.colab, needs_compiler]
natively = on_gpu(CUDADOC_NATIVE="now")
ROWS = 5


@contextlib.contextmanager
def protecting():
    watcher = Watcher("native", protect=True)
    try:
        assert watcher.native.in_use, watcher.native.describe()
        yield watcher
    finally:
        watcher.close()


def _shaped(index):
    return index.long().view(-1, 1).expand(-1, 3)


def _sample(_, index):
    weights = index.float().view(1, -1)
    return torch.multinomial(weights.masked_fill(weights == ROWS, torch.inf).masked_fill(weights == -100, torch.nan), 1)


CALLS = {
    "embedding": lambda table, index: F.embedding(index, table),
    "index_select": lambda table, index: table.t().index_select(-1, index),
    "gather": lambda table, index: table.gather(0, _shaped(index)),
    "scatter_add_": lambda table, index: table.clone().scatter_add_(0, _shaped(index), _shaped(index).float()),
    "index_add": lambda table, index: table.index_add(0, index, _shaped(index).float()),
    "index_fill": lambda table, index: table.index_fill(0, index.long(), 1.0),
    "subscript": lambda table, index: table.t()[:, index],
    "an index on the host": lambda table, index: table[index.cpu()],
    "two indices": lambda table, index: table.t()[index % 3, index],
    "after a mask": lambda table, index: table.t()[None][table[:1] == 0, index],
    "index_put": lambda table, index: table.index_put([index], table[0]),
    "loss": lambda table, index: F.cross_entropy(table[:, 0].repeat(len(index), 1), index.long()),
    "pixels": lambda table, index: F.nll_loss(
        table[:, :1].repeat(1, 1, len(index)), index.long()[None], ignore_index=6
    ),
    "multinomial": _sample,
    "probabilities": lambda table, index: F.binary_cross_entropy(index / (ROWS - 1), torch.ones_like(index).float()),
}


@natively
def test_both_paths_give_the_same_results_and_findings():
    table = torch.nn.Parameter(torch.arange(ROWS * 3.0, device="cuda").view(ROWS, 3), requires_grad=False)

    def outcome(watcher, native, call, index):
        watcher.native.allowed = native
        watcher.begin()
        torch.manual_seed(0)
        in_python = watcher.cost.checks
        call(table, index.remainder(ROWS - 1) + 1)
        assert (watcher.cost.checks == in_python) == native
        try:
            return call(table, index).nan_to_num().tolist()
        except StoppedCallError:
            return dataclasses.asdict(watcher.stops.take().stopped.finding)

    @settings(max_examples=15, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(
        length=st.sampled_from([1, 2, 7, 8193]),
        odd=st.lists(st.sampled_from([0, ROWS - 1, ROWS, 6, -1, -ROWS, -ROWS - 1, -100, 2**32 + 1]), max_size=2),
        dtype=st.sampled_from([torch.int64, torch.int32]),
        stride=st.sampled_from([1, 2]),
    )
    def compare(watcher, name, length, odd, dtype, stride):
        index = torch.arange(length * stride, device="cuda").remainder(ROWS).to(dtype)[::stride]
        for at, value in zip((-1, length // 2), odd, strict=False):
            index[at] = torch.tensor(value).to(dtype)
        with_native, without = (outcome(watcher, native, CALLS[name], index) for native in (True, False))
        assert with_native == without

    with protecting() as watcher:
        for name in CALLS:
            compare(watcher, name)
        torch.cuda.synchronize()


@natively
def test_backward_threads_and_modes():
    class Seen(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator.name())
            return operator(*args, **kwargs or {})

    table, index, seen = torch.ones(ROWS, 3, device="cuda", requires_grad=True), torch.tensor([0, 4]).cuda(), []
    with protecting() as watcher:
        counts = watcher.native.counts
        before = counts.checks, counts.waits
        table.index_select(0, index).sum().backward()
        with Seen(), torch.inference_mode():
            table.index_select(0, index)
        thread = threading.Thread(target=lambda: table[index])
        thread.start()
        thread.join()
        torch.vmap(lambda row: row[index % 3])(table)
        assert (counts.checks - before[0], counts.waits - before[1], watcher.cost.checks) == (5, 5, 0)
        assert seen == ["aten::index_select"]
        loss = table.index_select(0, index).sum()
        index.data[0] = ROWS
        with pytest.raises(RuntimeError, match="cudadoc stopped"):
            loss.backward()
        assert watcher.stops.found.stopped.finding.backward == "IndexSelectBackward0"


@contextlib.contextmanager
def _sync_debug_mode(_):
    torch.cuda.set_sync_debug_mode("error")
    yield
    torch.cuda.set_sync_debug_mode("default")


@contextlib.contextmanager
def _mode(watcher, **switches):
    watcher.switch(**{"record": True, "guard": False} | switches)
    yield
    watcher.switch(record=True, guard=False, protect=True)


@natively
def test_it_steps_aside_wherever_protection_does():
    table, index = torch.ones(ROWS, 3, device="cuda"), torch.tensor([0, 4]).cuda()
    places = [_sync_debug_mode, lambda _: process_group(), lambda _: torch.cuda.graph(torch.cuda.CUDAGraph())]
    places += [lambda watcher: _mode(watcher, guard=True), lambda watcher: _mode(watcher, protect=False)]
    with protecting() as watcher:
        counts = watcher.native.counts
        for place in places:
            with place(watcher):
                before = counts.waits, watcher.cost.checks
                F.embedding(index, table)
                assert (counts.waits, watcher.cost.checks) == (before[0], before[1] + 1), place
            F.embedding(index, table)
            assert (counts.waits, watcher.cost.checks) == (before[0] + 1, before[1] + 1), place
        with pytest.raises(IndexError, match="out of range in self"):
            F.embedding(index.cpu() + 1, table.cpu())
        with process_group(ranks=1):
            F.embedding(index, table)
        with pytest.raises(StoppedCallError):
            table[filling([0], [ROWS])]
        assert counts.waits == before[0] + 2
    F.embedding(index, table)
    assert counts.waits == before[0] + 2


@on_gpu(CUDADOC_NATIVE="")
def test_a_running_loop_takes_it_up_once_it_is_built():
    path, built = build.library_path(), build.library_path().with_name("not built yet.so")
    if not path.exists():
        build.NativeBuild(path, awaited=True).has_ended(wait=True)
    build.library_path = lambda: built
    table, index = torch.ones(ROWS, 3, device="cuda"), torch.tensor([0, 4]).cuda()
    with contextlib.closing(Watcher("native", protect=True)) as watcher:
        assert not watcher.native.in_use
        built = path
        for _ in range(CONSIDER_EVERY + 10):
            assert table[index].shape == (2, 3)
        assert (watcher.cost.checks, watcher.native.counts.checks) == (CONSIDER_EVERY, 10)
        with pytest.raises(StoppedCallError):
            table[index + 1]
        assert watcher.stops.found.stopped.finding.runs == CONSIDER_EVERY + 10


def test_in_a_notebook(needs_gpu, start_notebook):
    notebook = start_notebook(CUDADOC_NATIVE="now")
    loop = "for step in range({}):\n    layer(torch.tensor([step], device='cuda'))"
    notebook.ok(LOAD_PROTECTED, "import torch\nlayer = torch.nn.Embedding(30, 2).cuda()", loop.format(30))
    shown = notebook.ok("%cudadoc").shown
    assert "native path" in shown and "30 checks" in shown and "30 waits" in shown
    result = notebook.run(loop.format(31))
    finding = notebook.report()["finding"]
    assert (finding["bad_values"], finding["runs"], finding["site"]["line"]) == ([30], 30, 2)
    assert result.error.startswith("StoppedCallError") and "cudadoc/capture" not in result.tracebacks[-1]
    assert "turned off" in notebook.ok("%config CudaDoc.native = False", loop.format(30), "%cudadoc").shown
    assert "(90 native)" in notebook.ok("%config CudaDoc.native = True", loop.format(30), "%cudadoc").shown
    assert "(120 native)" in notebook.ok("%reload_ext cudadoc", loop.format(30), "%cudadoc").shown
