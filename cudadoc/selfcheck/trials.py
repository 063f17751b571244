"""What the self-check's child processes do. Each trial ruins its process's CUDA context."""

import contextlib
import mmap
import os
from collections.abc import Callable
from typing import Any

import torch
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from .. import last_report, sandbox
from ..capture import context
from ..capture.pages import keep_forever, sweep
from ..capture.watcher import Watcher
from ..report import Finding
from ..support import memory
from . import row

_IMPORTS = "import torch\nimport torch.nn.functional as F\nfrom torch import nn"
_COUNT = 2**17
_BAD_ROW = 654_321
_BAD_INDEX = "index_select", [-1], [[_BAD_ROW]]  # the call, values and positions of the failure in `sudden_death`
_GRAPH = """
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    F.embedding(good, table)
graph.replay()
torch.cuda.synchronize()
"""
PINNED_LOOP = """
labels = torch.arange(4000) % 4
labels[3001] = 4
data = torch.utils.data.TensorDataset(torch.zeros(4000, 4), labels)
for scores, target in torch.utils.data.DataLoader(data, 8, pin_memory=True):
    F.cross_entropy(scores.cuda(non_blocking=True), target.cuda(non_blocking=True))
"""


class Shell:
    """An IPython shell, so that a trial uses cudadoc as a notebook does. The arguments are options of `CudaDoc`."""

    def __init__(self, **options: object) -> None:
        config = Config({"HistoryManager": {"enabled": False}, "CudaDoc": {"auto_replay": False, **options}})
        self._shell = InteractiveShell.instance(config=config, xmode="Plain")
        self.variables: dict[str, Any] = self._shell.user_ns
        self.finding: Finding | None = None  # from the last cell's report
        self.ok(_IMPORTS, "%load_ext cudadoc")

    def run(self, cell: str) -> BaseException | None:
        """Runs a cell, and returns what it raised."""
        earlier = last_report()
        result = self._shell.run_cell(cell, store_history=True)
        report = last_report()
        self.finding = report.finding if report and report is not earlier else None
        error: BaseException | None = result.error_before_exec or result.error_in_exec
        return error

    def ok(self, *cells: str) -> None:
        for cell in cells:
            if error := self.run(cell):
                raise error


def after_an_assert() -> None:
    """Checks how PyTorch and the driver behave after an assert, without cudadoc."""
    names = [torch.cuda.get_device_name(device) for device in range(torch.cuda.device_count())]
    row("torch, CUDA, GPUs", None, f"{torch.__version__}, {torch.version.cuda}, {', '.join(names) or 'none'}")
    row("Memory that cudadoc takes to be available", None, f"{memory.available() / 1e9:.1f} GB")
    row("Containment", None, sandbox.describe())
    if not names:
        return
    values = torch.arange(_COUNT, device="cuda")
    second = torch.ones(1, device="cuda:1") if len(names) > 1 else None
    buffers = {"Pinned": torch.zeros(2, _COUNT, dtype=torch.int64).pin_memory()}
    own = torch.frombuffer(mmap.mmap(-1, 2 * values.nbytes), dtype=torch.int64).view(2, _COUNT)
    keep_forever([own, buffers])
    if refusal := int(torch.cuda.cudart().cudaHostRegister(own.data_ptr(), own.nbytes, 1)):
        row("CUDA registers host memory", None, f"no: error {refusal}")
        error_of(lambda: values + 1)  # the next launch reports that error
    else:
        buffers["Registered"] = own
    weight = torch.zeros(1, requires_grad=True)
    weight.grad, adam, bad = torch.ones(1), torch.optim.Adam([weight]), values[-1:] + 1

    for buffer in buffers.values():
        buffer[0].copy_(values, non_blocking=True)
    with contextlib.suppress(RuntimeError):
        values.gather(0, bad)
        for buffer in buffers.values():
            buffer[1].copy_(values, non_blocking=True)
    error = context.failure()
    row("A bad index kills the context", error is not None and context.is_fatal(error), str(error).partition("\n")[0])
    for kind, (before, behind) in buffers.items():
        right, late = int((before == torch.arange(_COUNT)).sum()), int(behind.count_nonzero())
        row(f"{kind} memory keeps a copy queued before the assert", right == _COUNT, f"{right:,} of {_COUNT:,} values")
        row(f"{kind} memory gets no copy queued behind it", not late, f"{late:,} values")
    # cudadoc expects these to raise, and works either way.
    row("`torch.manual_seed` afterwards", None, error_of(lambda: torch.manual_seed(0)))
    row("`is_current_stream_capturing` afterwards", None, error_of(torch.cuda.is_current_stream_capturing))
    row("An Adam step on CPU afterwards", None, error_of(adam.step))
    row("A second GPU afterwards", None, "there is none" if second is None else error_of(lambda: (second + 1).item()))


