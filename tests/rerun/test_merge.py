"""What a result means for a report."""

import copy
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cudadoc.report import Error, Finding, Replay, Report, Scan, Site, TensorInfo
from cudadoc.report.replay import ReplayState
from cudadoc.rerun.job import Outcome
from cudadoc.rerun.merge import with_replay, with_scan

LINE = Site("rows = table(ids)", 3, 2)
RECORDED = Finding("aten::embedding", "embedding", "recorded", LINE, 50, 1, [50], [[0]], runs=0)
RECORDED.tensors = [TensorInfo("indices", [4], "int64")]
REPLAYED = replace(RECORDED, evidence="replayed")


def report_of(finding, **fields):
    return Report(Error("RuntimeError", "assert"), finding, **fields)


def met(finding, **fields):
    return Outcome("reproduced", start="cell", finding=finding, **fields)


@given(st.sampled_from(ReplayState.__args__), st.sampled_from([None, RECORDED, REPLAYED]), st.integers(50, 51))
def test_merging_changes_nothing_that_it_is_given(state, known, value):
    found = replace(REPLAYED, bad_values=[value]) if state == "reproduced" else None
    given_values = report_of(known, notes=["a"]), Outcome(state, start="cell", finding=found)
    copies = copy.deepcopy(given_values)

    merged = with_replay(*given_values, ["a"])

    assert given_values == copies
    assert merged.finding is None or all(merged.finding is not each for each in (known, found))
    assert known is not RECORDED or merged.finding == RECORDED


def test_a_first_finding_takes_away_only_the_notes_on_why_there_was_none():
    report = report_of(None, notes=["The recorder was off.", "The variables could not be saved."])

    merged = with_replay(report, met(REPLAYED), ["The recorder was off."])

    assert (merged.finding, merged.notes) == (REPLAYED, ["The variables could not be saved."])


def test_a_stopped_run_leaves_the_earlier_result():
    report = report_of(RECORDED, replay=Replay("reproduced"), scan=Scan("done", offender_count=3))
    stopped = Outcome("cancelled")

    assert with_replay(report, stopped) == with_scan(report, Scan("cancelled")) == report
    assert with_scan(report, Scan("timed_out")).scan == report.scan
    assert with_replay(report_of(RECORDED), stopped).replay.state == "cancelled"


@pytest.mark.parametrize(("bound", "state", "site"), [(50, "reproduced", LINE), (9, "not_reproduced", None)])
def test_a_call_seen_in_compiled_code_gets_its_line_from_the_replay(bound, state, site):
    compiled = replace(RECORDED, site=Site("def forward(self, ids):", 2, 2), call="index_select", bound=bound)

    merged = with_replay(report_of(compiled), met(REPLAYED))

    assert (merged.replay.state, merged.replay.detail is None) == (state, state == "reproduced")
    assert merged.finding.site == (site or compiled.site)


@pytest.mark.parametrize(
    ("fields", "count", "is_marked"),
    [
        ({"matches_record": False}, None, False),
        ({"matches_record": True}, 1, False),
        ({"matches_record": True, "drew": True}, 1, True),
        ({"matches_record": True, "approximate": ["Zeros stood in."]}, 1, True),
    ],
)
def test_recorded_extremes_are_completed_only_from_an_argument_that_has_them(fields, count, is_marked):
    once = with_replay(report_of(replace(RECORDED, bad_count=None)), met(REPLAYED, **fields))
    twice = with_replay(once, met(REPLAYED, **fields))

    assert once.finding.bad_count == count
    assert ["are the replay's" in note for note in twice.notes] == [True] * is_marked


def test_values_that_a_replay_counted_are_never_called_the_gpus():
    counted = with_replay(report_of(replace(RECORDED, bad_count=None)), met(REPLAYED, matches_record=True, drew=True))

    merged = with_replay(counted, met(replace(REPLAYED, bad_values=[51])))

    assert merged.replay.detail == "It met 51 on run 1 of that operator. An earlier replay's values are shown."


def test_the_recorded_values_stand_when_the_replay_meets_others():
    merged = with_replay(report_of(RECORDED), met(replace(REPLAYED, bad_values=[51])))

    assert (merged.finding.bad_values, merged.replay.state) == ([50], "reproduced")
    assert "It met 51" in merged.replay.detail


def test_a_bad_integer_is_not_put_down_to_rounding():
    assert "round" not in with_replay(report_of(RECORDED), Outcome("not_reproduced")).replay.detail
