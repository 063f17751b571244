"""The GPU check's own machinery. CI runs its trials through `make gpu-check`."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import psutil
import pytest

from cudadoc.selfcheck import GpuTrial
from tools.gpu_check import plan, schedule, wheels

ROOT = Path(__file__).parents[1]
TRIALS = """
import os, subprocess, sys, time
from cudadoc.selfcheck import row

def passes():
    row("a | b", True, "two\\nlines")

def aborts():
    row("before the abort", True, "")
    print("RuntimeError: the cause", file=sys.stderr, flush=True)
    os._exit(9)

def hangs():
    kernel = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
    row("kernel", None, kernel.pid)
    time.sleep(600)
"""


@pytest.fixture
def check(tmp_path):
    (tmp_path / "made_up.py").write_text(TRIALS)

    def make(name, seconds=60, needs=()):
        trial = GpuTrial(
            f"made_up:{name}", most_seconds=seconds, variables={"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
        )
        return plan.Check(plan.ESSENTIAL, "driver", name, trial, needs)

    return make


def run(checks, out, jobs=2, seconds=120, simulated=False):
    status = schedule.run(checks, simulated, out, jobs, time.monotonic(), seconds)
    return status, json.loads((out / "results.json").read_text()), (out / "results.md").read_text()


def has_ended(pid):
    """A killed process takes a moment to go."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process, deadline = psutil.Process(pid), time.monotonic() + 30
        while process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
    return True


def test_a_crash_or_a_hang_is_a_difference_and_keeps_its_rows(check, tmp_path):
    status, results, text = run([check("hangs", seconds=6), check("aborts"), check("passes")], tmp_path)

    assert status == 1
    assert [trial["status"] for trial in results["trials"]] == ["timed out", 9, 0]
    assert "| before the abort | ok |" in text
    assert "| aborts ran to its end | **DIFFERENT** | exit status 9 RuntimeError: the cause |" in text
    assert "| a / b | ok | two lines |" in text
    assert "simulated" not in text
    assert has_ended(int(results["trials"][0]["rows"][0]["seen"]))


def test_what_was_left_out_is_listed_and_is_no_difference(check, tmp_path):
    checks = [check("passes", needs=("no_such_package",)), check("hangs"), check("passes")]

    status, results, text = run(checks, tmp_path, jobs=1, seconds=6, simulated=True)

    assert status == 0
    assert [trial["status"] for trial in results["trials"]] == ["not run", "cut off", "not run"]
    assert "| passes | noted | not run: it needs no_such_package |" in text
    assert results["simulated"] and "This ran on the simulated GPU" in text


def test_a_run_without_any_result_is_no_success(check, tmp_path):
    assert run([check("passes")], tmp_path, seconds=0)[0] == 2


def test_results_are_on_disk_while_a_trial_still_runs(check, tmp_path, monkeypatch):
    save, seen = schedule.Results.save, []

    def save_and_interrupt(self, finished=False):
        save(self, finished)
        if not seen and "| kernel |" in (text := (tmp_path / "results.md").read_text()):
            seen.append(text)
            raise KeyboardInterrupt

    monkeypatch.setattr(schedule.Results, "save", save_and_interrupt)
    _, results, _ = run([check("hangs")], tmp_path)

    assert "had not finished" in seen[0]
    assert has_ended(int(results["trials"][0]["rows"][0]["seen"]))


def test_the_plan_for_a_real_gpu_names_real_functions_and_times_alone(tmp_path):
    checks = plan.checks(False, 1, tmp_path)

    assert {check.section for check in checks} == set(plan.SECTIONS)
    assert all(check.stage.alone == (check.section in ("steps", "waiting")) for check in checks)
    for check in checks:
        module, name = check.trial.function.split(":")
        assert f"\ndef {name}(" in (ROOT / f"{module.replace('.', '/')}.py").read_text()


def test_the_first_section_passes_on_the_rows_of_the_self_check(tmp_path):
    trial = plan.checks(False, 1, tmp_path)[0].trial
    (tmp_path / "torch.py").write_text("raise ImportError('a broken build')")
    trial.variables = {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}

    assert trial.run().status == 0, trial.errors
    assert "a broken build" in trial.rows[1].seen


def test_the_wheels_cover_what_cudadoc_depends_on():
    declared = (ROOT / "pyproject.toml").read_text().partition("\ndependencies = [")[2].partition("\n]")[0]
    gathered = {package.partition("=")[0] for package in wheels.PACKAGES}

    assert set(re.findall(r'^    "(\w+)', declared, re.MULTILINE)) - gathered == {"torch"}


def test_wheels_are_unpacked_only_where_a_package_is_missing(tmp_path, monkeypatch):
    assert wheels.supply(tmp_path, tmp_path / "site") == []
    monkeypatch.setattr(wheels, "NEEDED", ["absent"])
    with pytest.raises(SystemExit, match=r"lacks absent(.|\n)*make gpu-wheels"):
        wheels.supply(tmp_path, tmp_path / "site")
    with zipfile.ZipFile(tmp_path / "absent-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("absent.py", "")

    (site,) = wheels.supply(tmp_path, tmp_path / "site")

    assert os.listdir(site) == ["absent.py"]


def test_an_unknown_section_is_named(needs_gpu, tmp_path):
    command = [sys.executable, "-m", "tools.gpu_check", "cassis", "--out", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "There is no section 'cassis'. The sections are self-check," in done.stderr
