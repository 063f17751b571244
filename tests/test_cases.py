"""Every case in cases/, under protection, the guard, the recorder and the replay."""

import pytest
import torch

from tests.case import CASES
from tests.kernel import LOAD

ON_COLAB_TOO = {"bce_target_255_magics", "generator_and_closure"}
ALWAYS_REPLAYED = ON_COLAB_TOO | {
    "autocast_overflow_mining",
    "index_put_backward",
    "late_batch_workers_amp",
    "mask_void_255",
    "one_hot_next_cell",
}


def marks_of(case):
    if case.name in ON_COLAB_TOO:
        return [pytest.mark.colab]
    return [] if case.name in ALWAYS_REPLAYED else [pytest.mark.thorough]


PARAMETERS = [pytest.param(case, marks=marks_of(case), id=case.name) for case in CASES]


@pytest.fixture(autouse=True)
def libraries_work(case):
    if "torch_geometric" in case.cells[0] and not hasattr(torch.jit, "script"):
        pytest.skip("torch_geometric needs TorchScript, which this torch lacks")


@pytest.mark.colab
@pytest.mark.parametrize("evidence", ["protected", pytest.param("guarded", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_it_is_stopped_and_the_gpu_survives(guarded, case, evidence):
    if evidence == "protected":
        guarded.ok("%config CudaDoc.guard = False\n%config CudaDoc.protect = True")

    result = case.run(guarded)

    assert case.differences(result.reports[-1]["finding"]) == []
    assert result.reports[-1]["finding"]["evidence"] == evidence
    assert guarded.value("torch.ones(3).cuda().sum().item()") == 3


@pytest.mark.parametrize("case", PARAMETERS)
def test_the_recorder_reports_it_and_the_replay_finds_its_origin(notebook, case):
    notebook.ok(LOAD)

    result = case.run(notebook)
    replayed = notebook.report("replay")

    assert "fault of its own" not in result.text
    assert case.differences(result.reports[0]["finding"]) == []
    assert replayed["finding"]["evidence"] == "recorded"
    assert (replayed["replay"]["state"], replayed["replay"]["detail"]) == ("reproduced", None)
    assert case.marked["origin"] in [step["site"]["code"] for step in replayed["finding"]["origin"]["trail"]]
