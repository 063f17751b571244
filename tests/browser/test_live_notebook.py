"""A user's whole way through a failure, with a kernel on the GPU."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.lab import in_both_front_ends

pytestmark = [pytest.mark.browser, pytest.mark.kernel, pytest.mark.usefixtures("needs_gpu")]

SET_UP = """\
%load_ext cudadoc
%config CudaDoc.auto_replay = False
import os, time, torch
from torch import nn

net = nn.Conv2d(3, 4, 1).cuda()
images = torch.rand(2, 3, 16, 16)
masks = torch.randint(4, (2, 16, 16))
nn.init.constant_(net.bias, 0.625);"""
UNPROTECTED = "\n%config CudaDoc.protect = False"
FAILS = "loss = nn.functional.cross_entropy(net(images.cuda()), masks.cuda())  # <img src=x onerror=alert(1)>"
ORIGIN = "masks[:, 5, 6:8] = 255"
STEP = f"def step(images, masks):\n    {FAILS}\n    return loss.item()"
HOLD = "while os.path.exists('hold'): time.sleep(0.1)"
TRAIN = f"\n{ORIGIN}\n{HOLD}\nstep(images, masks)"
HEADLINE = "cross_entropy got label 255, but the model has 4 classes (valid: 0 to 3, or -100 to ignore)"


STOPPED = "nn.Embedding(3, 2).cuda()(torch.tensor([3]).cuda())"
RESTART = "Restart Kernel and Restore Variables"


@in_both_front_ends
def test_fail_replay_explore_restore_and_reopen(server, open_tab):
    check = "print(net.bias.device, net.bias[0].item(), int(masks.max()))"
    again = "%config CudaDoc.auto_replay = False\nmasks[0, 0, 0] = 9\nstep(images, masks)"
    server.write("train.ipynb", [SET_UP + UNPROTECTED, STEP, TRAIN, check, again])
    tab = open_tab("train.ipynb")
    tab.run(0, 1)
    tab.expect_status("cudadoc: watching")

    tab.command("notebook:run-all-below")  # the status request queues behind the failing cell
    expect(tab.report.locator(".cudadoc-headline")).to_have_text(HEADLINE)
    expect(tab.report.locator("pre").first).to_have_text(FAILS)
    tab.expect_status("GPU lost")
    traceback = tab.page.locator(".jp-OutputArea-output pre", has_text="Traceback").first
    assert traceback.evaluate("box => box.clientHeight < 150 && box.scrollHeight > 150")

    (server.folder / "hold").touch()  # so that the replay cannot end before the click
    tab.button("Replay on CPU").click()
    expect(tab.controls.locator(".cudadoc-progress")).to_be_visible()
    tab.button("Stop").click()
    expect(tab.report).to_contain_text("The replay on CPU was stopped")
    (server.folder / "hold").unlink()
    tab.button("Replay on CPU").click()
    expect(tab.report).to_contain_text("The replay on CPU reproduced the failure")
    expect(tab.report.locator(".cudadoc-trail")).to_contain_text(ORIGIN)
    expect(tab.button("Stop")).to_be_hidden()

    for number, at in enumerate(["[0, 5, 7]", "[1, 5, 6]"], 2):
        tab.button("Next").click()
        expect(tab.controls).to_contain_text(f"Bad value {number} of 4: 255 at {at}")
        expect(tab.controls.locator(".cudadoc-explored")).to_contain_text(f"Around target{at}")
    tab.controls.get_by_role("combobox").select_option(index=0)
    expect(tab.controls).to_contain_text("Bad value 1 of 4")

    tab.button("Copy as Markdown").click()
    assert tab.page.evaluate("navigator.clipboard.readText()").startswith(f"### {HEADLINE}\n")

    tab.follow("line 2, in step")
    tab.expect_cursor(1, 2)
    expect(tab.marked("fails")).to_have_text(FAILS)
    expect(tab.marked("fails")).to_have_attribute("title", HEADLINE)
    expect(tab.marked("origin").filter(has_text=ORIGIN)).to_have_count(1)

    tab.choose(RESTART)  # the kernel says that its variables are saved, so there is no question
    notice = tab.close_dialog()  # whole, and with the losses first
    assert re.search(r"(?s)\blost\b.*Restored\b.*net", notice), notice
    tab.expect_status("cudadoc: watching")
    expect(tab.controls).to_be_hidden()
    assert "cuda:0 0.625 3" in tab.run(3)  # as before the failing cell

    only_the_running_kernel_has_marks(tab)
    the_reports_outlast_their_kernel(server, open_tab, tab)


def only_the_running_kernel_has_marks(tab):
    tab.save_and_reload()
    tab.wait_until_idle()
    expect(tab.report).to_contain_text("The replay on CPU reproduced the failure")
    dead_controls = tab.page.get_by_text(re.compile("Loading widget|model not found"))
    expect(dead_controls).to_be_attached()
    expect(dead_controls).to_be_hidden()
    tab.follow("line 2, in step")
    tab.expect_cursor(1, 2)
    expect(tab.marked("fails").or_(tab.marked("origin"))).to_have_count(0)

    # The restored function has no execution count, and this cell gets one that the old kernel gave to another.
    assert "got label 9" in tab.run(4)
    tab.follow("a cell from before the restart, line 2, in step")
    tab.expect_cursor(1, 2)
    expect(tab.marked("fails")).to_have_attribute("title", re.compile("got label 9"))
    expect(tab.marked("origin").filter(has_text=ORIGIN)).to_have_count(0)


def the_reports_outlast_their_kernel(server, open_tab, tab):
    tab.command("docmanager:save")
    tab.page.close()
    server.stop_kernels()
    tab = open_tab("train.ipynb")
    tab.select(2)
    expect(tab.report.first).to_contain_text("The replay on CPU reproduced the failure")
    tab.follow("line 2, in step")
    tab.expect_cursor(1, 2)
    expect(tab.marked("fails").or_(tab.marked("origin"))).to_have_count(0)


@in_both_front_ends
def test_a_late_load_shows_its_report_and_commands_guard_a_cell_and_replay_it(server, open_tab):
    killed = f"import torch\nfrom torch import nn\n{STOPPED}.sum().item()"
    check = "print(torch.ones(2).cuda().sum().item(), len(In))"
    server.write("guard.ipynb", [SET_UP, STEP, TRAIN, check, killed])
    tab = open_tab("guard.ipynb")
    assert "device-side assert" in tab.run(4)
    tab.choose("Guard Every Cell")
    expect(tab.report).to_contain_text("The GPU had already failed when cudadoc was loaded")
    expect(tab.report).to_be_in_viewport()
    expect(tab.button("Replay on CPU")).to_be_visible()
    tab.expect_selected(4)
    tab.expect_status("GPU lost")
    tab.choose(RESTART)
    tab.answer("were not saved at this failure", "Restart")
    expect(tab.notice("no state is saved")).to_be_visible()
    tab.command("notebook:clear-cell-output")

    tab.run(0, 1)
    tab.choose("Guard Every Cell")
    tab.expect_status("cudadoc: guarding")
    tab.select(2)
    tab.command("notebook:enable-output-scrolling")
    assert "BadValueError" in tab.run(2)
    tab.page.wait_for_function("document.querySelector('.jp-mod-outputsScrolled .jp-Cell-outputArea').scrollTop > 0")
    expect(tab.report.locator(".cudadoc-headline")).to_be_in_viewport()
    expect(tab.report).to_contain_text("No restart is needed")

    tab.choose("Replay on CPU")
    expect(tab.report).to_contain_text("The replay on CPU reproduced the failure")
    expect(tab.notice("The report is up to date")).to_be_visible()
    tab.choose("Guard Every Cell")
    tab.expect_status("cudadoc: watching")

    tab.choose(RESTART)
    tab.answer("knows of no GPU failure", "Cancel")
    expect(tab.marked("fails")).to_have_text(FAILS)
    assert "2.0 5" in tab.run(3)  # and no command has counted as a cell
    marks_hold_only_text_and_go_with_an_edit_or_the_output(tab)


def marks_hold_only_text_and_go_with_an_edit_or_the_output(tab):
    markup = '"><img src=x onerror=alert(1)>'
    asserts = f"torch._assert_async(torch.zeros(1).cuda(), {markup!r})"
    tab.command("notebook:clear-all-cell-outputs")
    expect(tab.marked("fails")).to_have_count(0)
    tab.edit(3, asserts)
    tab.run(3)
    expect(tab.marked("fails")).to_have_attribute("title", re.compile(re.escape(markup)))
    expect(tab.page.locator("img[src=x]")).to_have_count(0)
    tab.follow("line 1")
    tab.expect_cursor(3, 1)
    tab.page.keyboard.type("#")
    expect(tab.marked("fails")).to_have_count(0)
