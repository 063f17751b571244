"""Where the GPU dies: with the recorder, in a script, and with nothing recorded."""

import json

from tests import gpu
from tests.kernel import LOAD

DATA = """
import torch
labels = torch.arange(90) % 3
labels[[41, 80]] = 7
data = torch.utils.data.TensorDataset(labels)
"""
TRAIN = """
for step, (y,) in enumerate(torch.utils.data.DataLoader(data, 4)):
    loss = torch.nn.functional.cross_entropy(torch.zeros(len(y), 3, device="cuda"), y.cuda())
    if step % 8 == 7:
        loss.item()
"""


def test_a_script_names_the_sample(needs_gpu, tmp_path):
    (tmp_path / "train.py").write_text(DATA + TRAIN)

    done = gpu.run_python("-m", "cudadoc", "run", str(tmp_path / "train.py"), CUDADOC_HOME=tmp_path)

    (stored,) = (tmp_path / "reports").glob("*.json")
    finding = json.loads(stored.read_text())["finding"]
    assert (finding["evidence"], finding["origin"]["samples"]) == ("recorded", [41])
    assert "sample 41 of data" in done.stderr


def test_a_finding_that_only_the_replay_made_can_be_scanned(notebook):
    notebook.ok(f"{LOAD}\n%config CudaDoc.record = False", DATA)
    assert notebook.run(TRAIN).reports[0]["finding"] is None

    assert notebook.report("replay")["finding"]["origin"]["samples"] == [41]
    scan = notebook.ok("%cudadoc scan").reports[-1]["scan"]

    assert ([offender["index"] for offender in scan["offenders"]], scan["conclusive"]) == ([41, 80], True)


def test_a_dataset_on_a_lost_gpu_is_scanned_as_it_was_saved_and_the_scan_says_so(notebook):
    notebook.ok(LOAD, DATA.replace("(labels)", "(labels.cuda())"))
    notebook.run(TRAIN)

    scan = notebook.ok("%cudadoc scan").reports[-1]["scan"]

    assert [offender["index"] for offender in scan["offenders"]] == [41, 80]
    assert "as it was saved at the failure" in scan["detail"]
    assert [path for path in (notebook.home / "scratch").rglob("*") if path.is_file()] == []
