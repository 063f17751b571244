"""Each cause gets its advice and the fix works; each near miss gets none."""

import pytest

from tests.advice.example import EXAMPLES

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize("example", EXAMPLES.values(), ids=str)
def test_advice_fits_and_its_fix_works(guarded, example):
    report = example.fail(guarded)
    example.check(report)
    example.mend(guarded, report)
