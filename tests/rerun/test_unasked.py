"""A replay that nobody asked for starts only if it can add something and finish, and cannot change a file."""

import sys
from pathlib import Path

import pytest

from tests import gpu
from tests.sandbox.conftest import LACKING

BAD = "torch.ones(3).cuda()[torch.tensor([3]).cuda()].cpu()"
LOAD = "%load_ext cudadoc\n%config CudaDoc.protect = False\n%config CudaDoc.auto_replay_seconds = 300"


def test_it_is_not_started_when_it_plainly_cannot_finish(notebook):
    notebook.ok(LOAD, "import torch\ntable = torch.nn.Embedding(10**5, 100).cuda()")
    cell = "for step in range(2000):  # training\n    table(torch.tensor([step // 1999 * 10**5]).cuda()).cpu()"

    replay = notebook.run(cell).reports[-1]["replay"]

    assert replay["state"] == "not_run"
    assert "No replay was started, as it would take more than 42 seconds" in replay["detail"]


@pytest.mark.skipif(sys.platform != "linux", reason="it takes system calls away from Linux")
@pytest.mark.parametrize(
    ("lacking", "state"), [(["landlock"], "reproduced"), (["landlock", "listener"], "not_run")], ids=["one", "both"]
)
def test_on_linux_without_landlock_it_starts_only_if_a_listener_guards_the_files(notebook, lacking, state):
    more_time = "import cudadoc.notebook.failure\ncudadoc.notebook.failure._UNASKED_SECONDS = 300"  # for a busy machine
    notebook.ok(LACKING.format(lacking=lacking), LOAD, "import torch", more_time)

    result = notebook.run(f"ctypes.CDLL(None).mkdir(b'made%d' % os.getpid(), 0o700)\n{BAD}")

    assert result.reports[-1]["replay"]["state"] == state
    assert len(list(notebook.folder.iterdir())) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="it disguises Linux")
def test_on_macos_it_waits_for_a_click_and_says_what_may_be_written(needs_gpu, start_notebook):
    site = Path(__file__).parents[1] / "portability" / "site"
    notebook = start_notebook(PRETENDED_PLATFORM="darwin", PYTHONPATH=f"{site}:{gpu.environment().get('PYTHONPATH')}")
    notebook.ok(LOAD, "import ctypes, torch")
    cell = f"ctypes.CDLL(None).mkdir(b'made' + b'_again' * ctypes._os.path.exists('made'), 0o700)\n{BAD}"

    result = notebook.run(cell)

    assert {report["replay"]["state"] for report in result.versions} == {"not_run"}
    assert "cannot guard your files" in result.shown
    assert [path.name for path in notebook.folder.iterdir()] == ["made"]
    replay = notebook.report("replay")["replay"]
    assert (replay["state"], replay["containment"]) == ("reproduced", "partial")
