"""Each cause gets its advice, and its fix gives the right outcome. A near miss gets no cause, but a next step."""

import re
from pathlib import Path

import pytest

from tests.explain.advice.example import EXAMPLES

# Two examples of each cause, with a fix and without, run in CI.
KINDS = {}
for each in EXAMPLES.values():
    KINDS.setdefault((*each.causes, bool(each.outcome)), []).append(each)
REPEATS = [each for examples in KINDS.values() for each in examples[2:]]
CASES = [pytest.param(each, marks=[pytest.mark.thorough] * (each in REPEATS)) for each in EXAMPLES.values()]


@pytest.mark.kernel
@pytest.mark.parametrize("example", CASES, ids=str)
def test_advice_fits_and_its_fix_gives_the_right_outcome(protected, example):
    report = example.fail(protected)
    example.check(report)
    example.mend(protected, report)


def test_the_manual_lists_every_cause():
    root = Path(__file__).parents[3]
    source = "".join(path.read_text() for path in (root / "cudadoc/explain/advice").rglob("*.py"))
    manual = (root / "docs/causes.md").read_text()
    causes = set(re.findall(r'Hypothesis\(\s*"(\w+)"', source))
    assert len(causes) > 18 and not {cause for cause in causes if f"`{cause}`" not in manual}
