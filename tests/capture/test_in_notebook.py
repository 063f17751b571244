"""The recorder in real kernels: through aborts and restarts, and beside other kernels."""

import signal
from pathlib import Path

import pytest

from tests.kernel import LOAD, KernelDied

pytestmark = pytest.mark.usefixtures("needs_gpu")

SETUP = """
import ctypes, os, torch
import torch.nn.functional as F
table = torch.zeros(3, 2, device="cuda")
ids = torch.tensor([[0, 1], [2, 7]], device="cuda")
F.embedding(ids[0], table).sum().item()
"""
# Freeing a tensor that another stream has used is one way for the failure to end the process.
ABORT = """
shared = torch.zeros(9, device="cuda")
shared.record_stream(torch.cuda.Stream())
try:
    F.embedding(ids, table).sum().item()
finally:
    del shared
    os.abort()
"""
PINNED_LOOP = """
labels = torch.arange(64) // 20
data = torch.utils.data.TensorDataset(torch.zeros(64, 3), labels)
for scores, target in torch.utils.data.DataLoader(data, 4, pin_memory=True, num_workers=1):
    loss = F.cross_entropy(scores.cuda(non_blocking=True), target.cuda(non_blocking=True))
    loss.item()
"""


def rings(pid):
    return list(Path("/dev/shm").glob(f"cudadoc-*-{pid}-*"))


def test_an_abort_is_reported_once_by_the_next_kernel_and_a_live_one_is_left_alone(start_notebook, tmp_path):
    first, second = (start_notebook(JPY_SESSION_NAME="same.ipynb", CUDADOC_HOME=tmp_path) for _ in range(2))
    first.ok(LOAD, SETUP)
    pid = first.value("os.getpid()")
    first.ok("gate = lambda: (print('failed', flush=True), __import__('signal').pause())")
    first.ok("import signal; signal.signal(signal.SIGINT, signal.default_int_handler)")
    waiting = first.send(ABORT.replace("    del shared", "    try: gate()\n    except KeyboardInterrupt: del shared"))
    first.until(lambda result: "failed\n" in result.text.replace("` failed", ""))
    assert not second.ok(LOAD).reports  # the first kernel's ring holds a failure, but that kernel is alive
    assert len(rings(pid)) == 1

    first.manager.signal_kernel(signal.SIGINT)
    with pytest.raises(KernelDied):
        first.wait(waiting)
    first.restart()
    (report, *_) = first.ok(LOAD).reports
    finding = report["finding"]
    assert report["recovered"] and (finding["bad_values"], finding["bad_positions"]) == ([7], [[1, 1]])
    assert (finding["site"]["code"], finding["site"]["line"]) == ("F.embedding(ids, table).sum().item()", 5)
    assert not rings(pid)
    assert not second.ok("%unload_ext cudadoc", LOAD).reports


@pytest.mark.colab
def test_a_pinned_loop_is_reported_and_restarts_show_nothing_and_leave_nothing(notebook):
    notebook.ok(LOAD, SETUP)
    killed = notebook.value("os.getpid()")
    assert notebook.run(PINNED_LOOP).reports[0]["finding"]["bad_values"] == [3]
    notebook.ok("del scores, target, data; __import__('gc').collect()")
    notebook.restart(now=True)
    assert not notebook.ok(LOAD).reports
    assert not rings(killed)
    notebook.ok(SETUP)
    closed = notebook.value("os.getpid()")
    assert len(rings(closed)) == 1
    notebook.manager.request_shutdown()
    notebook.manager.finish_shutdown(waittime=60)
    assert not rings(closed)


@pytest.mark.colab
@pytest.mark.simulated
def test_refused_registration_no_added_wait_and_an_unseen_kernel(start_notebook):
    notebook = start_notebook(SIMCUDA_REFUSE="cudaHostRegister")
    notebook.ok(LOAD, SETUP)
    assert "CUDA refused to register host memory" in notebook.ok("%cudadoc").text
    notebook.ok("""
simulator, many = ctypes.CDLL(None), torch.arange(15_000, device="cuda") % 3
waits = simulator.simcuda_counter(b"syncs")
for _ in range(400):
    F.embedding(many, table)
assert simulator.simcuda_counter(b"syncs") == waits
""")
    text = b"a.py:1: unknown: block: [0,0,0], thread: [0,0,0] Assertion `index out of bounds: 0 <= x0 < 5` failed.\n"
    result = notebook.run(f"F.embedding(many, table)\nsimulator.simcuda_fail(710, {text})\nF.embedding(ids, table);")
    report = result.reports[0]
    assert report["finding"] is None
    assert (
        "torch.compile" in result.shown and "The last checked call that the GPU reached was embedding" in result.shown
    )
    assert "index out of bounds" in report["error"]["kernel_text"]


def test_on_a_torch_that_cannot_be_hooked_it_says_so_once_and_still_notices(notebook):
    notebook.ok("import torch; del torch._C._dispatch_has_kernel_for_dispatch_key")
    results = [notebook.ok(cell) for cell in (LOAD, SETUP, "%%cudadebug\npass")]
    assert [result.text.count("cannot be intercepted") for result in results] == [1, 0, 0]
    result = notebook.run("F.embedding(ids, table).sum().item()")
    assert "device-side assert" in result.error and result.reports[0]["finding"] is None
