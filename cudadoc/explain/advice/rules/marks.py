"""A value that is no class but a mark, of padding or of a missing label, and what each kind of call does about it."""

from .. import thresholds
from ..facts import Facts
from ..facts.declared import marker_declaration
from ..fixes import marks, recode
from ..fixes.resize import resized
from ..hypothesis import Hypothesis, remedy
from ..phrases import the_size
from .counts import USUAL_MARKS, Case


def evidence_for(facts: Facts, value: int) -> str | None:
    """Returns a clause that says how the program itself uses this value as a mark."""
    writer = facts.writer
    if writer and (writer.kind == "pad" or value in USUAL_MARKS or facts.may_be_cast_nan):
        is_typing_error = writer.kind == "write" and facts.prevalence.amount == "few" and value != -100
        if not is_typing_error:
            who = "the collator writes it, at" if writer.stage == "collator" else "written at"
            return f"{who} {writer.statement.where}"
    if declared := marker_declaration(facts, value, facts.classes):
        return declared
    return "it fills the ends of rows" if value != facts.bound and _fills_row_ends(facts, value) else None


def _fills_row_ends(facts: Facts, value: int) -> bool:
    """Says whether a value lies only at the ends of sequences, as padding does."""
    stored = facts.column.numbers.values if facts.column else None
    rows = stored if stored is not None and stored.dim() == 2 else facts.values
    if rows is None or rows.dim() != 2 or rows.shape[1] < 2:
        return False
    marked = (rows == value).char()
    return bool(marked.sum() > 1 and (marked.diff(dim=1) >= 0).all() and not marked[:, 0].any())


def explain(facts: Facts, case: Case) -> Hypothesis:
    marker, writer = case.bad[0], facts.writer
    if facts.role == "label" and case.own_values == [-1] and facts.count >= thresholds.REPEATS_OF_A_CLASS:
        text = (
            f"Every label in {case.own.split} is -1, so ignoring it would leave nothing. That is how a split without "
            "public labels is marked, such as the test split of many benchmarks: evaluate on one that has labels. Or "
            "it is the default of a lookup that finds no key."
        )
        return Hypothesis("no_labels", text)
    is_padding = (writer and writer.kind == "pad") or _fills_row_ends(facts, marker)
    meaning = "unlabelled pixels" if facts.role == "mask" else "padding" if is_padding else "padding or missing items"
    subject = facts.subject("the mask" if facts.role == "mask" else "the labels" if facts.is_class else "the ids")
    evidence = evidence_for(facts, marker)
    text = f"In {subject}, {marker} probably marks {meaning}{f' ({evidence})' if evidence else ''}"
    if "nll_loss" in facts.finding.op:
        found = _ignored_by_the_loss(facts, marker, text)
    else:
        found = (_in_an_embedding if facts.kind == "token" else _in_a_lookup)(facts, marker, text)
    found.sign = f"{marker} is a mark"
    return found


def _ignored_by_the_loss(facts: Facts, marker: int, start: str) -> Hypothesis:
    ignored = facts.ignored
    text = f"{start}, but the loss skips only {ignored}."
    skips_a_class = ignored is not None and facts.is_valid(ignored) and facts.suspect("pad")
    if (skips_a_class or recode.ignored_in_use(facts) is None) and (edits := marks.with_ignore_index(facts, marker)):
        text += " That is a valid class, which is then never learnt." if skips_a_class else ""
        text += f" Pass `ignore_index={marker}`, and leave those out of any accuracy too."
    else:
        text += f" Mark those with {ignored}, its `ignore_index`, instead."
        edits = recode.at_the_call(facts, f"{{x}}.masked_fill({{x}} == {marker}, {ignored or 0})")
    return Hypothesis("ignore_index", text, remedy(edits, skipped=[marker]))


def _in_an_embedding(facts: Facts, marker: int, start: str) -> Hypothesis:
    text = f"{start}, but an embedding cannot skip anything. "
    if marker == facts.bound:
        text += f"It needs a row for that id too, and {the_size(facts)}."
        return Hypothesis("ignore_index", text, resized(facts, marker + 1))
    if marker == -100 and (edits := marks.copied_labels(facts, marker)):
        text += "The labels and the inputs are one tensor here. Put the -100 into a copy that only the loss gets."
        return Hypothesis("ignore_index", text, remedy(edits, remakes_values=True, skipped=[marker]))
    if (writer := facts.suspect("default")) is not None:
        text += f"Give unknown items an id of their own at {writer.statement.where}, and count it in the table's size."
        return Hypothesis("ignore_index", text)
    text += f"Give it an id that has a row, such as the pad id, and keep {marker} for the labels only."
    if (padding := marks.padding_id(facts)) is None:
        text += " Set one aside for it with `padding_idx`, since reusing a real id would feed that item to the model."
        return Hypothesis("ignore_index", text)
    return Hypothesis("ignore_index", text, remedy(marks.with_stand_in(facts, marker, padding), skipped=[marker]))


def _in_a_lookup(facts: Facts, marker: int, start: str) -> Hypothesis:
    call = facts.call
    if call.direct:
        name = "indexing" if facts.finding.call == "index" else f"`{facts.finding.call}`"
        text = (
            f"{start}, but {name} has no `ignore_index`, and masking its result comes too late. Give those positions "
            "a stand-in, and zero their result."
        )
        return Hypothesis("ignore_index", text, remedy(marks.zeroed_lookup(facts, marker), skipped=[marker]))
    text = f"{start}, but `{call.callee or 'the library'}` uses it as an index. "
    if facts.runs("(?i)crf"):
        text += (
            f"A CRF looks up every tag before it applies its mask. Give it a valid tag in place of {marker}. Those "
            "that its mask does not hide, such as special tokens, are then trained as that tag, so choose the one "
            'for "outside".'
        )
        return Hypothesis("ignore_index", text, remedy(marks.with_stand_in(facts, marker, 0), skipped=[marker]))
    text += (
        f"If it takes an `ignore_index`, pass {marker}. Otherwise leave the positions where the label == {marker} "
        "out of both its arguments."
    )
    return Hypothesis("ignore_index", text)
