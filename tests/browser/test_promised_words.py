"""What the tour's text and a restore's hint promise is what the page then shows."""

from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect

from tests.browser.lab import in_both_front_ends
from tests.browser.test_live_notebook import RESTART

pytestmark = [pytest.mark.browser, pytest.mark.kernel, pytest.mark.usefixtures("needs_gpu")]
TOUR = Path(__file__).parents[2] / "notebooks" / "tour.ipynb"


@in_both_front_ends
def test_the_tours_replay_adds_what_its_second_step_says(server, open_tab):
    cells = nbformat.read(TOUR, 4).cells
    failing = next(number for number, cell in enumerate(cells) if "cause" in cell.metadata)
    server.write("tour.ipynb", cells[1 : failing + 1])
    tab = open_tab("tour.ipynb")
    tab.command("notebook:run-all-cells")
    expect(tab.report.get_by_text("Not tried.", exact=True)).to_have_count(2)

    tab.button("Replay on CPU").click()

    expect(tab.report).to_contain_text("The replay on CPU reproduced the failure")
    expect(tab.report.get_by_text("Tried.", exact=True)).to_have_count(2)
    for label in ("Apply this fix", "Run these cells"):
        expect(tab.report.get_by_role("button", name=label)).to_have_count(2)


@pytest.mark.thorough
@in_both_front_ends
def test_the_hint_of_a_restore_names_what_earlier_brings_back(server, open_tab):
    cells = ["%load_ext cudadoc\n%config CudaDoc.auto_replay = False\nimport torch"]
    for name in ("oldest", "older", "newest"):
        cells += [f"{name} = torch.ones(2).cuda()", f"{name}[torch.tensor([2]).cuda()].item()", f"del {name}"]
    server.write("states.ipynb", [*cells, "%cudadoc restore --earlier"])
    tab = open_tab("states.ipynb")
    tab.run(*range(len(cells)))

    tab.choose(RESTART)
    tab.answer("knows of no GPU failure", "Restart")

    told = tab.close_dialog()
    for name in ("older", "oldest"):
        assert f"An earlier state has {name}." in told
        told = tab.run(len(cells))
        assert f"Restored: {name}." in told
    assert "An earlier state" not in told
