"""`cudadoc enable` and `cudadoc disable`, and the kernels that start in between."""

import subprocess
import sys

import pytest

from tests import gpu

FAILING = "import torch\ntorch.zeros(3).cuda()[torch.tensor([5]).cuda()].cpu()"


def command(name, folder):
    return gpu.run_python("-m", "cudadoc", name, IPYTHONDIR=folder)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.py")}


@pytest.mark.colab
def test_an_enabled_kernel_waits_for_torch_and_then_watches(needs_gpu, start_notebook, tmp_path):
    (tmp_path / "profile_default").mkdir()
    (tmp_path / "profile_default" / "ipython_config.py").write_text(
        "c.InteractiveShellApp.extensions = ['storemagic']\nc.CudaDoc.auto_replay = False\n"
    )
    before = files(tmp_path)
    assert [command("enable", tmp_path).returncode for _ in range(2)] == [0, 0]
    notebook = start_notebook(IPYTHONDIR=tmp_path)

    assert notebook.ok("%config CudaDoc.replay_seconds = 5", "%who_ls").shown == "[]"
    assert notebook.value("['torch' in __import__('sys').modules, __import__('cudadoc').status()]") == [
        False,
        "watching",
    ]
    finding = notebook.run(FAILING).reports[0]["finding"]
    assert (finding["bad_values"], finding["site"]["line"]) == ([5], 2)
    notebook.ok("%unload_ext cudadoc")
    assert notebook.value("__import__('cudadoc').status()") == "off"

    assert "no longer" in command("disable", tmp_path).stdout
    assert "was not enabled" in command("disable", tmp_path).stdout
    assert files(tmp_path) == before


def test_the_startup_file_does_nothing_where_cudadoc_is_not_installed(tmp_path):
    command("enable", tmp_path)
    (tmp_path / "cudadoc").mkdir()  # as a clone beside the notebook
    (startup,) = files(tmp_path)

    done = subprocess.run(
        [sys.executable, "-S", "-E", "-c", startup.read_text()], cwd=tmp_path, capture_output=True, check=False
    )

    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def test_a_profile_that_cannot_be_written_gets_a_message(tmp_path):
    (tmp_path / "profile_default").write_text("")

    done = command("enable", tmp_path)

    assert (done.returncode, done.stderr.startswith("cudadoc: cannot enable"), done.stdout) == (2, True, "")
