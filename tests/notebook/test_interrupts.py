"""The finding comes first, and an interrupt at any moment after it costs only the part that was running."""

import random
import signal

import pytest

from cudadoc.support import interrupts
from tests.kernel import LOAD, LOAD_PROTECTED

SET_UP = """
import logging, os, signal, threading, time, torch
table = torch.nn.Embedding(10, 4).cuda()
class Ids(torch.utils.data.Dataset):
    def __init__(self, bad, seconds):
        self.bad, self.seconds, self.pid = bad, seconds, os.getpid()
    def __len__(self):
        return 16
    def __getitem__(self, n):
        time.sleep(self.seconds * (os.getpid() != self.pid))
        return self.bad if n == 11 else 1
def train(bad, seconds=0):
    for ids in torch.utils.data.DataLoader(Ids(bad, seconds), 8):
        table(ids.cuda()).sum().item()
def interrupt_after(seconds):
    timer, events = threading.Timer(seconds, os.killpg, [0, signal.SIGINT]), get_ipython().events
    def cancel(_):  # it follows cudadoc's own callback, so the interrupt never reaches a later request
        events.unregister("post_run_cell", cancel)
        timer.cancel(), timer.join(), time.sleep(0.01)
    events.register("post_run_cell", cancel)
    timer.start()
def logging_hangs():
    (thread := threading.Thread(target=logging.getLogger, args=["a"], daemon=True)).start()
    thread.join(30)
    return thread.is_alive()
"""
INTERRUPTED = "try:\n    train({bad}, {seconds})\nfinally:\n    interrupt_after({delay})"


@pytest.fixture
def protected(living_kernel):
    living_kernel.ok("%reset -f", LOAD_PROTECTED, SET_UP)
    return living_kernel


def trials(seed, count):
    """Each has a bad id of its own, a dataset that is quick or never answers, and a delay of 2 ms to 1.5 s."""
    draw = random.Random(seed)
    for n in range(count):
        yield {"bad": 100 + n, "seconds": draw.choice([0, 600]), "delay": 1.5 * 750 ** -draw.random()}


def fail_with_an_interrupt(notebook, trial):
    notebook.ok(f"table.weight.data.fill_({trial['bad']})")
    result = notebook.run(INTERRUPTED.format(**trial))

    assert result.error, trial
    assert [report["finding"]["bad_values"] for report in result.reports] == [[trial["bad"]]], trial
    assert notebook.report() == result.reports[0], trial
    assert not notebook.value("logging_hangs()"), trial


def restored_weight(notebook):
    notebook.ok("%cudadoc restore --overwrite table")
    return notebook.value("table.weight[0, 0].item()")


@pytest.mark.colab
def test_an_interrupt_at_any_moment_after_a_stop_leaves_the_report_and_the_state(protected):
    for trial in trials(seed=21, count=12):
        fail_with_an_interrupt(protected, trial)
        protected.ok("del table")
        assert restored_weight(protected) == trial["bad"]


def test_an_interrupt_at_any_moment_after_an_assert_leaves_the_report_and_the_state(notebook):
    notebook.ok(LOAD)

    for trial in trials(seed=4, count=3):
        notebook.ok(SET_UP)
        fail_with_an_interrupt(notebook, trial)
        notebook.restart()
        notebook.ok(LOAD)
        assert restored_weight(notebook) == trial["bad"]


@pytest.mark.parametrize("start", ["", "await __import__('asyncio').sleep(0)\n"], ids=["plain", "async"])
@pytest.mark.colab
def test_the_finding_is_shown_before_the_search_and_an_interrupt_costs_only_the_sample(protected, start):
    protected.ok("%config CudaDoc.auto_replay = True")
    quick = protected.run("train(77)")

    caught = start + "try:\n    train(78, 600)\nexcept RuntimeError as error:\n    kept = error"
    request, queued = protected.send(caught, stop_on_error=True), protected.send("ran = True", stop_on_error=True)
    protected.until(lambda result: result.reports)
    protected.manager.interrupt_kernel()
    slow = protected.wait(request)

    first, last = quick.versions[0], quick.versions[-1]
    assert (first["finding"]["bad_values"], first["finding"]["origin"], first["advice"]) == ([77], None, [])
    assert (last["finding"]["origin"]["samples"], len(quick.reports)) == ([11], 1)
    assert last["replay"]["state"] == "not_run"  # the report names the sample, so a replay would add nothing
    assert slow.error.startswith("KeyboardInterrupt") and protected.wait(queued).error.startswith("aborted")
    report = protected.report()
    assert (report["finding"]["bad_values"], report["finding"]["origin"]) == ([78], None)
    assert report["notes"][-1] == "The search for the value's origin was interrupted."
    assert report["finding"]["limit"]["variable"] == "table"


def test_a_deferred_interrupt_reaches_only_attempts_and_is_delivered_at_the_end():
    reached = []

    def work():
        signal.raise_signal(signal.SIGINT)
        reached.append("the rest of the attempt")

    with pytest.raises(KeyboardInterrupt), interrupts.deferred() as deferral:
        signal.raise_signal(signal.SIGINT)
        reached += [deferral.interrupted, deferral.attempt(work), deferral.attempt(lambda: None)]

    assert reached == [True, False, True]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
