"""A few samples that are simply wrong, and data where that cannot be told yet."""

from __future__ import annotations

from ....program.adapters import adapt
from ..facts import Facts
from ..fixes import samples
from ..phrases import at, capitalised, how_many, numbered, quoted, some, the_size
from ..proposal import Proposal

_MAX_FILES = 3


def stray(facts: Facts) -> list[Proposal]:
    """Recognises a few samples with a wrong value, in data that is otherwise right."""
    found, scan = facts.prevalence, facts.report.scan
    if found.amount != "few" or any(each.numbers.keys() >= set(facts.numbers) for each in facts.classes):
        return []
    bad = [value for value in found.counts if not facts.is_valid(value)] or facts.numbers
    known, is_one = samples.known_bad_samples(facts), found.bad_samples == 1
    such = "values such as " if known and len(known) < found.bad_samples and not found.whole else ""
    text = f"Only {how_many(facts)} {'holds' if is_one else 'hold'} {such}{some(bad)}{_which(facts, known)}, "
    text += f"so the fault is probably in {'that sample' if is_one else 'those samples'} and not in the model."
    if writer := facts.suspect("write", "default"):
        text += f" {writer.where} writes the {facts.bindings.number(writer.operand, writer.statement)}."
    if bad == [facts.bound] and facts.role == "label" and not facts.classes:
        text += f" (Only if {facts.bound} is a real but rare class does it need an output of its own.)"
    elif bad == [facts.bound] and facts.role == "category":
        text += f" (Only if {facts.bound} is a real but rare category does it need a row of its own.)"
    is_listed = found.complete and len(known) in (0, found.bad_samples) and not (scan and scan.state == "running")
    them = "it" if is_one else "them"
    text += f" Correct {them} in the data, or leave {them} out to go on training."
    if known and len(known) < found.bad_samples:
        text += f" Only {len(known)} of them can be named so far."
    return [Proposal("stray_samples", text, samples.left_out(facts, known), "shown" if is_listed else "likely")]


def _which(facts: Facts, known: list[int]) -> str:
    scan, column, rows = facts.report.scan, facts.column, facts.prevalence.bad_rows
    files = [each.file for each in scan.offenders] if scan and scan.offenders else facts.origin.sample_files
    if named := [quoted(file) for file in files[:_MAX_FILES] if file]:
        return f" ({numbered('sample', known)}: {', '.join(named)}{', ...' if len(files) > _MAX_FILES else ''})"
    if column and rows and column.container in ("frame", "series"):
        labels = [adapt(column.value).row(position)[0] for position in rows]
        return f" ({numbered('row', labels)} of `{column.holder}`)"
    if known:
        return f" ({numbered('sample', known)})"
    return f" ({numbered('row', rows)} of `{column.holder}`)" if column and rows else ""


def undecided(facts: Facts) -> list[Proposal]:
    """Answers for stored labels that may be a few mistakes, or classes that the model lacks."""
    found = facts.prevalence
    if facts.role not in ("label", "mask") or facts.is_negative or facts.kind != "label":
        return []
    share = f" in {how_many(facts)}" if found.samples > 1 else ""
    writer = facts.suspect("write", "default")
    text = (
        f"{capitalised(found.split)} holds {some(facts.numbers)}{share}{at(writer.statement if writer else None)}, "
        f"and {the_size(facts)}. "
    )
    if names := next((each for each in facts.classes if each.count == facts.bound), None):
        text += f"`{names.path}` names only {names.count} classes, so a wider model would hide the fault. "
    if found.amount == "many":
        text += (
            "That is too many to be mistakes, and the values do not fill a range as classes would. Check that it is "
            "the right field. If so, they are probably codes of the data's own: look up what each means, map the real "
            "classes to 0, 1, 2 and so on, and the rest to `ignore_index`."
        )
    else:
        text += (
            "If that is rare in the whole data, those labels are wrong: correct them. If it is about as common as the "
            "other values, it is a class that needs an output, or a mark for `ignore_index`."
        )
    return [Proposal("undecided", f"{text} Count the values to see.", samples.count_values(facts), "open", "check")]
