"""Stored labels and ids that do not fit the model: gathers the `Case`, and words each reading that `counts` finds."""

import ast
import re

from ....program.adapters import adapt
from ....program.source.nodes import called
from ....program.vocabularies import Classes
from ..facts import Facts
from ..fixes import recode, samples
from ..fixes.resize import has_loaded_weights, resized
from ..hints import masks, pytorch
from ..hypothesis import Hypothesis, Readings
from ..phrases import at, capitalised, how_many, noun, numbered, quoted, some, the_size
from . import counts, marks
from .counts import Case, SizeSource

_MAX_FILES = 3
_BACKGROUND = re.compile(r"(?i)\b(background|bg|void|unlabell?ed|other|none)\b")  # as the name of a class


def explain(facts: Facts) -> Readings:
    case = case_of(facts)
    for rule, words in RULES.items():
        if certainty := rule(case):
            found = words(facts, case)
            found.certainty = "open" if found.certainty == "open" else certainty
            found.needs_count |= not case.own.whole
            yield found


def case_of(facts: Facts) -> Case:
    spread, value, doubtful = facts.finding.spread, facts.numbers[0], _doubtful_names(facts)
    return Case(
        role=facts.role,
        bound=facts.bound,
        bad=facts.numbers,
        lowest=int(value if spread.minimum is None else spread.minimum),
        largest=facts.largest,
        elements=facts.count,
        distinct=spread.distinct,
        own=facts.prevalence,
        others=facts.other_splits,
        first=int(facts.reserves_zero or bool(pytorch.use_of_zero(facts))),
        is_table=facts.kind == "token",
        is_pretrained=facts.is_pretrained,
        size_source=_size_source(facts),
        named=[range(min(each.numbers), max(each.numbers) + 1) for each in facts.classes if each not in doubtful],
        may_be_named=bool(doubtful),
        is_marked=len(facts.numbers) == 1 and bool(marks.evidence_for(facts, value)),
        dataset_size=facts.origin.dataset_size,
    )


def _doubtful_names(facts: Facts) -> list[Classes]:
    """Lists the unused lists with one name more than there are outputs, if the labels could also count from 1."""
    could_be_shifted = facts.largest == facts.bound and 0 not in facts.prevalence.counts
    return [each for each in facts.classes if could_be_shifted and not each.is_used and each.count > facts.bound]


def _size_source(facts: Facts) -> SizeSource:
    node = facts.size.node if facts.size else None
    while isinstance(node, ast.Call) and called(node) in ("int", "item"):
        node = node.args[0] if node.args else node.func.value  # type: ignore[attr-defined]
    if node is None or isinstance(node, ast.Constant):
        return "constant"
    if called(node) == "max":
        return "largest"
    code = ast.unparse(node)
    return "distinct" if re.search(r"unique\(|len\(set\(", code) and "max" not in code else "computed"


def _shifted(facts: Facts, case: Case) -> Hypothesis:
    own, bound, first = case.own, case.bound, case.first
    if case.bad == [-1]:
        text = (
            f"The values in {own.split} probably run from -1 to {bound - 2}, one for each of the {bound} outputs, so "
            "-1 is a class and not padding. Add 1."
        )
        remedies = recode.recode(facts, recode.shift(facts, 1))
        return Hypothesis("labels_shifted", text, remedies, sign=f"no {noun(facts)} are {bound - 1}")
    is_seen = case.own_values[0] == first + 1
    seen = f"{own.split} {f'runs from {first + 1} to' if is_seen else 'reaches exactly'} {bound:,}"
    text, sign = f"The {noun(facts)} probably count from {first + 1}: {seen}. ", f"no {noun(facts)} are {first}"
    sign = next((f"`{each.path}` does not name these classes" for each in _doubtful_names(facts)), sign)
    remedies = recode.recode(facts, recode.shift(facts, -1, first))
    if first:
        text += f"Only 0 is set aside, so class 1 is never used, and {the_size(facts)}. Subtract 1."
        return Hypothesis("labels_shifted", text, remedies, sign=sign)
    text += f"PyTorch counts from 0, and {the_size(facts)}."
    # Other fields may number the same table, so a row more is safer than a shift.
    if case.is_table and not has_loaded_weights(facts) and (larger := resized(facts, bound + 1)):
        return Hypothesis("labels_one_based", f"{text} It then needs {bound + 1:,} rows.", larger, sign=sign)
    return Hypothesis("labels_one_based", f"{text} Subtract 1.", remedies, sign=sign)


