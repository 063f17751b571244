"""Scripts that fail on the GPU, under `cudadoc run` and in a `watch` block."""

import signal
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("needs_gpu")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the ring outlives its process on Linux only")

FAILING_LINE = 'return F.cross_entropy(torch.zeros(3, 5, device="cuda"), torch.tensor([0, label, 1], device="cuda"))'
HEADLINE = "cross_entropy got label 7, but the model has 5 classes"
PRELUDE = f"""
    import contextlib, os, resource, sys, torch, torch.nn.functional as F
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    def step(label):
        {FAILING_LINE}
    def swallow():
        with contextlib.suppress(RuntimeError):
            step(7).item()
"""


def the_report(project, folder=None, evidence="recorded"):
    [report] = project.reports(folder)
    finding = report["finding"]
    assert (finding["site"]["code"], finding["site"]["line"]) == (FAILING_LINE, 4)
    assert (finding["bad_values"], finding["bound"], finding["evidence"]) == ([7], 5, evidence)
    assert report["context"] == "ended"
    assert not list(Path("/dev/shm").glob(f"*{report['process']['key']}*"))
    assert not list(project.home.glob("running/*"))
    return report


@pytest.mark.colab
def test_a_failure_is_printed_after_the_traceback_and_saved(project):
    script = project.write("train.py", PRELUDE, "step(1).item()\nloss = step(7)\nprint(loss.item())")
    result = project.cudadoc("run", "--report-dir", "out/reports", script)
    assert (result.returncode, result.stdout) == (1, "")
    traceback, _, shown = result.stderr.partition("cudadoc: ")
    assert "device-side assert triggered" in traceback
    assert "cudadoc/" not in traceback
    assert shown.startswith(HEADLINE)
    assert "kernel restarts" not in shown
    report = the_report(project, "out/reports")
    assert (report["error"]["site"]["code"], report["rank"]) == ("print(loss.item())", None)
    [page] = project.folder.glob("out/reports/*.html")
    assert HEADLINE in page.read_text()
    assert project.cudadoc("show").stdout.startswith(HEADLINE)


def test_a_passing_script_is_unchanged_even_by_the_guard(project):
    script = """
        import os
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "2"
        import torch
        torch.manual_seed(0)
        loader = torch.utils.data.DataLoader(range(8), batch_size=4, shuffle=True, num_workers=1)
        table = torch.nn.Embedding(8, 2).cuda()
        print([table(ids.cuda()).sum().item() for ids in loader], torch.rand(1), torch.get_num_threads())
        try:
            torch.zeros(3)[torch.tensor([3])]
        except IndexError:
            print("expected")
            raise SystemExit(0)
    """
    plain = project.python(project.write("train.py", script))
    watched = project.cudadoc("run", "--guard", "--report-dir", "out", "train.py", RANK=0)
    assert plain.stdout.endswith("expected\n")
    assert (watched.returncode, watched.stdout, watched.stderr) == (0, plain.stdout, plain.stderr)
    assert [path.name for path in project.folder.iterdir()] == ["train.py"]


@pytest.mark.thorough
def test_an_error_swallowed_in_a_late_thread_still_fails_the_run(project):
    ending = """
        import cudadoc, threading
        print(cudadoc.status(), cudadoc.watch(guard=True)(cudadoc.status)(), cudadoc.status())
        threading.Timer(0.1, swallow).start()
        sys.exit(0)
    """
    result = project.cudadoc("run", "--report-dir", "train.py/impossible", project.write("train.py", PRELUDE, ending))
    assert (result.returncode, result.stdout) == (1, "watching guarding watching\n")
    assert HEADLINE in result.stderr
    assert "cannot save a report in" in result.stderr
    the_report(project)


def test_the_guard_fails_a_run_that_swallowed_its_error(project):
    project.write("train.py", PRELUDE, "swallow()\nprint(step(1).item() > 0)")
    result = project.cudadoc("run", "--guard", "-m", "train")
    assert (result.returncode, result.stdout) == (1, "True\n")
    the_report(project, evidence="guarded")


@linux_only
def test_an_abort_is_reported_before_the_command_returns(project):
    script = project.write("train.py", PRELUDE, "swallow()\nos.abort()")
    with project.start("-m", "cudadoc", "run", script) as process:
        assert process.wait(300) == -signal.SIGABRT
        assert the_report(project)["recovered"]
        assert HEADLINE in process.stderr.read()


@linux_only
@pytest.mark.thorough
def test_show_recovers_the_report_of_a_killed_run(project):
    script = project.write("train.py", PRELUDE, "swallow()\nprint('failed', flush=True)\ninput()")
    with project.start("-m", "cudadoc", "run", "--report-dir", "out", script) as process:
        assert process.stdout.readline() == "failed\n"
        assert project.cudadoc("show").returncode == 1  # it is still running
        process.kill()
        assert process.stdout.read() == ""
    shown = project.cudadoc("show")
    assert shown.stdout.startswith(HEADLINE)
    assert "recovered" in shown.stdout
    assert the_report(project, "out")["recovered"]


@pytest.mark.colab
def test_watch_blocks(project):
    blocks = """
        import cudadoc, psutil
        from cudadoc.capture.watcher import Watcher
        statuses = cudadoc.status(), cudadoc.watch(guard=True)(cudadoc.status)(), cudadoc.status()
        assert statuses == ("off", "guarding", "off")
        with cudadoc.watch():
            step(1)
            outer = Watcher.active()
            with cudadoc.watch(guard=True), contextlib.suppress(IndexError):
                assert Watcher.active() is outer
                torch.zeros(3)[torch.tensor([3])]
            assert len(outer.devices) == 1
        assert (Watcher.active(), cudadoc.last_report(), psutil.Process().children()) == (None, None, [])

        with contextlib.suppress(cudadoc.BadValueError):
            cudadoc.watch(guard=True, report_dir="guarded")(step)(7)
        print(cudadoc.last_report().finding.evidence, step(1).item() > 0)

        with cudadoc.watch(report_dir="recorded"):
            with cudadoc.watch():
                swallow()
            sys.exit(0)
    """
    result = project.python(project.write("train.py", PRELUDE, blocks))
    assert (result.returncode, result.stdout) == (1, "guarded True\n"), result.stderr
    assert result.stderr.count(f"cudadoc: {HEADLINE}") == 2
    the_report(project, "guarded", "guarded")
    the_report(project, "recorded")


@linux_only
def test_an_abort_in_a_watch_block_is_reported_by_its_helper(project):
    script = project.write("train.py", PRELUDE, "import cudadoc\nwith cudadoc.watch():\n swallow()\n os.abort()")
    result = project.python(script)
    assert result.returncode == -signal.SIGABRT
    assert HEADLINE in result.stderr
    assert the_report(project)["recovered"]


@pytest.mark.simulated
@pytest.mark.thorough
def test_a_foreign_kernel_gets_no_finding(project):
    foreign = "import ctypes\nstep(1).item()\nctypes.CDLL(None).simcuda_fail(710, b'custom kernel')"
    assert project.cudadoc("run", project.write("train.py", PRELUDE, foreign)).returncode == 1
    [report] = project.reports()
    assert report["finding"] is None
    assert "device-side assert" in report["error"]["message"]
