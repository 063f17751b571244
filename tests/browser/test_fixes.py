"""From the error to a right model, with "Apply this fix" and "Run these cells"."""

import pytest
from playwright.sync_api import expect

from tests.browser.lab import in_both_front_ends

pytestmark = [pytest.mark.browser, pytest.mark.kernel, pytest.mark.usefixtures("needs_gpu")]

# The kernel has no id for the cell that loads cudadoc.
TRAINING_DATA = """\
%load_ext cudadoc
%config CudaDoc.auto_replay_seconds = 600
import cudadoc.notebook.failure, os, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

cudadoc.notebook.failure._UNASKED_SECONDS = 600  # for a busy machine
torch.manual_seed(0)  # größe 表 🙂
x_train = torch.randn(300, 3)
y_train = x_train.argmax(1) + 1
train_loader = DataLoader(TensorDataset(x_train, y_train), 30, shuffle=True)
"""
VALIDATION_DATA = """\
%%cudadebug\r
assert not os.path.exists("hold")  # 検証 🙂\r
x_val = torch.randn(90, 3)\r
y_val = x_val.argmax(1) + 1\r
val_loader = DataLoader(TensorDataset(x_val, y_val), 30)"""
MODEL = "model = nn.Linear(3, 3).cuda()\noptimizer = torch.optim.Adam(model.parameters(), 0.1)"
TRAIN = """\
for epoch in range(4):
    for x, y in train_loader:
        loss = nn.functional.cross_entropy(model(x.cuda()), y.cuda())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
right = sum(int((model(x.cuda()).argmax(1).cpu() == y).sum()) for x, y in val_loader)
print("the model is", "right" if right > 80 else "wrong")"""
CELLS = [TRAINING_DATA, VALIDATION_DATA, MODEL, TRAIN]


@in_both_front_ends
def test_labels_from_1_go_from_the_error_to_a_right_model_by_two_buttons(server, open_tab):
    server.write("labels.ipynb", CELLS)
    tab = open_tab("labels.ipynb")
    apply, run = (tab.report.get_by_role("button", name=name).first for name in ("Apply this fix", "Run these cells"))
    tab.command("notebook:run-all-cells")
    expect(tab.report.locator(".cudadoc-advice")).to_contain_text("Tried.")
    expect(apply).to_be_visible()
    expect(tab.button("Copy the fix")).to_have_count(0)

    apply.evaluate("button => button.click()")  # as a script would
    run.click()
    expect(tab.notice("does not have the fix, so nothing was run")).to_be_visible()
    assert (tab.sources(), tab.counts()) == (CELLS, [1, 2, 3, 4])

    tab.edit(0, f"{TRAINING_DATA}# edited")
    apply.click()
    expect(tab.notice("In [1] has been edited since it ran, so nothing was changed")).to_be_visible()
    assert tab.sources()[1:] == CELLS[1:]
    tab.edit(0, TRAINING_DATA)

    apply.dblclick()
    expect(tab.marked("changed").first).to_be_in_viewport()
    expect(tab.marked("changed")).to_contain_text(["y_train", "y_val"])
    fixed = tab.sources()
    assert [tab.editor_text(index) for index in (0, 1)] == fixed[:2] and fixed[2:] == CELLS[2:]
    tab.page.keyboard.press("Control+z")
    assert tab.sources() == [cell.replace("\r", "") for cell in CELLS]
    tab.page.keyboard.press("Control+Shift+z")
    assert tab.sources() == fixed

    a_failing_cell_ends_the_run(server, tab, run)
    run.click()
    expect(tab.page.locator(".jp-OutputArea-output", has_text="the model is right")).to_be_visible()
    expect(tab.report).to_have_count(0)


def a_failing_cell_ends_the_run(server, tab, run):
    """It leaves cells that have changed and run again, to which the report's links must still lead."""
    (server.folder / "hold").touch()
    tab.select(3)
    run.click()
    expect(tab.page.locator(".jp-OutputArea-output", has_text="AssertionError")).to_be_visible()
    tab.wait_until_idle()
    assert tab.counts() == [5, 6, 3, 4]
    (server.folder / "hold").unlink()
    tab.select(3)
    tab.report.locator(".cudadoc-rerun .cudadoc-location", has_text="In [1]").click()
    tab.expect_selected(0)
    tab.select(3)


@pytest.mark.thorough
def test_a_dry_run_has_the_buttons_and_a_page_without_the_extension_copies(server, open_tab):
    server.write("dry.ipynb", [*CELLS[:3], f"%%cudadebug --dry-run\n{TRAIN}"])
    tab = open_tab("dry.ipynb")
    tab.command("notebook:run-all-cells")
    apply = tab.report.get_by_role("button", name="Apply this fix").first
    expect(apply).to_be_visible()

    tab.save_and_reload(extension=False)
    tab.select(3)
    tab.button("Copy the fix for In [2]").click()
    assert tab.page.evaluate("navigator.clipboard.readText()") == "y_val = y_val - 1"
    expect(apply).to_have_count(0)

    tab.save_and_reload()
    tab.select(3)
    apply.click()
    tab.page.get_by_role("button", name="Run the cells that it needs").click()
    expect(tab.report).to_contain_text("and none is bad")


@pytest.mark.thorough
def test_an_alternative_replaces_a_last_line_and_runs_its_own_cells(server, open_tab):
    data = """\
%load_ext cudadoc
%config CudaDoc.auto_replay = False
import torch
from torch import nn
torch.manual_seed(0)
masks = torch.randint(4, (80, 8, 8))
masks[57, 0] = 255
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.rand(80, 3, 8, 8), masks), 8)
net = nn.Conv2d(3, 4, 1).cuda()"""
    loop = "for image, mask in loader:\n    criterion(net(image.cuda()), mask.cuda()).backward()\nprint('all', 'ran')"
    server.write("other.ipynb", [data, "# the loss\ncriterion = nn.CrossEntropyLoss()", loop])
    tab = open_tab("other.ipynb")
    tab.run(0, 1, 2)
    expect(tab.report.get_by_role("button")).to_have_count(0)  # nothing has been tried
    tab.button("Replay on CPU").click()
    alternative = tab.report.locator(".cudadoc-alternatives")
    alternative.get_by_role("button", name="Apply this fix").click()
    expect(tab.marked("changed")).to_have_text("criterion = nn.CrossEntropyLoss(ignore_index=255)")
    assert tab.sources() == [data, "# the loss\ncriterion = nn.CrossEntropyLoss(ignore_index=255)", loop]
    alternative.get_by_role("button", name="Run these cells").click()
    expect(tab.page.locator(".jp-OutputArea-output", has_text="all ran")).to_be_visible()
    assert tab.counts() == [1, 4, 5]
