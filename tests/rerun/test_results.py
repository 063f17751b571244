"""What a replay adds to the report, in real kernels."""

import pytest

from tests.kernel import LOAD

MASKS = """
import torch
from torch import nn
masks = torch.zeros(8, 128, 128, dtype=torch.long)
masks[3, 5, 5:8] = 7
net = nn.Sequential(nn.Conv2d(1, 3, 1), nn.Dropout()).cuda()
def loss(masks):
    return nn.functional.cross_entropy(net(torch.ones(8, 1, 128, 128).cuda()), masks).item()
"""


def test_with_the_recorder_large_masks_get_the_replays_count_and_picture(notebook):
    notebook.ok(LOAD, MASKS)
    [recorded] = notebook.run("loss(masks.cuda())").reports

    report = notebook.report("replay")

    finding = report["finding"]
    assert recorded["finding"]["bad_count"] is None
    assert (finding["evidence"], finding["bad_count"], finding["picture"] is not None) == ("recorded", 3, True)
    assert "are the replay's" in report["notes"][-1]  # since the dropout drew other numbers


def test_masks_that_are_bad_in_other_places_in_the_replay_get_no_count(notebook):
    notebook.ok(LOAD, MASKS)
    replaying = "__import__('os').environ.get('CUDA_VISIBLE_DEVICES') == '-1'"
    notebook.run(f"loss(masks.cuda().roll(int({replaying}), 0))")

    report = notebook.report("replay")

    assert (report["replay"]["state"], report["finding"]["bad_count"]) == ("reproduced", None)


def test_a_finding_that_only_the_replay_made_can_be_scanned_for_and_reports_never_change(notebook):
    data = "loader = torch.utils.data.DataLoader([0, 1, 5, 2, 5, 0], 2)"
    notebook.ok(LOAD, "%config CudaDoc.record = False", f"import cudadoc, torch\n{data}")
    notebook.run("for ids in loader:\n    torch.ones(3).cuda()[ids.cuda()].cpu()")
    notebook.ok("first = cudadoc.last_report()")

    replayed = notebook.ok("second = cudadoc.replay()").versions
    scanned = notebook.ok("%cudadoc scan").versions

    assert [each["replay"]["state"] for each in replayed] == ["running", "reproduced"]
    assert [each["scan"]["state"] for each in scanned] == ["not_run", "running", "done"]
    assert [each["index"] for each in notebook.report()["scan"]["offenders"]] == [2, 4]
    assert notebook.value("[first.finding, first.replay.state, second.scan.state]") == [None, "not_run", "not_run"]


def test_data_parallel_cuts_the_batch_as_on_the_gpus_and_settings_hold(needs_gpu, start_notebook):
    notebook = start_notebook(SIMCUDA_DEVICES=2)
    setup = """
import sys, threading, torch
sys.turn = threading.Semaphore(0)
torch.distributions.Distribution.set_default_validate_args(False)
class Net(torch.nn.Module):
    def forward(self, rows, picks):
        torch.distributions.Normal(rows, -rows)
        in_thread = threading.current_thread() is not threading.main_thread()
        if in_thread and rows.device.index == 0:  # the second replica makes its call first
            sys.turn.acquire()
        try:
            return rows[picks]
        finally:
            if in_thread and rows.device.index == 1:
                sys.turn.release()
net = torch.nn.DataParallel(Net())
"""
    notebook.ok(LOAD, setup)
    if notebook.value("torch.cuda.device_count()") < 2:
        pytest.skip("needs two GPUs")
    notebook.run("net(torch.ones(4), torch.zeros(4).long()).sum().item(), net(torch.ones(4), torch.arange(4)).cpu()")

    report = notebook.report("replay")

    assert (report["replay"]["state"], report["replay"]["detail"]) == ("reproduced", None)
    assert (report["finding"]["bad_values"], report["finding"]["runs"]) == ([2, 3], 1)
