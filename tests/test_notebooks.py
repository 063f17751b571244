"""The tour and the gallery, run cell by cell as a reader would, with and without a GPU."""

import re
from pathlib import Path

import nbformat
import pytest

from tests.kernel import LOAD

FOLDER = Path(__file__).parent.parent / "notebooks"
ON_THE_CPU_ONLY_IF_THOROUGH = pytest.mark.parametrize(
    "device", ["cuda", pytest.param("cpu", marks=pytest.mark.thorough)], indirect=True
)


def code_cells(name):
    return [cell for cell in nbformat.read(FOLDER / name, 4).cells if cell.cell_type == "code"]


def is_to_fail(cell):
    return "raises-exception" in cell.metadata.get("tags", [])


def gallery_parts():
    """Returns the gallery's cells that set it up, those of its causes, and those that meet a mistake before a run."""
    cells = code_cells("gallery.ipynb")
    last = max(number for number, cell in enumerate(cells) if "cause" in cell.metadata)
    return cells[:2], cells[2 : last + 1], cells[last + 1 :]


def run(notebook, cell):
    """A cell that names a cause must fail and get that advice first. Any other must pass."""
    if "cause" not in cell.metadata:
        return notebook.ok(cell.source)
    result = notebook.run(cell.source)
    assert result.error and result.reports, cell.source
    assert [advice["cause"] for advice in result.reports[-1]["advice"][:1]] == [cell.metadata.cause]
    return result


