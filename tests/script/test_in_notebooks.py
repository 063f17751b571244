"""Several devices, launchers and `watch` blocks in a kernel that has the extension loaded."""

import sys

import pytest

from tests.kernel import LOAD
from tests.script.test_jobs import free_port

IMPORTS = "import cudadoc, torch, torch.nn.functional as F"


@pytest.mark.simulated
@pytest.mark.colab
def test_data_parallel(start_notebook):
    notebook = start_notebook(SIMCUDA_DEVICES=2)
    model = """
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(10, 2)
    def forward(self, ids):
        return self.table(ids)
net = torch.nn.DataParallel(Net().cuda())"""
    notebook.ok(LOAD, IMPORTS, model, "net(torch.tensor([1, 2, 2, 4]).cuda()).sum().backward()")
    assert notebook.value("net.module.table.weight.grad[:5, 0].tolist()") == [0, 1, 2, 0, 1]

    [guarded] = notebook.run("%%cudadebug\nnet(torch.tensor([1, 2, 3, 11]).cuda())").reports
    [recorded] = notebook.run("net(torch.tensor([1, 2, 3, 12]).cuda()).sum().item()").reports
    for finding, value in ((guarded["finding"], 11), (recorded["finding"], 12)):
        assert (finding["bad_values"], finding["device"]) == ([value], "cuda:1")
        assert finding["site"]["code"] == "return self.table(ids)"


@pytest.mark.simulated
@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.thorough
def test_accelerates_notebook_launcher(start_notebook):
    notebook = start_notebook(SIMCUDA_DEVICES=2, GLOO_SOCKET_IFNAME="lo")
    train = """
import accelerate, os, pathlib
def train(label):
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    torch.cuda.set_device(rank)
    labels = torch.tensor([0, label if rank else 1], device="cuda")
    loss = F.cross_entropy(torch.zeros(2, 5, device="cuda"), labels)
    total = torch.tensor(loss.item())
    torch.distributed.all_reduce(total)
    pathlib.Path(f"done{rank}").write_text(f"{total:.2f}")"""
    launch = "accelerate.notebook_launcher(train, ({},), num_processes=2, use_port='{}')"
    assert notebook.ok(LOAD, IMPORTS, train, launch.format(1, free_port())).reports == []
    assert [path.read_text() for path in notebook.folder.glob("done*")] == ["3.22", "3.22"]

    result = notebook.run(launch.format(9, free_port()))
    [report] = result.reports
    assert result.error
    assert (report["finding"]["bad_values"], report["finding"]["device"]) == ([9], "cuda:1")
    assert report["finding"]["site"]["code"].startswith("loss = F.cross_entropy(")


def test_a_watch_block_shares_the_extensions_watcher(notebook):
    lookup = "torch.zeros(3, device='cuda')[torch.tensor([{}], device='cuda')]"
    notebook.ok(LOAD, IMPORTS, "from cudadoc.capture.watcher import Watcher\nown = Watcher.active()")
    block = f"with cudadoc.watch(guard=True, report_dir='out'):\n  assert Watcher.active() is own\n  {lookup.format(3)}"
    result = notebook.run(block)
    assert [report["finding"]["evidence"] for report in result.reports] == ["guarded"]
    assert "cudadoc:" not in result.text
    assert len(list(notebook.folder.glob("out/*.json"))) == 1

    result = notebook.run(f"with cudadoc.watch():\n  for index in (0, 1, 4):\n    {lookup.format('index')}")
    [report] = result.reports
    assert (report["finding"]["evidence"], report["finding"]["runs"]) == ("recorded", 2)  # each call was seen once
