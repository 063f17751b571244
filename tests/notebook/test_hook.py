"""The hook notices a dead context however it surfaced, and disturbs nothing else."""

import subprocess
import sys

import pytest

from tests import gpu
from tests.kernel import LOAD

SETUP = "import torch\ntable = torch.randn(5, 2).cuda()\nrows = torch.tensor([1, 7]).cuda()"
BAD = "picked = table[rows]"


def failing(text):
    return f"import ctypes\nctypes.CDLL(None).simcuda_fail({text[0]}, {text[1].encode()!r})\ntable.sum().item()"


@pytest.mark.parametrize(
    ("cell", "error"),
    [
        (f"try:\n    {BAD}\n    picked.cpu()\nexcept Exception:\n    pass", None),
        (f"try:\n    {BAD}\n    picked.cpu()\nexcept Exception:\n    raise KeyError('mine') from None", "KeyError"),
        (f"%%capture\n{BAD}", None),
    ],
    ids=["swallowed", "re-wrapped", "captured"],
)
@pytest.mark.colab
def test_a_failure_is_reported_in_its_own_cell(notebook, cell, error):
    notebook.ok(LOAD, SETUP)

    result = notebook.run(cell)

    finding = result.reports[0]["finding"]
    assert (finding["site"]["code"], finding["site"]["cell"], finding["bad_values"]) == (BAD, 3, [7])
    assert finding["site"]["line"] == [line.strip() for line in cell.splitlines()].index(BAD) + 1
    assert (result.error or "").startswith(error) if error else "cudadoc" not in (result.error or "")


@pytest.mark.colab
def test_the_users_error_and_run_all_are_as_before_and_later_cells_get_a_note(notebook):
    handler = "seen = []\ndef handler(shell, *info, tb_offset=None):\n    seen.append(1)\n    shell.showtraceback(info)"
    notebook.ok(handler + "\nget_ipython().set_custom_exc((RuntimeError,), handler)", LOAD, SETUP)

    first = notebook.send(f"{BAD}\npicked.cpu()", stop_on_error=True)
    queued = notebook.send("ran = True", stop_on_error=True)
    result = notebook.wait(first)

    assert "device-side assert" in result.error
    assert len(result.tracebacks) == 1
    assert notebook.wait(queued).error.startswith("aborted")
    assert notebook.value("[seen, __import__('sys').last_traceback is not None]") == [[1], True]
    state = next((notebook.home / "state").iterdir()).stat().st_mtime_ns

    later = notebook.run("table.sum().item()")

    assert not later.reports
    note = [line for line in later.text.splitlines() if "Assertion" not in line]
    assert len(note) == 2
    assert BAD in note[0]
    assert "restart" in note[1]
    assert notebook.report()["finding"]["site"]["code"] == BAD
    assert next((notebook.home / "state").iterdir()).stat().st_mtime_ns == state
    assert notebook.ok("1 + 1").text == ""
    assert notebook.value("__import__('cudadoc').status()") == "lost"
    assert notebook.ok("%reload_ext cudadoc").reports[0]["finding"]["site"]["code"] == BAD


@pytest.mark.simulated
@pytest.mark.parametrize(
    "fault", [(700, "an illegal memory access was encountered"), (719, "unspecified launch failure")]
)
def test_other_fatal_errors_get_a_report_that_accuses_nothing(notebook, fault):
    notebook.ok(LOAD, SETUP, "table[rows[:1]]")

    report = notebook.run(failing(fault)).reports[0]

    assert report["finding"] is None
    assert fault[1] in report["error"]["message"]
    assert report["suggestions"]


def assert_that_loading_starts_no_cuda_and_ordinary_errors_get_no_report(notebook):
    notebook.ok(LOAD, "import torch\nx = torch.ones(2)")
    assert notebook.value("torch.cuda.is_initialized()") is False
    notebook.ok(SETUP)

    for cell in ["1 / 0", "x[5]", "torch.empty(2**50, device='cuda')", "table @ table", "def ("]:
        result = notebook.run(cell)
        assert result.error
        assert (result.reports, "cudadoc" in result.text) == ([], False)
    assert notebook.run("raise RuntimeError('CUDA error: device-side assert triggered')").reports == []
    assert notebook.report() is None


@pytest.mark.colab
def test_only_a_dead_gpu_gets_a_report_and_a_short_cell_is_replayed_unasked(notebook):
    assert_that_loading_starts_no_cuda_and_ordinary_errors_get_no_report(notebook)
    notebook.ok("%config CudaDoc.auto_replay = True", "%config CudaDoc.record = False", SETUP)

    reports = notebook.run(f"{BAD}\npicked.cpu()").versions

    assert reports[0]["finding"] is None
    assert reports[-1]["replay"]["state"] == "reproduced"
    assert (reports[-1]["finding"]["evidence"], reports[-1]["finding"]["bad_positions"]) == ("replayed", [[1]])


