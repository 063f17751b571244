"""A report that an earlier release stored opens whole."""

import json
from pathlib import Path

import pytest

from cudadoc.report import FORMAT, Report
from cudadoc.report.render import to_html, to_text

STORED = json.loads((Path(__file__).parents[1] / "fixtures" / "format-1.json").read_text())


def is_within(old, new):
    if isinstance(old, dict):
        return all(name in new and is_within(value, new[name]) for name, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new


def test_format_1_opens_whole():
    report = Report.from_dict(STORED)

    assert is_within(STORED, report.to_dict())
    assert "sample 99" in to_text(report)
    assert "label 30" in to_html(report)


def test_a_later_format_is_refused_clearly():
    with pytest.raises(ValueError, match="newer cudadoc"):
        Report.from_dict({**STORED, "format": FORMAT + 1})
