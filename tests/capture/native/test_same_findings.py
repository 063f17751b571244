"""Protection's own tests and the cases, again with the native check in front. test_opinfo.py takes both paths."""

import inspect

import pytest

from tests import gpu
from tests.capture import forks, test_protection, test_static_cache
from tests.capture.native.building import needs_compiler
from tests.case import CASES
from tests.kernel import LOAD_PROTECTED, Notebook

pytestmark = needs_compiler
IN_CI = ("mask_void_255", "raw_item_ids_in_dict", "pyg_one_based_edges", "regression_head_for_classes")


@pytest.mark.colab
@pytest.mark.parametrize(
    "test",
    [
        test_protection.test_every_call_that_asserts_is_stopped,
        test_protection.test_the_error_is_torchs_own_kind_and_ends_at_the_failing_call,
        test_protection.test_a_bad_call_that_the_gpu_would_survive_is_as_without_cudadoc,
        test_protection.test_a_process_group_of_one_rank_is_protected,
        test_protection.test_switching_and_closing_leave_other_threads_alone,
        test_static_cache.test_one_wait_for_each_token_and_no_stale_judgement,
        test_protection.test_a_stopped_call_writes_nothing_and_draws_nothing,
        test_protection.test_float16_weights_whose_sum_overflows,
        test_protection.test_the_evidence_is_whole_at_any_size,
        test_protection.test_swallowed_stops_and_those_of_other_threads_are_reported,
        test_protection.test_a_foreign_assert_is_no_stop_and_no_fault,
        test_protection.test_neither_a_stop_nor_its_report_holds_gpu_memory,
    ],
    ids=lambda test: test.__name__,
)
def test_rules(test):
    if gpu.kind() != "simulated" and "simulated" in [mark.name for mark in getattr(test, "pytestmark", [])]:
        pytest.skip("needs the simulated GPU")
    assert forks.passed(forks.run(inspect.unwrap(test), {}, CUDADOC_NATIVE="now"))


@pytest.fixture(scope="module")
def kernel():
    if gpu.kind() == "none":
        pytest.skip("needs a GPU, real or simulated")
    with Notebook(CUDADOC_NATIVE="now") as notebook:
        assert "native path" in notebook.ok(LOAD_PROTECTED, "%config CudaDoc.snapshot = False", "%cudadoc").shown
        yield notebook


@pytest.mark.kernel
@pytest.mark.parametrize(
    "case",
    [each if each.name in IN_CI else pytest.param(each, marks=pytest.mark.thorough) for each in CASES],
    ids=lambda case: case.name,
)
def test_cases(kernel, case):
    kernel.ok("%reset -f")
    finding = case.run(kernel).reports[-1]["finding"]
    assert case.differences(finding) == [] and finding["evidence"] == "protected"
    assert kernel.value("torch.ones(3).cuda().sum().item()") == 3
