"""What is specific to Linux has a fallback. See site/sitecustomize.py for how far the pretence goes."""

import json
import os
import sys
from pathlib import Path

import psutil
import pytest

from tests import gpu
from tests.kernel import LOAD

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it disguises Linux")

DATA = """
import os, torch, torch.nn.functional as F
net = torch.nn.Linear(4, 3).cuda()
samples = [(torch.ones(4), 3 if number == 5 else 0) for number in range(8)]
loader = torch.utils.data.DataLoader(samples, 4)
"""
LOSS = "F.cross_entropy(net(x.cuda()), y.cuda()).item()"
TRAINING = f"""
with open("log.txt", "a") as log:
    log.write("started ")
for x, y in loader:
    {LOSS}
"""


@pytest.fixture(params=["win32", pytest.param("darwin", marks=pytest.mark.thorough)])
def pretence(request, needs_gpu):
    folders = [str(Path(__file__).with_name("site")), gpu.environment().get("PYTHONPATH")]
    return {"PRETENDED_PLATFORM": request.param, "PYTHONPATH": os.pathsep.join(filter(None, folders))}


def test_a_notebook_is_diagnosed_replayed_and_restored(pretence, start_notebook):
    notebook = start_notebook(**pretence)
    notebook.ok(LOAD, DATA)
    weights = notebook.value("net.weight.tolist()")

    [recorded] = notebook.run(TRAINING).reports
    replayed = notebook.report("replay")

    assert (recorded["finding"]["evidence"], recorded["finding"]["site"]["code"]) == ("recorded", LOSS)
    assert "it is used on Linux only" in notebook.ok("%cudadoc").shown
    assert replayed["replay"]["state"] == "reproduced", replayed["replay"]
    assert [each["index"] for each in notebook.ok("%cudadoc scan").reports[-1]["scan"]["offenders"]] == [5]
    assert (notebook.folder / "log.txt").read_text() == "started "

    notebook.restart()
    notebook.ok(LOAD, "%cudadoc restore")

    assert notebook.value("net.weight.tolist()") == weights
    # Windows cannot replace a mapped file, so the next failure could save nothing.
    mapped = psutil.Process(notebook.value("os.getpid()")).memory_maps()
    assert not [each.path for each in mapped if each.path.startswith(str(notebook.home))]


@pytest.mark.parametrize("pretence", ["win32"], indirect=True)  # scripts take the same path on macOS, which lacks less
def test_a_script_is_diagnosed(pretence, tmp_path):
    (tmp_path / "train.py").write_text(DATA + TRAINING)
    variables = pretence | {"CUDADOC_HOME": tmp_path / "home", "cwd": tmp_path}

    done = gpu.run_python("-m", "cudadoc", "run", "train.py", **variables)
    shown = gpu.run_python("-m", "cudadoc", "show", "--json", **variables)

    assert done.returncode == 1
    assert "cudadoc: cross_entropy got label 3" in done.stderr
    assert json.loads(shown.stdout)[0]["finding"]["site"]["code"] == LOSS
