"""PyTorch's own range errors, in a kernel that has no GPU."""

import json
import re

import pytest

from tests.kernel import LOAD_PROTECTED, Notebook

pytestmark = pytest.mark.kernel

DATA = """
import torch, torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
X, Y = torch.randn(64, 4), torch.arange(64) % 3
Y[13] = 3
loader, head, table = DataLoader(TensorDataset(X, Y), 8), nn.Linear(4, 3), torch.ones(3, 2)"""
BODIES = {
    "cross_entropy": "x = x * 2\n    nn.CrossEntropyLoss()(head(x), y)",
    "embedding": "with torch.inference_mode():\n        nn.Embedding(3, 2)(y + 0)",
    "index": "if table[y].sum() < 0:\n        break",
    "index_put": "table[y] = torch.ones(2)",
    "gather": "F.dropout(head(x)).gather(1, y[:, None]).mean()",
    "one_hot": "[F.one_hot(y, count) for count in (4, 3)]",
}
SILENT = [
    "try: nn.Embedding(3, 2)(Y)\nexcept IndexError: pass",
    "[1, 2][5]",
    "table[5]",
    "head(torch.ones(7))",
    "list(TensorDataset(X))",
    "raise IndexError('Target 3 is out of bounds.')",
    "table[torch.randint(0, 9, (99,))]",  # a second run gives other values
    "ids = torch.arange(4)\ntable[ids.add_(1)]",
]


@pytest.fixture(scope="module")
def kernel():
    with Notebook(CUDA_VISIBLE_DEVICES="") as notebook:
        notebook.ok(LOAD_PROTECTED, DATA)
        yield notebook


@pytest.mark.colab
@pytest.mark.parametrize("call", BODIES)
def test_the_report_names_the_line_and_the_sample(kernel, call):
    result = kernel.run(f"for x, y in loader:\n    {BODIES[call]}")
    report = kernel.report()
    finding = report["finding"]
    assert re.match("IndexError|RuntimeError", result.error) and "cudadoc" not in result.error
    assert (finding["call"], finding["bad_values"], finding["bad_positions"][0][0]) == (call, [3], 5)
    assert finding["site"]["code"] in BODIES[call] and finding["origin"]["samples"] == [13]
    assert report["advice"] and report["resume"] is None
    assert not re.search("GPU|restart", json.dumps([result.bundles, kernel.widgets]))


def test_a_fix_is_tried_though_no_variable_held_the_dataset(kernel):
    kernel.ok("labels = torch.arange(64) % 3 + 1")
    kernel.run("for x, y in DataLoader(TensorDataset(X, labels), 8):\n    F.cross_entropy(head(x), y)")
    assert kernel.report()["finding"]["origin"]["samples"] == [2, 5]
    report = kernel.report("replay")
    assert (report["replay"]["state"], report["advice"][0]["cause"]) == ("reproduced", "labels_one_based")
    assert report["advice"][0]["trial"] == "passed", report["advice"]


@pytest.mark.parametrize("cell", SILENT)
def test_what_is_not_proven_gets_no_report(kernel, cell):
    assert not kernel.run(cell).reports


def test_running_the_statement_again_changes_nothing(kernel):
    kernel.ok("calls = []\ndef ids():\n    calls.append(open('log', 'a').write('x'))\n    return Y")
    state = kernel.value("torch.get_rng_state().sum().item()")
    assert kernel.run("table[ids()]").reports
    assert kernel.value("[calls, open('log').read(), torch.get_rng_state().sum().item()]") == [[1], "x", state]


def test_without_a_sandbox_only_torchs_own_code_runs_again(kernel):
    kernel.ok("from cudadoc.sandbox import forked\nwas, forked.AVAILABLE = forked.AVAILABLE, False")
    own, users = kernel.run("nn.BCELoss()(Y.float(), X[:, 0].sigmoid())"), kernel.run("table[Y]")
    kernel.ok("forked.AVAILABLE = was")
    assert (own.reports[0]["finding"]["bad_values"], users.reports) == ([2, 3], [])
    assert kernel.run("table[Y]").error.startswith("IndexError")  # the guard is off again


def test_a_slip_on_the_cpu_keeps_the_offer_to_resume(notebook):
    notebook.ok(LOAD_PROTECTED, DATA, "head = head.cuda()")
    notebook.run("for x, y in loader:\n    F.cross_entropy(head(x.cuda()), y.cuda())")
    [aside] = notebook.run("F.one_hot(y, 3)").reports
    assert aside["finding"]["evidence"] == "raised"
    assert notebook.ok("%cudadoc resume") and notebook.report()["resume"]["state"] == "done"


def test_labels_that_a_dataset_reads_are_not_filtered_without_its_inputs(kernel):
    kernel.ok(
        DATA, "class Rows:\n    __len__ = X.__len__\n    def __getitem__(self, n): return X[n], F.one_hot(Y[n], 3)"
    )
    kernel.run("for x, y in DataLoader(Rows(), 8): pass")
    assert kernel.report()["advice"] and "keep" not in str([each["fix"] for each in kernel.report()["advice"]])