@pytest.mark.colab
def test_a_long_cell_waits_for_the_button(notebook):
    options = "%config CudaDoc.record = False\n%config CudaDoc.auto_replay_seconds = 0.1"
    notebook.ok("%load_ext cudadoc", options, SETUP)
    assert notebook.run(f"import time\ntime.sleep(0.2)\n{BAD}").reports[-1]["replay"]["state"] == "not_run"

    notebook.click("Replay on CPU")
    updates = notebook.until(lambda result: any(report["finding"] for report in result.reports))

    finding = updates.reports[-1]["finding"]
    assert (finding["site"]["code"], finding["bad_values"], finding["bound"]) == (BAD, [7], 5)


@pytest.mark.colab
def test_the_report_describes_the_stop_in_the_traceback(guarded):
    later = "for _ in range(40):\n        try: table[rows + {}]\n        except IndexError: pass"
    (guarded.folder / "train.py").write_text(f"{SETUP}\n{BAD}")
    guarded.ok(SETUP)

    for shift in (0, 1):  # the later stops have the same text, and then another
        report = guarded.run(f"try: table[rows]\nfinally:\n    {later.format(shift)}").reports[0]
        assert (report["finding"]["site"]["line"], report["finding"]["bad_values"]) == (1, [7])
        assert report["notes"] == ["41 calls were stopped. This is the one in the traceback."]
    if sys.version_info >= (3, 11):
        grouped = f"try: table[rows]\nexcept IndexError as e: first = e\nif 1:\n    {later.format(1)}"
        report = guarded.run(f"{grouped}\nraise ExceptionGroup('tasks', [first])").reports[0]
        assert (report["finding"]["bad_values"], "in the traceback" in report["notes"][0]) == ([7], True)
    for cell in ("%run train.py", f"%%time\n{BAD}", f"%%capture\n{BAD}"):
        assert guarded.run(cell).reports[0]["notes"] == []
    assert "something caught it" in guarded.ok(f"try: {BAD}\nexcept IndexError: pass").reports[0]["notes"][0]


def test_the_sample_is_that_of_the_stop_in_the_traceback(guarded):
    guarded.ok(SETUP, "loader = torch.utils.data.DataLoader([7 * (n % 4 == 3) for n in range(16)])")
    loop = "errors = []\nfor ids in loader:\n    try: table[ids.cuda()]\n    except IndexError as e: errors.append(e)"

    report = guarded.run(f"{loop}\nraise errors[1]").reports[0]

    assert report["finding"]["origin"]["samples"] == [7]


@pytest.mark.colab
def test_a_failure_in_a_cells_last_call_is_placed_in_a_function_from_before_loading(notebook):
    notebook.ok(SETUP, f"\n\ndef pick():\n    {BAD}", LOAD)

    result = notebook.run("pick()")

    finding = result.reports[0]["finding"]
    site = finding["site"]
    assert (site["cell"], site["line"], site["function"], site["code"]) == (2, 4, "pick", BAD)
    assert finding["bad_values"] == [7] and "cudadoc" not in (result.error or "")


def test_a_fault_of_its_own_hides_neither_the_error_nor_the_report(notebook, take_faults):
    notebook.ok(LOAD, SETUP, "import cudadoc.snapshot\ncudadoc.snapshot.Snapshotter.take = None")

    result = notebook.run(f"{BAD}\npicked.cpu()")

    assert "device-side assert" in result.error
    assert len(result.tracebacks) == 1
    assert result.reports[0]["finding"]["bad_values"] == [7]
    assert "TypeError" in notebook.ok("%cudadoc").text
    assert "the hook: TypeError" in take_faults()


@pytest.mark.colab
def test_terminal_ipython_prints_the_report(needs_gpu, tmp_path):
    typed = f"{LOAD}\n{SETUP}\n{BAD}\nexit\n"
    command = [sys.executable, "-m", "IPython", "--simple-prompt", "--no-banner"]
    variables = gpu.environment(CUDADOC_HOME=tmp_path, IPYTHONDIR=tmp_path)
    shown = subprocess.run(command, input=typed, env=variables, capture_output=True, text=True, timeout=200).stdout

    assert "7 at [1]" in shown
    assert "%cudadoc replay" in shown


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 puts the frames back")
@pytest.mark.parametrize(
    "call",
    ["F.cross_entropy(scores, ids[None])", "F.one_hot(scores)", "F.embedding(ids + 9, scores)"],
    ids=["wrong shape", "composite operator", "stopped by the guard"],
)
@pytest.mark.colab
def test_no_traceback_shows_cudadocs_own_code(guarded, call):
    result = guarded.run(f"scores, ids = torch.ones(2, 3).cuda(), torch.arange(2).cuda()\n{call}")

    guarded.ok("import sys, traceback")
    files = guarded.value("[each.filename for each in traceback.extract_tb(sys.last_traceback)]")
    assert result.error
    assert files and not [name for name in files if "intercept.py" in name]