def _gaps(facts: Facts, case: Case) -> Hypothesis:
    own, values = case.own, case.values
    if values == [-1, 1]:
        text = f"The only values in {own.split} are -1 and 1, which are probably the two classes. Make them 0 and 1."
        from_zero = recode.arithmetic("({x} + 1) // 2", {-1: 0, 1: 1})
        return Hypothesis("labels_signed", text, recode.recode(facts, from_zero))
    is_all = own.whole or len(values) == case.bound - case.first
    remedies = recode.recode(facts, recode.renumber(facts, values, case.first)) if is_all else []
    if as_picture := masks.grey_levels(facts, values, remedies):
        return as_picture
    summary = f"{len(values):,} different {noun(facts)} that go up to {values[-1]:,}"
    text = (
        f"{capitalised(own.split)} holds {f'only {some(values)}' if len(values) <= 6 else summary}, and "
        f"{the_size(facts)}. That is probably their count, while the {noun(facts)} have gaps. Renumber them from "
        f"{case.first}, with one mapping for all the data."
    )
    return Hypothesis("ids_not_contiguous", text, remedies, sign="no other values occur")


def _strays(facts: Facts, case: Case) -> Hypothesis:
    own, known = case.own, samples.known_bad_samples(facts)
    counted = case.values if facts.scanned or not own.counts else own.counts  # those of the samples that it speaks of
    bad = [value for value in counted if not facts.is_valid(value)]
    is_one, unit = own.bad_samples == 1, facts.origin.unit
    such = "" if own.whole or facts.scanned or is_one else "values such as "
    text = f"Only {how_many(facts)} {'holds' if is_one else 'hold'} {such}{some(bad)}{_which(facts, known)}, "
    text += f"so the fault is probably in {f'that {unit}' if is_one else f'those {unit}s'} and not in the model."
    if (made_at := facts.origin.made_at) and facts.writer and made_at.is_same_line(facts.writer.statement.site):
        text += f" {made_at.where} writes the {facts.bindings.number(facts.writer.operand, facts.writer.statement)}."
    them = "it" if is_one else "them"
    text += f" Correct {them} in the data" + (f", or leave {them} out." if unit == "sample" else ".")
    remedies = samples.left_out(facts)
    return Hypothesis("stray_samples", text, remedies, sign="those are mistakes", needs_count=not remedies)


def _which(facts: Facts, known: list[int]) -> str:
    """Names the bad samples in brackets: by their files, their rows or their numbers."""
    scan, column, rows = facts.report.scan, facts.column, facts.prevalence.bad_rows
    files = [each.file for each in scan.offenders] if scan and scan.offenders else facts.origin.sample_files
    lead = "" if len(known) == facts.prevalence.bad_samples else "among them "
    if known and (named := [quoted(file) for file in files[:_MAX_FILES] if file]):
        return f" ({lead}{numbered('sample', known)}: {', '.join(named)}{', ...' if len(files) > _MAX_FILES else ''})"
    is_table = column and column.container in ("frame", "series")
    if column and len(rows) == facts.prevalence.bad_samples and (is_table or not known):
        labels = [adapt(column.value).row(position)[0] for position in rows] if is_table else rows
        return f" ({numbered('row', labels)} of `{column.holder}`)"
    return f" ({lead}{numbered(facts.origin.unit, known)})" if known else ""


