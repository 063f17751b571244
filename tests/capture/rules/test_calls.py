"""Each rule names the user's call, and gives positions in the shape that the user passed."""

import contextlib
from functools import partial

import pytest

from cudadoc.capture.evidence import verdict
from cudadoc.capture.watcher import Watcher
from cudadoc.report import Error, Report
from cudadoc.report.render import to_text
from tests.capture.forks import on_gpu
from tests.capture.rules.calls import ASSERTED, OTHERS, assert_matches, make
from tests.capture.watching import recorded, stopped

pytestmark = pytest.mark.colab
ALL = ASSERTED | OTHERS


@pytest.mark.parametrize("name", ALL)
def test_guard_on_cpu(name):
    with contextlib.closing(Watcher("test", guard=True)) as watcher:
        finding = stopped(watcher, lambda: make(ALL[name], "cpu"))
    assert_matches(finding, ALL[name])
    assert finding.site.code in to_text(Report.from_dict(Report(Error("", ""), finding).to_dict()))


@on_gpu
def test_guard_on_gpu():
    watcher = Watcher("test", guard=True)
    for bad in ALL.values():
        finding = stopped(watcher, lambda bad=bad: make(bad, "cuda"))
        assert_matches(finding, bad)
        assert finding.device == "cuda:0"


def test_a_finding_says_whether_the_gpu_checks_the_value():
    with contextlib.closing(Watcher("test", guard=True)) as watcher:
        findings = [stopped(watcher, partial(make, ALL[name], "cpu")) for name in ("multi_margin", "margin_grad")]
    assert [finding.unchecked for finding in findings] == [False, True]


@pytest.mark.parametrize("name", ASSERTED)
@on_gpu
def test_recorder(name):
    finding = recorded(Watcher("test"), lambda: make(ASSERTED[name], "cuda"))
    assert_matches(finding, ASSERTED[name])
    assert (finding.evidence, finding.device, finding.runs) == ("recorded", "cuda:0", 0)


@pytest.mark.parametrize(
    "name",
    ["embedding", "cross_entropy", "uint8", "bce_input", "multinomial", "empty_row", "bag_offsets", "masked_scatter"],
)
@on_gpu
def test_recorder_from_extremes_alone(name):
    verdict.WHOLE_BYTES, bad = 0, ASSERTED[name]
    finding = recorded(Watcher("test"), lambda: make(bad, "cuda"))
    assert (finding.bad_values, finding.bad_positions, finding.bad_count) == (bad.values, bad.positions, None)
