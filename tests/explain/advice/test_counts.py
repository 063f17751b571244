"""The rules over counts, on data whose fault is known."""

import collections

from hypothesis import given
from hypothesis import strategies as st

from cudadoc.explain.advice.facts.prevalence import Prevalence
from cudadoc.explain.advice.rules.counts import Case
from cudadoc.explain.advice.rules.numbering import RULES

classes, repeats = st.integers(3, 40), st.integers(20, 60)


def patterns(labels, bound, amount="many", **known):
    counts = dict(sorted(collections.Counter(labels).items()))
    bad = [value for value in counts if not 0 <= value < bound]
    size = len(labels)
    own = Prevalence("", size, size, sum(map(counts.get, bad)), counts=counts, whole=True, amount=amount)
    case = Case("label", bound, bad, min(labels), max(labels), size, len(counts), own, **known)
    return [(rule.__name__, rule(case)) for rule in RULES if rule(case)]


@given(classes, repeats, st.sampled_from([-1, 1]))
def test_shifted_labels_are_never_a_mark_or_a_class_more(bound, repeat, by):
    assert patterns([n + by for n in range(bound)] * repeat, bound) == [("shifted", "shown")]


@given(classes, repeats)
def test_labels_from_one_are_not_shifted_where_zero_is_set_aside(bound, repeat):
    assert patterns(list(range(1, bound + 1)) * repeat, bound, first=1) == [("too_small", "shown")]


@given(classes, repeats, st.integers(1, 9))
def test_more_classes_than_outputs_are_never_renumbered(bound, repeat, more):
    assert patterns(list(range(bound + more)) * repeat, bound) == [("too_small", "shown")]


@given(st.sets(st.integers(0, 200), min_size=3, max_size=30), repeats)
def test_as_many_values_as_outputs_are_renumbered(values, repeat):
    values = sorted({*values, 230})
    assert patterns(values * repeat, len(values)) == [("gaps", "shown")]


@given(classes, repeats, st.integers(0, 50))
def test_one_stray_is_a_rare_class_too_only_just_past_the_end(bound, repeat, past):
    found = patterns([*range(bound)] * repeat + [bound + past], bound, "few")
    assert found == ([("strays", "shown")] if past else [("strays", "likely"), ("too_small", "open")])


@given(classes, repeats, st.sampled_from([-1, -100, 255]))
def test_a_common_mark_beside_all_classes_is_only_a_mark(bound, repeat, mark):
    assert [pattern for pattern, _ in patterns([*range(bound), mark] * repeat, bound)] == ["mark"]