def training() -> None:
    """Makes bad calls in a notebook's shell: first with the default options, then with the recorder alone."""
    shell = Shell()
    shell.ok("table, good = torch.ones(10, 4, device='cuda'), torch.tensor([1, 9], device='cuda')")
    shell.run("F.embedding(good + 1, table)")
    _finding("Protection stops a bad token", shell.finding, "embedding", [10], [[1]])
    _works("The GPU still works after that", shell.run("table.sum().item()"))
    _works("A CUDA graph can be captured and replayed", shell.run(_GRAPH))
    shell.run("%%cudadebug\nF.embedding(good.cpu() + 1, table.cpu())")
    _finding("The guard stops it on the CPU too", shell.finding, "embedding", [10], [[1]])

    shell.ok("%config CudaDoc.protect = False", "F.embedding(good, table)")
    _works("The same graph under the recorder", shell.run(_GRAPH))
    shell.run(PINNED_LOOP)
    _finding("The recorder finds a bad label in batch 376", shell.finding, "cross_entropy", [4], [[1]])


def sudden_death(key: str) -> None:
    watcher = Watcher(key)
    with contextlib.suppress(RuntimeError), torch.cuda.stream(torch.cuda.Stream()):
        edges = torch.zeros(1_000_000, dtype=torch.int64, device="cuda")
        edges[_BAD_ROW] = -1
        torch.zeros(5, device="cuda").index_select(0, edges)
    _finding("It finds 1 bad index in a million, on a side stream", _recorded(watcher), *_BAD_INDEX)
    row("The recorder has registered shared memory", None, " ".join(watcher.limitations) or "yes")
    if watcher.limitations:  # there is no file for the next process to find
        watcher.close(exiting=True)
    os._exit(1)


def next_process(key: str) -> None:
    found = sweep(key)
    watcher = Watcher(key)
    weights = torch.ones(2, 5, device="cuda")
    weights[1, 2] = torch.nan
    error_of(lambda: weights.multinomial(1))
    _finding("It finds a NaN probability", _recorded(watcher), "multinomial", ["nan"], [[1, 2]])
    if not watcher.limitations:
        _finding("Its evidence outlives the process", found[1].finding if found else None, *_BAD_INDEX)


def _recorded(watcher: Watcher) -> Finding | None:
    error = context.failure()
    verdict = watcher.verdict(error) if error else None
    return verdict.evidence.finding if verdict and verdict.evidence else None


def _finding(check: str, finding: Finding | None, *expected: object) -> None:
    found = finding and (finding.call, finding.bad_values, finding.bad_positions)
    row(check, found == expected, "{}: {} at {}".format(*found) if found else "no finding")


def _works(check: str, error: BaseException | None) -> None:
    row(check, error is None, "works" if error is None else f"raises {error}".partition("\n")[0])


def error_of(call: Callable[[], object]) -> str:
    try:
        call()
    except RuntimeError as error:
        return "raises " + str(error).partition("\n")[0]
    return "works"
