"""%load_ext cudadoc after the GPU has died."""

import pytest

from tests.kernel import LOAD


@pytest.mark.colab
def test_only_the_cells_that_the_failing_one_needs_are_replayed(notebook):
    notebook.ok(
        "import torch",
        "labels = torch.tensor([0, 1, 2]).cuda()",
        "unrelated = 1\nassert __import__('os').environ.get('CUDA_VISIBLE_DEVICES') != '-1', 'replayed'",
        "def loss():\n    return torch.nn.functional.cross_entropy(scores, labels)",
        "labels[1] = 9",
        "print(labels.max())",
        "scores = torch.randn(3, 3).cuda()",
    )
    notebook.run("loss().item()")
    notebook.ok("!echo installing")

    shown = notebook.ok(LOAD).reports[0]
    report = notebook.report("replay")

    assert (shown["finding"], shown["context"]) == (None, "lost")
    assert report["replay"]["cells"] == [1, 2, 4, 5, 7]
    assert (report["finding"]["site"]["cell"], report["finding"]["bad_values"]) == (4, [9])
    assert "labels[1] = 9" in [step["site"]["code"] for step in report["finding"]["origin"]["trail"]]


@pytest.mark.thorough
def test_the_bad_call_may_lie_in_the_cell_before_the_error(notebook):
    notebook.ok("import torch", "hot = torch.nn.functional.one_hot(torch.tensor([4]).cuda(), 4)")
    notebook.run("torch.ones(2).cuda().sum().item()")
    notebook.ok(LOAD)

    finding = notebook.report("replay")["finding"]

    assert (finding["call"], finding["site"]["cell"]) == ("one_hot", 2)


def test_the_cell_that_loads_cudadoc_may_fail_itself(notebook):
    result = notebook.run(f"{LOAD}\nimport torch\ntorch.ones(2).cuda()[torch.tensor([2]).cuda()]")

    assert result.reports[0]["finding"]["site"]["line"] == LOAD.count("\n") + 3
    assert notebook.report("replay")["replay"]["state"] == "reproduced"