@pytest.fixture(params=["cuda", "cpu"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("needs_gpu")
    return request.param


@pytest.fixture
def reader(device, start_notebook):
    return start_notebook(**({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}), PIP_NO_INDEX=1)


@pytest.mark.parametrize("name", ["tour.ipynb", "gallery.ipynb"])
def test_notebooks_are_valid_and_stored_without_outputs(name):
    nbformat.validate(nbformat.read(FOLDER / name, 4))
    for cell in code_cells(name):
        assert (cell.outputs, cell.execution_count) == ([], None)
        assert "cause" not in cell.metadata or is_to_fail(cell)


class Tour:
    """Runs the tour's cells in order, and ties each check to the words that it bears out."""

    def __init__(self, reader):
        cells = nbformat.read(FOLDER / "tour.ipynb", 4).cells
        self.text = " ".join(" ".join(cell.source for cell in cells if cell.cell_type == "markdown").split())
        self.reader, self.left, self.failures = reader, code_cells("tour.ipynb"), 0

    def next(self):
        result = run(self.reader, self.left.pop(0))
        self.failures += bool(result.error)
        return result

    def says(self, words, holds):
        assert words in self.text, f"the tour no longer says: {words}"
        assert holds, words


def trials(report):
    return [advice["trial"] for advice in report["advice"] if advice["fix"]]


@pytest.mark.colab
@ON_THE_CPU_ONLY_IF_THOROUGH
def test_each_claim_of_the_tour_holds(reader, device):
    tour, weights = Tour(reader), "[weight.tolist() for weight in net.parameters()]"
    steps = "[int(state['step']) for state in optimizer.state.values()]"
    state = f"[{weights}, {steps}, int(masks.max())]"
    assert tour.next().shown == ""
    tour.next(), tour.next()
    tour.says(
        "One of the 80 masks has a flaw",
        reader.value("[len(masks), int((masks == 255).flatten(1).any(1).sum())]") == [80, 1],
    )

    stop = tour.next()
    report, at_stop = stop.reports[-1], reader.value(weights)
    finding = report["finding"]
    tour.says("stopped the call before it could kill the GPU", report["context"] == "alive")
    tour.says("Without one, cudadoc checks CPU tensors instead", finding["device"].startswith(device))
    tour.says("gives the line", "loss = criterion(net(image), mask)" in stop.shown)
    tour.says("the bad value", "got label 255" in stop.shown)
    _, row, column = finding["bad_positions"][0]
    tour.says(
        "where it lies in the mask",
        reader.value(f"int(masks[57, {row}, {column}])") == 255 and f"{row}, {column}]" in stop.shown,
    )
    tour.says("the sample that it came with", "sample 57 of train_set" in stop.shown)
    tour.says("names the line that wrote the value", re.search(r"line 7 writes the 255", stop.shown))
    tour.says(
        "two fixes, each marked *Not tried*", trials(report) == ["not_run"] * 2 and stop.shown.count("Not tried.") == 2
    )
    buttons = {state.get("description") for state in reader.widgets.values()}
    for label in ("Replay on CPU", "Find all bad samples", "Skip this batch and go on"):
        tour.says(f"**{label}**", label in buttons)

    replay = tour.next()
    tour.says("The failing step runs again", replay.reports[-1]["replay"]["start"] == "step")
    tour.says("in a separate process", reader.value(weights) == at_stop)
    tour.says("says that the replay reproduced the failure", "reproduced the failure" in replay.shown)
    tour.says(
        "is now marked *Tried*", trials(replay.reports[-1]) == ["passed"] * 2 and replay.shown.count("Tried.") == 2
    )
    offered = reader.value("__import__('cudadoc').notebook.extension.loaded.answer().data")["reports"][-1]["fixes"]
    tour.says("a fix that passed gets the buttons", len(offered) == 2)
    tour.says("they start the loop over", all("for epoch" in cells[-1][2] for cells in offered.values()))
    reader.click("Find all bad samples")
    scan = reader.until(lambda result: any(each["scan"]["state"] == "done" for each in result.reports)).reports[-1][
        "scan"
    ]
    tour.says("checks the whole dataset", (scan["scanned"], scan["offender_count"]) == (80, 1))

    resume = tour.next()
    tour.says("Nothing was lost", set(reader.value(steps)) == {3 * 10 - 3})
    tour.says("finishes its three epochs", re.findall(r"epoch (\d): loss", resume.text) == [*"012"])
    tour.says("says what it skipped", re.search("3 batches were skipped.*Sample 57 of train_set is bad", resume.text))
    repair = tour.next()
    tour.says("no batch has to be skipped again", "after the repair: loss" in repair.text and not repair.reports)

    guarded = tour.next().reports[-1]
    tour.says("`%%cudadebug` also checks", (guarded["finding"]["evidence"], guarded["context"]) == ("guarded", "alive"))
    tour.says("which can be exactly 1", guarded["finding"]["bad_values"] == [16])
    tour.says("The variables are there to look at", f"to 16, on {device}" in tour.next().text)

    before = reader.value(state)
    death = tour.next().reports[-1]
    finding = death["finding"]
    tour.says(
        "the reports name the same faults", (finding["bad_values"], finding["origin"]["samples"]) == ([255], [12])
    )
    tour.says("`%cudadoc` shows the last report again", reader.ok("%cudadoc").reports[-1]["finding"] == finding)
    if device == "cuda":
        tour.says("When the GPU does die", death["context"] == "lost")
        tour.says("points at a line that only noticed", death["error"]["site"]["line"] != finding["site"]["line"])
        tour.says("the report has the GPU's own values", (finding["evidence"], finding["bad_count"]) == ("recorded", 4))
        reader.restart()
    else:
        tour.says("Without a GPU nothing was lost", death["context"] == "alive")
    tour.next()
    if device == "cuda":
        after = reader.value(state)
        tour.says("the model, the optimizer and the data as they were before the failing cell", after == before)
    assert "after the restart: loss" in tour.next().text and not tour.left
    tour.says("three of them fail", tour.failures == 3)


@pytest.mark.colab
@pytest.mark.thorough_on_colab
@ON_THE_CPU_ONLY_IF_THOROUGH
def test_gallery(reader, device):
    reader.ok(LOAD)  # no replays, which take seconds each
    setup, causes, _ = gallery_parts()
    results = [run(reader, cell) for cell in setup + causes]
    findings = [result.reports[-1]["finding"] for result in results if result.reports]
    assert len(findings) == len(causes) >= 14
    assert {(finding["evidence"], finding["device"].partition(":")[0]) for finding in findings} == {("guarded", device)}


@pytest.mark.thorough
def test_gallery_before_a_run(reader, device):
    reader.ok(LOAD)
    setup, _, early = gallery_parts()
    for cell in setup + early:
        result = reader.run(cell.source)
        assert bool(result.error) == is_to_fail(cell), result.tracebacks
        assert cell.metadata.get("says", "") in result.shown
        assert device == "cpu" or cell.metadata.get("says_on_gpu", "") in result.shown
