"""A replay says exactly how it ended, does no harm, and leaves no process behind."""

import re
import time

import ipykernel
import psutil
import pytest

from cudadoc.notebook.stop_requests import CONTROL_MESSAGE
from tests.kernel import LOAD

# A stop that the cell catches leaves no failing step, so the replay has only the top of the cell to start from.
BAD = "with __import__('contextlib').suppress(IndexError): torch.ones(3).cuda()[torch.tensor([3]).cuda()]"
REPLAYING = "import os, time\nreplaying = os.environ.get('CUDA_VISIBLE_DEVICES') == '-1'\n"


def replay_of(notebook, cell):
    assert notebook.run(REPLAYING + cell).reports
    return notebook.report("replay")["replay"]


def is_sleeping(notebook):
    """Whether the progress text says that the replay has reached the cell's third line."""
    return any(
        re.search(r"Replaying on CPU: In .\d+., line 3", str(each.get("value"))) for each in notebook.widgets.values()
    )


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def workers(notebook):
    kernel = psutil.Process(notebook.value("__import__('os').getpid()"))
    return lambda: kernel.children(recursive=True)


@pytest.mark.parametrize(
    ("cell", "state", "detail"),
    [
        (f"assert not replaying, 'other'\n{BAD}", "failed", "line 3: AssertionError: other"),
        (f"if replaying:\n    __import__('ctypes').string_at(0)\n{BAD}", "failed", "SIGSEGV"),
        (f"if replaying:\n    input()\n{BAD}", "failed", "input"),
        (f"if replaying:\n    __import__('subprocess').run(['true'])\n{BAD}", "failed", "replay_allow"),
    ],
    ids=["other error", "crashes", "asks", "starts a program"],
)
def test_each_ending_is_named(guarded, cell, state, detail):
    replay = replay_of(guarded, cell)

    assert replay["state"] == state
    assert detail in replay["detail"]
    assert guarded.report()["finding"]["evidence"] == "guarded"


def test_a_refusal_that_the_cell_survives_is_named_if_nothing_fails(guarded):
    replay = replay_of(guarded, f"if os.system('true') == 0:\n    {BAD}")

    assert (replay["state"], "ran to its end" in replay["detail"]) == ("not_reproduced", True)
    assert replay["approximate"] == ["It went on without `true`, which a replay may not use."]


def test_time_and_memory_limits(guarded):
    guarded.ok("%config CudaDoc.replay_seconds = 1")
    assert replay_of(guarded, f"time.sleep(600 * replaying)\n{BAD}")["state"] == "timed_out"
    assert workers(guarded)() == []

    guarded.ok("%config CudaDoc.replay_seconds = 600\n%config CudaDoc.replay_mb = 100")
    assert "not started: it needs at least 300 MB" in guarded.report("replay")["replay"]["detail"]

    guarded.ok("%config CudaDoc.replay_mb = 700")
    replay = replay_of(guarded, f"hog = b'x' * (10**9 * replaying)\ntime.sleep(600 * replaying)\n{BAD}")
    assert (replay["state"], "allows 700 MB" in replay["detail"]) == ("failed", True)


def test_progress_ticks_from_the_start_and_a_stopped_second_replay_leaves_the_first_result(guarded):
    guarded.run(f"{REPLAYING}time.sleep(600 * os.path.exists('slow'))\n{BAD}")
    first = guarded.report("replay")
    (guarded.folder / "slow").touch()
    request, texts = guarded.send("%cudadoc replay"), set()

    def has_ticked(_):
        texts.update(
            re.findall(r"on CPU: .* \((\d+) s\)", str([each.get("value") for each in guarded.widgets.values()]))
        )
        return {"0", "1"} <= texts or len(texts) > 2

    running = guarded.until(has_ticked).reports[-1]
    guarded.manager.interrupt_kernel()
    guarded.wait(request)
    (guarded.folder / "slow").unlink()

    assert (first["replay"]["state"], running["replay"]["state"]) == ("reproduced", "running")
    assert guarded.report() == first


@pytest.mark.colab
def test_an_interrupt_stops_it(guarded):
    guarded.run(f"{REPLAYING}time.sleep(600 * replaying)\n{BAD}")
    request = guarded.send("%cudadoc replay\nraise AssertionError('the cell went on')")
    guarded.until(lambda _: is_sleeping(guarded))

    guarded.manager.interrupt_kernel()

    result = guarded.wait(request)
    assert result.reports[-1]["replay"]["state"] == "cancelled"
    assert result.error.startswith("KeyboardInterrupt")
    assert workers(guarded)() == []


@pytest.mark.colab
def test_under_jupyter_the_stop_button_works_and_the_worker_dies_with_the_kernel(needs_gpu, start_notebook):
    notebook = start_notebook(JPY_SESSION_NAME="test.ipynb")
    notebook.ok(LOAD, "import torch")
    children = workers(notebook)
    notebook.run(f"{REPLAYING}time.sleep(600 * replaying)\n{BAD}")

    def start():
        notebook.click("Replay on CPU")
        notebook.until(lambda _: is_sleeping(notebook))

    def until_stopped():
        notebook.until(lambda result: any(report["replay"]["state"] == "cancelled" for report in result.reports))
        notebook.until(lambda _: not is_sleeping(notebook))

    start()
    notebook.click("Stop")
    until_stopped()

    start()
    other_cell = notebook.send("print('busy')\nwhile not os.path.exists('go on'):\n    time.sleep(0.05)")
    notebook.until(lambda result: "busy" in result.text)
    notebook.click("Stop")
    if ipykernel.version_info < (7,):  # as the JupyterLab extension does
        notebook.client.control_channel.send(notebook.client.session.msg(CONTROL_MESSAGE))
    until_stopped()
    (notebook.folder / "go on").touch()
    assert notebook.wait(other_cell).error is None

    start()
    started = children()
    started[0].parent().kill()

    for _ in range(600):
        if not [each for each in started if is_alive(each)]:
            return
        time.sleep(0.1)
    pytest.fail("the worker outlived the kernel")


@pytest.mark.colab
def test_files_stay_as_they_are(guarded):
    cell = """
import pathlib, safetensors.torch
mark = torch.tensor([float(replaying)]).cuda()
torch.save(mark, "model.pt")
safetensors.torch.save_file({"mark": mark}, "model.safetensors")
with open("log.txt", "a") as log:
    log.write("step")
!echo again >> shell.txt
if replaying:
    assert torch.load("model.pt").is_cuda and torch.load("model.pt").item() == 1
    assert safetensors.torch.load_file("model.safetensors", device="cuda")["mark"].is_cuda
    os.rename("log.txt", "old.txt")
    os.remove("model.pt")
"""
    guarded.run(REPLAYING + cell + BAD)
    before = {path.name: path.read_bytes() for path in guarded.folder.iterdir()}

    assert guarded.report("replay")["replay"]["state"] == "reproduced"
    assert {path.name: path.read_bytes() for path in guarded.folder.iterdir()} == before
