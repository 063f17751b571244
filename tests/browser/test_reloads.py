"""A page that is reloaded forgets where the kernel's outputs belong, and what the kernel's status was."""

import re
import time

import pytest
from playwright.sync_api import expect

from tests.browser.lab import in_both_front_ends
from tests.browser.test_live_notebook import FAILS, HEADLINE, HOLD, ORIGIN, SET_UP, STEP, STOPPED, TRAIN, UNPROTECTED

pytestmark = [pytest.mark.browser, pytest.mark.kernel, pytest.mark.usefixtures("needs_gpu")]
PLACEHOLDER = re.compile("Loading widget|model not found")


def expect_no_placeholder(tab):
    expect(tab.report).to_be_visible()
    expect(tab.page.get_by_text(PLACEHOLDER)).to_be_attached()
    expect(tab.page.get_by_text(PLACEHOLDER)).to_be_hidden()


@in_both_front_ends
def test_results_status_and_marks_outlast_a_reload(server, open_tab):
    hold = server.folder / "hold"
    hold.touch()
    server.write("reload.ipynb", [SET_UP, STEP, TRAIN, "", f"{HOLD}\nprint('ended')"])
    tab = open_tab("reload.ipynb")

    # While the cells run, the kernel cannot be asked for its status. The report comes after the reload.
    tab.start(0, 1, 2)
    tab.expect_status("cudadoc: watching")
    a_remembered_loss_does_not_skip_the_question(tab)
    tab.page.wait_for_function(
        "jupyterapp.shell.currentWidget.sessionContext.session?.kernel?.connectionStatus === 'connected'"
    )
    hold.unlink()
    expect(tab.report.locator(".cudadoc-headline")).to_have_text(HEADLINE)
    expect(tab.marked("fails")).to_have_text(FAILS)
    tab.edit(1, f"{STEP}  # fixed")
    expect(tab.marked("fails")).to_have_count(0)
    expect(tab.button("Replay on CPU")).to_be_visible()
    tab.expect_status("cudadoc: watching")

    tab = a_failure_while_the_page_is_closed_is_fetched(server, open_tab, tab)
    a_busy_kernel_shows_that_its_gpu_is_lost(server, tab)


@pytest.mark.thorough
@in_both_front_ends
def test_a_page_that_cannot_redraw_shows_the_result_beneath_the_buttons(server, open_tab):
    server.write("redraw.ipynb", [SET_UP, STEP, TRAIN])
    tab = open_tab("redraw.ipynb")
    tab.run(0, 1, 2)
    tab.save_and_reload(extension=False)
    tab.button("Replay on CPU").click()
    changes = tab.controls.locator(".cudadoc-changes")
    expect(changes).to_contain_text("The replay on CPU reproduced the failure")
    expect(changes.locator(".cudadoc-trail")).to_contain_text(ORIGIN)
    expect(changes).to_be_visible()

    # With the extension, the report catches up. A cell that was fixed has no mark, although its line is still there.
    tab.edit(1, STEP.replace("):\n", "):  # fixed\n", 1))
    tab.save_and_reload()
    expect(tab.report.locator(".cudadoc-trail")).to_contain_text(ORIGIN)
    expect(tab.button("Replay on CPU")).to_be_enabled()
    expect(tab.report).to_contain_text("The replay on CPU reproduced the failure")
    expect(changes).to_be_hidden()
    expect(tab.marked("origin").filter(has_text=ORIGIN)).to_have_count(1)
    expect(tab.marked("fails")).to_have_count(0)


def a_remembered_loss_does_not_skip_the_question(tab):
    tab.page.evaluate("key => localStorage[key] = localStorage[key].replace('watching', 'lost')", "cudadoc:statuses")
    tab.save_and_reload()
    tab.expect_status("GPU lost")
    tab.choose("Restart Kernel and Restore Variables")
    tab.answer("The kernel is busy", "Cancel")


def a_failure_while_the_page_is_closed_is_fetched(server, open_tab, tab):
    (server.folder / "hold").touch()
    tab.command("notebook:clear-all-cell-outputs")
    tab.edit(2, f"print('began')\n{HOLD}\n{STOPPED}")
    tab.start(2)
    expect(tab.page.locator(".jp-OutputArea-output", has_text="began")).to_be_visible()
    tab.command("docmanager:save")
    tab.page.close()
    (server.folder / "hold").unlink()
    deadline = time.monotonic() + 120
    while server.kernel()["execution_state"] != "idle" and time.monotonic() < deadline:
        time.sleep(0.1)
    tab = open_tab("reload.ipynb")
    expect(tab.report).to_contain_text("got id 3, but the table has 3 rows")
    expect(tab.report).to_contain_text("No restart is needed")
    expect(tab.button("Replay on CPU")).to_be_visible()
    return tab


def a_busy_kernel_shows_that_its_gpu_is_lost(server, tab):
    """The cell that kills the GPU raises nothing, so Run All goes on, and no question would be answered."""
    (server.folder / "hold").touch()
    tab.edit(3, f"{UNPROTECTED}\nunused = {STOPPED}")
    tab.select(3)
    tab.page.evaluate("void jupyterapp.commands.execute('notebook:run-all-below')")
    tab.expect_status("GPU lost")
    expect(tab.report.first).to_contain_text("The GPU was lost after this report.")
    expect(tab.report.first.get_by_text("No restart is needed").locator("visible=true")).to_have_count(0)
    expect(tab.page.locator(".jp-OutputArea-output", has_text=re.compile("^ended"))).to_have_count(0)
    (server.folder / "hold").unlink()


@pytest.mark.thorough
def test_a_new_kernel_has_nothing_to_replay_and_no_controls(server, open_tab):
    server.write("restart.ipynb", [SET_UP, STEP, TRAIN])
    tab = open_tab("restart.ipynb")
    tab.run(0, 1, 2)
    expect(tab.button("Replay on CPU")).to_be_visible()
    tab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(tab.status).to_be_hidden()
    tab.save_and_reload(extension=False)
    expect_no_placeholder(tab)
    tab.save_and_reload()
    expect_no_placeholder(tab)
    tab.wait_until_idle()
    tab.edit(0, "%load_ext cudadoc")
    tab.run(0)
    tab.choose("Replay on CPU")
    expect(tab.notice("This kernel has no failed cell to replay")).to_be_visible()