def _too_small(facts: Facts, case: Case) -> Hypothesis:
    own, bound, needed = case.own, case.bound, case.needed
    cause = "table_too_small" if case.is_table else "too_few_outputs"
    sign = f"{bound:,} is real, though rare" if own.amount == "few" else f"{case.first} occurs too"
    if reserved := pytorch.use_of_zero(facts):
        text = f"{reserved[1]} The labels reach {needed - 1:,}, and {the_size(facts)}. Give it {needed:,} outputs."
        return Hypothesis(reserved[0], text, resized(facts, needed), sign="the labels start at 1")
    if case.size_source == "largest" and needed == bound + 1 and facts.size:
        text = f"The size is the largest value itself ({quoted(facts.size.code)}), but the values count from 0. Add 1."
        return Hypothesis(cause, text, resized(facts, needed))
    least = "" if own.whole or own.highest else "at least "
    if case.is_table:
        text = (
            f"The {noun(facts)} in {own.split} go up to {needed - 1:,}, so they probably need {least}{needed:,} rows, "
            f"but {the_size(facts)}. Size it from the same vocabulary or data that makes the ids."
        )
        if has_loaded_weights(facts):
            text += " Its weights are loaded, so encode the data as it was then instead: new rows would be untrained."
        can_be_checked = not has_loaded_weights(facts) and (not least or facts.origin.link)
        return Hypothesis(cause, text, resized(facts, needed) if can_be_checked else [], sign=sign)
    reason = f"The labels in {own.split} go up to {needed - 1:,}, so there are probably {least}{needed:,} classes"
    code = None
    if names := next((each for each in facts.classes if needed - 1 in each.numbers and each.count > bound), None):
        needed, reason = max(names.numbers) + 1, f"`{names.path}` names {names.count:,} classes"
        sign = f"`{names.path}` names these classes" if case.may_be_named else sign
        code = f"len({names.path})" if names.count == needed and names.path.isidentifier() else None
    elif case.first:
        reason = f"0 is kept for padding and the labels go up to {needed - 1:,}, which makes {needed:,} classes"
    text, remedies = f"{reason}, but {the_size(facts)}.", resized(facts, needed, code)
    fewer = next((each for each in facts.classes if each.count == bound and each.is_used), None)
    if not fewer or names or case.first:
        text += f" It needs {least}{needed:,} outputs."
        if bound == 1 and needed == 2 and "nll_loss" in facts.finding.op:
            text += " (To keep a single output, use `BCEWithLogitsLoss` with float labels instead.)"
        return Hypothesis(cause, text, remedies, sign=sign)
    text += f" `{fewer.path}` names only {bound}"
    is_mostly_zero = facts.role == "mask" and 2 * own.counts.get(0, 0) > sum(own.counts.values())
    if is_mostly_zero and needed == bound + 1 and not _BACKGROUND.search(" ".join(fewer.numbers.values())):
        text += ", and most pixels are 0. So 0 is probably the background, which needs an output of its own."
        return Hypothesis("background_class", text, remedies, sign=sign)
    text += ". Give the other value an output too. (If it marks what is unlabelled, skip it with `ignore_index`.)"
    return Hypothesis(cause, text, remedies, "open", sign='the extra value is a class, such as "other"')


def _splits_differ(facts: Facts, case: Case) -> Hypothesis:
    unseen = [value for value in case.own_values if not facts.is_valid(value)]
    full = next(other for other in case.others if list(other.counts) == list(range(case.bound)))
    text = (
        f"{capitalised(case.own.split)} holds {some(unseen)}, unseen in {full.split}, which ends "
        f"at {case.bound - 1:,}; {the_size(facts)}. The model has learnt nothing for them. Check that both splits use "
        f"the same numbering. If they do, take the size, {case.needed:,}, from all the data before you split it, or "
        "send unknown values to one more number."
    )
    return Hypothesis("unseen_category", text, sign="they are real")


def _not_classes(facts: Facts, case: Case) -> Hypothesis:
    own = case.own
    if case.bound == 1:
        text = (
            f"{capitalised(own.split)} holds {len(own.counts):,} different values, and {the_size(facts)}. That is "
            "probably a quantity to predict, which needs float targets and a loss such as `MSELoss`. If they are "
            "classes, each needs an output."
        )
    else:
        text = (
            f"No value in {own.split} repeats, and they reach {case.largest:,} in a dataset of {case.dataset_size:,}, "
            "so they are probably the samples' own numbers and not their labels. Check the order in which the batch "
            "is unpacked."
        )
    return Hypothesis("not_classes", text)


def undecided(facts: Facts, has_readings: bool) -> Hypothesis:
    """Says that the counts at hand leave the cause open, and gives the line that counts more."""
    own, writer = facts.prevalence, facts.writer
    share = f" in {how_many(facts)}" if own.samples > 1 and len(facts.scanned) < 2 else ""
    written = at(writer.statement if writer and writer.statement is facts.made_at else None)
    text = f"{capitalised(own.split)} holds {some(facts.numbers)}{share}{written}, and {the_size(facts)}. "
    if has_readings:
        text += "What is known does not settle the cause."
    else:
        text += (
            "If that is rare in the whole data, those labels are wrong: correct them. If it is common, check that this "
            "is the right field, and look up what each value means: a class needs an output, and a mark `ignore_index`."
        )
    check = [] if own.whole else samples.count_values(facts)
    text += " Count the values to see." if check else ""
    return Hypothesis("undecided", text, [], "open", check=check, needs_count=not own.whole)


# Each rule over the counts, with the function that words its reading.
RULES = {
    counts.splits_differ: _splits_differ,
    counts.mark: marks.explain,
    counts.shifted: _shifted,
    counts.gaps: _gaps,
    counts.strays: _strays,
    counts.too_small: _too_small,
    counts.not_classes: _not_classes,
}
