"""notebooks/self_check.ipynb, run in a real kernel."""

from pathlib import Path

import nbformat
import pytest

from cudadoc import selfcheck

NOTEBOOK = Path(__file__).parents[2] / "notebooks" / "self_check.ipynb"


@pytest.mark.colab
@pytest.mark.thorough  # CI runs the same checks in `make gpu-check`
def test_every_check_passes_and_the_kernel_is_untouched(needs_gpu, start_notebook):
    notebook = start_notebook(preloaded=False)
    cells = [cell.source for cell in nbformat.read(NOTEBOOK, 4).cells if cell.cell_type == "code"]
    table = notebook.ok(*cells).text
    assert table.rstrip().endswith("All is as cudadoc expects."), table
    assert table.count("| ok |") >= 10
    assert "| ipykernel forwards what is written to descriptor 2 | noted | yes |" in table
    assert not notebook.value("'torch' in __import__('sys').modules")
    assert not list(Path("/dev/shm").glob("cudadoc-*-selfcheck*"))


def test_it_says_when_there_is_no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert selfcheck.run().endswith("There is no GPU to check.")


def test_a_trial_that_crashes_is_a_difference(monkeypatch, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('a | broken build')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    table = selfcheck.run()
    assert "| **DIFFERENT** | exit status 1 ImportError: a / broken build |" in table
    assert table.endswith("Please paste this table into a bug report.")
