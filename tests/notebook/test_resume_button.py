"""Without the JupyterLab extension, the kernel itself runs the resume when its button is clicked."""

import pytest

from tests.kernel import LOAD_PROTECTED

pytestmark = pytest.mark.colab

RESUME = "Skip this batch and go on"
SET_UP = """\
%config CudaDoc.replay_seconds = 0  # the trial of the fix that follows a resume is tested elsewhere
import time, torch
from IPython.display import HTML
labels = torch.arange(800) % 3
labels[333] = 7
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.randn(800, 4), labels), 4)
model = torch.nn.Linear(4, 3).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)"""
TRAIN = """\
steps = 0
for x, y in loader:
    loss = torch.nn.functional.cross_entropy(model(x.cuda()), y.cuda())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    steps += 1
display(HTML("first table"), display_id=True).update(HTML("second table"))
print("trained", flush=True)
"""
WAIT = "while True:\n    time.sleep(0.05)"
FAIL = "torch.nn.Embedding(3, 2).cuda()(torch.tensor([5]).cuda())"


def capturing(notebook):
    """Returns the ids of the Output widgets that are catching what the kernel prints."""
    return [comm for comm, state in notebook.widgets.items() if state.get("msg_id")]


def test_a_click_resumes_as_a_cell_would(notebook):
    notebook.ok(LOAD_PROTECTED, SET_UP)
    assert "StoppedCallError" in notebook.run(TRAIN).error
    count = notebook.value("get_ipython().execution_count")
    notebook.click(RESUME)
    notebook.click(RESUME)
    assert "trained" in notebook.ok("pass").text
    assert notebook.value("[steps, get_ipython().execution_count, len(In)]") == [199, count + 2, count + 2]
    assert notebook.report()["resume"]["state"] == "done"
    assert "second table" in [state.get("value") for state in notebook.widgets.values()]

    notebook.run(TRAIN + WAIT)
    notebook.click(RESUME)
    notebook.until(lambda result: "trained" in result.text)
    assert len(capturing(notebook)) == 1
    notebook.manager.interrupt_kernel()
    assert "KeyboardInterrupt" in notebook.until(lambda result: result.tracebacks).tracebacks[0]
    assert notebook.report()["resume"]["state"] == "ended" and not capturing(notebook)

    notebook.run(TRAIN + FAIL)
    notebook.click(RESUME)
    notebook.until(lambda _: capturing(notebook))
    (output,) = capturing(notebook)
    assert any(report["finding"]["bad_values"] == [5] for report in notebook.ok("pass").reports)
    assert notebook.value(f"{output!r} in get_ipython().kernel.comm_manager.comms")
