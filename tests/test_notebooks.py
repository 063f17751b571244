"""The tour and the gallery, run cell by cell as a reader would, with and without a GPU."""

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


@pytest.mark.colab
def test_tour(reader, device):
    install, *cells = code_cells("tour.ipynb")
    assert reader.ok(install.source).shown == ""
    contexts, printed = [], ""
    for cell in cells:
        if "after-restart" in cell.metadata.get("tags", []) and device == "cuda":
            reader.restart()
        result = run(reader, cell)
        printed += result.text
        if "cause" in cell.metadata:
            contexts.append(result.reports[-1]["context"])
        if cell.source == "%cudadoc replay":
            assert any("Replay on CPU" in state.get("description", "") for state in reader.widgets.values())
            origin = reader.report()["finding"]["origin"]
            assert origin["samples"] == [57]
            assert any("= 255" in step["site"]["code"] for step in origin["trail"])
    assert contexts == ["alive", "alive", "lost" if device == "cuda" else "alive"]
    assert (
        "epoch 2: loss" in printed
        and "3 batches were skipped" in printed
        and "Sample 57 of train_set is bad" in printed
    )
    assert "after the repair: loss" in printed
    assert "after the restart: loss" in printed
    assert f"to 16, on {device}" in printed


@pytest.mark.colab
@ON_THE_CPU_ONLY_IF_THOROUGH
def test_gallery(reader, device):
    reader.ok(LOAD)  # no replays, which take seconds each
    setup, causes, _ = gallery_parts()
    results = [run(reader, cell) for cell in setup + causes]
    findings = [result.reports[-1]["finding"] for result in results if result.reports]
    assert len(findings) == len(causes) >= 14
    assert {(finding["evidence"], finding["device"].partition(":")[0]) for finding in findings} == {("guarded", device)}


@ON_THE_CPU_ONLY_IF_THOROUGH
def test_gallery_before_a_run(reader, device):
    reader.ok(LOAD)
    setup, _, early = gallery_parts()
    for cell in setup + early:
        result = reader.run(cell.source)
        assert bool(result.error) == is_to_fail(cell), result.tracebacks
        assert cell.metadata.get("says", "") in result.shown
        assert device == "cpu" or cell.metadata.get("says_on_gpu", "") in result.shown
