"""What a report says."""

import copy

import pytest
import torch

from cudadoc.report import Origin, Replay, Scan, Site, Step
from cudadoc.report.render import headline, reminder, to_html, to_markdown, to_text
from cudadoc.report.render.html import sections_html
from cudadoc.report.render.outline import changes
from cudadoc.report.render.text import sections_text
from tests.report.render import samples
from tests.report.render.hostile import Page
from tests.report.render.samples import report_on

FULL = """\
cross_entropy got label 30, but the model has 27 classes (valid: 0 to 26, or -100 to ignore)

  In [7], line 4, in train_step
    loss = criterion(net(images), masks)
           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^

  What to do:
    Fix that mask, or ignore the value.
        nn.CrossEntropyLoss(ignore_index=30)
    Not tried.

  The GPU is unusable until the kernel restarts. After that, %cudadoc restore brings back net and optimizer.

  Where it came from:
    The value was already in sample 1804 of train_set.

  Around [2, 10, 20]:  0  0  0  0  >30<  >30<  >30<  0  0

  The traceback points at total += loss.item() (In [7], line 8), which only noticed the failure.
  The replay on CPU reproduced the failure (3.2 s).

  How the value got here:
    In [7], line 3: copied
      masks = masks.cuda()

  Shapes and values:
    target  int64    (4, 32, 32)      6 of 4,096 bad: 30 at [2, 10, 20], [2, 10, 21], [2, 10, 22], ...
    input   float32  (4, 27, 32, 32)  the 27 comes from net.head.out_channels
    These are the values that the GPU received. They run from 0 to 30 (11 distinct)."""


def test_a_full_report_reads_as_fault_fix_sample_and_the_rest():
    assert to_text(samples.mask()) == FULL


@pytest.mark.parametrize(
    ("values", "kind", "low", "high", "expected"),
    [
        ([3, 9, 12], "token", 0, 8, "f got ids 9 and 12, but the table has 9 rows (valid: 0 to 8)"),
        ([0, 1], "label", 0, 0, "f got label 1, but the model has 1 class (valid: only 0)"),
        ([5, 6, 7, 8], "index", -5, 4, "f got indices 5, 6, ..., 8, but the size is 5 (valid: -5 to 4)"),
        (range(5, 99), "index", 0, 4, "f got indices 5, 6 and more, but the size is 5 (valid: 0 to 4)"),
        ([1.0000001], "probability", 0, 1, "f got 1.00000012 in x, but probabilities must lie between 0 and 1"),
        ([torch.nan], "weight", 0, None, "f got NaN in x, but sampling weights must be finite and not negative"),
        (
            [-2, -1, 0.5, 3, 4, torch.nan],
            "probability",
            0,
            1,
            "f got values such as -2, 4 and NaN in x, but probabilities must lie between 0 and 1",
        ),
        ([1, -2], "nonnegative", 0, None, "f got -2 in x, but every value there must be 0 or more"),
        (
            [[0.0, 0], [1, 0]],
            "row_total",
            None,
            None,
            "f got a row of x with no weight above zero, so there is nothing to draw from",
        ),
        ([2, 3], "total", 4, 4, "f got x with a sum of 5, but the sum must be 4"),
    ],
)
def test_headlines(values, kind, low, high, expected):
    assert headline(report_on(torch.tensor(values), kind, low, high, name="x", call="f")) == expected


def test_html_marks_the_call_and_the_limiting_dimension():
    html = to_html(samples.mask())
    assert ">criterion(net(images), masks)</b>" in html
    assert ">27</strong>, 32, 32)" in html


def test_library_frames_and_the_cuda_text_are_folded():
    shown, _, folded = to_html(samples.mask()).partition("<details")
    for text in ("torch/nn/modules/loss.py", "device-side assert"):
        assert text in folded and text not in shown


@pytest.mark.parametrize("sample", samples.SAMPLES)
def test_html_relies_on_nothing_that_untrusted_notebooks_drop(sample):
    report = sample()
    page = Page(to_html(report))
    assert page.text.startswith(headline(report))
    assert not page.tags & {"style", "script", "svg"}
    for dropped in ("var(", "color-mix", "currentcolor", "gap:", "grid-template"):
        assert dropped not in " ".join(page.attribute("style")).lower()


def test_only_lines_in_cells_are_locations():
    assert [name for name in Page(to_html(samples.mask())).attribute("class") if "location" in name] == [
        "cudadoc-location cudadoc-at-7-4",
        "cudadoc-location cudadoc-at-7-3",
    ]


def test_markdown_holds_the_code_the_table_and_the_error():
    markdown = to_markdown(samples.mask())
    assert markdown.startswith("### cross_entropy got label 30")
    assert "```text\nIn [7], line 4, in train_step\n  loss = criterion(net(images), masks)\n" in markdown
    assert "\ninput   float32  (4, 27, 32, 32)  the 27 comes from net.head.out_channels\n```" in markdown
    assert samples.ASSERT in markdown


def test_without_a_finding_no_line_is_accused():
    report = samples.unexplained()
    assert "its cause is not known" in headline(report)
    assert "cudadoc-call" not in to_html(report)
    assert "Assertion `i < n` failed" in to_text(report)


def test_an_approximate_finding_says_so():
    report = samples.labels()
    report.finding.approximate = True
    assert headline(report).startswith("Likely cause: ")


def test_a_summary_does_not_claim_a_count():
    report = samples.labels()
    report.finding.bad_count = report.finding.picture = None
    assert "at least 1 of 24 bad" in to_text(report)


def test_a_guarded_report_asks_for_no_restart():
    report = samples.labels()
    report.context = "alive"
    assert "No restart is needed" in to_text(report) and "unusable" not in to_text(report)


def test_the_first_non_finite_step_is_named_once():
    report = samples.probabilities()
    step = Step(Site("x = x / x.std()", 2, 3), "made by div", "aten::div")
    report.finding.origin = Origin([step], first_non_finite=copy.deepcopy(step))
    assert to_text(report).count("x = x / x.std()") == 1
    assert "first NaN or inf, made by div" in to_text(report)


def test_a_scan_lists_its_samples_and_admits_when_it_stopped_early():
    report = samples.scanned()
    assert "14 of 2,000 samples in train_set hold a bad value in field [1]: 30 (105 times)." in to_text(report)
    assert "masks/0091.png" in to_html(report)
    report.scan = Scan("cancelled", scanned=10, total=2000)
    assert "None of the first 10 of 2,000 samples" in to_text(report) and "there may be more" in to_text(report)


def test_the_reminder_names_the_first_failure():
    assert "In [7], line 4, in train_step: loss = criterion" in reminder(samples.mask())
    assert "%cudadoc restore" in reminder(samples.mask()) and "restore" not in reminder(samples.labels())


def test_news_is_only_what_changed():
    before, after = samples.labels(), samples.labels()
    assert sections_text(*changes(before, after)) == sections_html(*changes(before, after)) == ""
    after.replay, after.finding.origin = Replay("reproduced"), Origin(variable="y")
    news = changes(before, after)
    for text in (sections_text(*news), Page(sections_html(*news)).text):
        assert "y already held the value" in text and "reproduced" in text
        assert "criterion" not in text and "unusable" not in text
