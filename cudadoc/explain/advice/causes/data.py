"""Stored labels and ids that are numbered differently from the model's outputs or rows, or are simply wrong."""

import itertools

from ....program.adapters import adapt
from ....program.source.document import Statement
from ....program.source.nodes import called
from ....report.advice import Certainty
from .. import thresholds
from ..facts import Facts
from ..facts.names import without_split
from ..facts.suspects import SuspectOperation
from ..fixes import recode, samples
from ..fixes.edits import Edit, after
from ..fixes.resize import resized
from ..proposal import Proposal, at, capitalised, how_many, noun, numbered, quoted, some, the_size
from .markers import fills_row_ends

_MAX_FILES = 3


def signed(facts: Facts) -> list[Proposal]:
    """Recognises a -1 that is a class. Ignoring it would train on the other class alone, without any error."""
    found = facts.prevalence
    is_signed = facts.is_class and facts.bound == 2 and list(found.counts) == [-1, 1]
    if not is_signed or facts.suspect("pad", "write", "default"):
        return []
    covers, edits = recode.recode(facts, recode.arithmetic("({x} + 1) // 2"))
    text = f"The only values in {found.split} are -1 and 1, which are probably the two classes. Make them 0 and 1."
    return [Proposal("labels_signed", text + covers, edits, "shown" if found.whole else "likely")]


def unlabelled(facts: Facts) -> list[Proposal]:
    """Recognises labels that are all -1. Ignoring them would give a loss over nothing."""
    found = facts.prevalence
    if facts.role != "label" or list(found.counts) != [-1] or found.counts[-1] < thresholds.REPEATS_OF_A_CLASS:
        return []
    text = (
        f"Every label in {found.split} is -1. That is how a split without public labels is marked, such as the test "
        "split of many benchmarks: evaluate on one that has labels. Or it is the default of a lookup that finds no key."
    )
    return [Proposal("no_labels", text, [], "shown" if found.whole else "likely")]


def from_minus_one(facts: Facts) -> list[Proposal]:
    """Recognises -1, 0 and 1 for three classes. Ignoring the -1 would drop a class, without any error."""
    found, bound = facts.prevalence, facts.bound
    if not facts.is_class or list(found.counts) != list(range(-1, bound - 1)) or found.amount == "few":
        return []
    if facts.suspect("pad", "write", "default", "encode") or facts.marker_declaration(-1) or fills_row_ends(facts, -1):
        return []
    if not found.whole and facts.count < thresholds.DRAWS_PER_CLASS * bound:
        return []
    covers, edits = recode.recode(facts, recode.shift(facts, 1))
    text = (
        f"The values in {found.split} run from -1 to {bound - 2}, which is one for each of the {bound} outputs, so "
        "-1 is probably a class and not padding. Add 1. (If a cell that subtracts 1 ran twice, load them afresh "
        "instead.)"
    )
    return [Proposal("labels_shifted", text + covers, edits, "shown" if found.whole else "likely")]


def _runs_from_one(facts: Facts) -> bool:
    counts = facts.prevalence.counts
    lowest = min(counts) if counts else facts.finding.spread.minimum
    return facts.numbers == [facts.bound] and max([*counts, facts.bound]) == facts.bound and lowest != 0


def one_based(facts: Facts) -> list[Proposal]:
    found, bound = facts.prevalence, facts.bound
    if not _runs_from_one(facts) or bound < 2 or facts.reserves_zero or facts.role == "position":
        return []
    names = next((each for each in facts.classes if each.count == bound and 0 not in each.numbers), None)
    if any(each.count > bound for each in facts.classes) and not names:
        return []
    is_dense = len(found.counts) >= thresholds.FILLED * bound or not found.whole or 1 in found.counts
    is_large = facts.finding.spread.minimum == 1 and facts.count >= thresholds.DRAWS_PER_CLASS * bound
    is_sure = names or (found.whole and sum(found.counts.values()) >= bound) or (is_large and facts.role != "mask")
    if not is_dense or (not is_sure and (facts.role == "index" or facts.finding.spread.distinct == 1)):
        return []
    seen = f"runs from 1 to {bound}" if is_sure else f"reaches exactly {bound}"
    seen += " and holds no 0" if found.counts and not is_sure else ""
    seen += f", as `{names.path}` numbers them" if names else ""
    text = (
        f"The {noun(facts)} probably count from 1: {found.split} {seen}. PyTorch counts from 0, and {the_size(facts)}."
    )
    certainty: Certainty = "shown" if names or (is_sure and found.whole) else "likely"
    if facts.kind == "token" and (edits := resized(facts, bound + 1)):
        return [Proposal("labels_one_based", f"{text} It then needs {bound + 1:,} rows.", edits, certainty)]
    splits = [each for each in facts.splits if min(each.counts) >= 1]
    covers, edits = recode.recode(facts, recode.shift(facts, -1), splits)
    if is_sure:
        return [Proposal("labels_one_based", f"{text} Subtract 1.{covers}", edits, certainty)]
    text += f" One batch cannot show that 0 never occurs: if it does, the size must be {bound + 1} instead."
    return [
        Proposal("labels_one_based", f"{text} Count the values to see.", samples.count_values(facts), "open", "check"),
        Proposal("labels_one_based", f"If there is no 0, subtract 1.{covers}", edits),
    ]


def not_contiguous(facts: Facts) -> list[Proposal]:
    found, bound = facts.prevalence, facts.bound
    is_ordered = facts.role in ("token", "position", "timestep")
    if is_ordered or facts.is_negative or bound < 2 or not found.counts or facts.reserves_zero:
        return []
    values = facts.values_in_all_splits
    is_repeated = sum(found.counts.values()) >= thresholds.DRAWS_PER_CLASS * len(values)
    is_all = len(values) == bound and (found.whole or is_repeated)
    bad = [value for value in values if value >= bound]
    is_scattered = len(bad) > 1 and bad[-1] - bad[0] >= 2 * len(bad) and found.amount == "many"
    looks_raw = is_scattered and len(values) <= bound and (is_repeated or not facts.is_class)
    looks_raw |= bool(facts.size and facts.size.counts_distinct_values) and len(values) <= bound and len(bad) > 1
    if values[0] < 0 or not (is_all or looks_raw) or (found.amount == "few" and facts.role == "mask"):
        return []
    summary = f"{len(values):,} different {noun(facts)} that go up to {values[-1]:,}"
    listing = f"only {some(values)}" if len(values) <= 6 else summary
    text = (
        f"{capitalised(found.split)} holds {listing}, and {the_size(facts)}. That is probably "
        f"their count, while the {noun(facts)} have gaps. Renumber them from 0, with one mapping for all the data."
    )
    if not found.whole and values[-1] < 2 * bound:
        gaps = [value for value in range(values[-1]) if value not in values]
        text += f" (This is one batch. If {some(gaps)} can occur elsewhere, the size must be {values[-1] + 1} instead.)"
    covers, edits = recode.recode(facts, recode.renumber(facts, values)) if is_all or found.whole else ("", [])
    return [Proposal("ids_not_contiguous", text + covers, edits, "shown" if found.whole and is_all else "likely")]


def hidden_class(facts: Facts) -> list[Proposal]:
    classes = next((each for each in facts.classes if each.hidden and each.count > facts.bound), None)
    if classes is None or facts.is_negative:
        return []
    real = classes.count - len(classes.hidden)
    text = (
        f"`{classes.path}` lists {some(map(quoted, classes.hidden))} as a class, which makes {classes.count} where "
        f"there are {real} and moves the real ones up. Move it away or leave it out, in every split, and build the "
        "dataset again."
    )
    if real > facts.bound:
        text += f" That still leaves {real} classes, and {the_size(facts)}."
    return [Proposal("hidden_class", text, _without_hidden(facts), "shown")]


def _without_hidden(facts: Facts) -> list[Edit]:
    """Filters the user's own list of classes. A folder is for the user to move: no line to paste deletes one."""
    lists = (each for each in facts.classes if each.hidden and type(facts.variables.get(each.path)) is list)
    if (listing := next(lists, None)) and (definition := facts.bindings.definition(listing.path)):
        kept = f"[name for name in {listing.path} if name not in {listing.hidden}]"
        return [after(definition, f"{listing.path} = {kept}")]
    return []


def encoded_apart(facts: Facts) -> list[Proposal]:
    """Recognises new data with a category that training lacked, or a split that is numbered in its own way."""
    if facts.is_negative or facts.role not in ("category", "label", "node", "index"):
        return []
    fitting = [each for each in facts.splits if min(each.counts) == 0 and max(each.counts) == facts.bound - 1]
    is_training = "train" in (facts.column.holder if facts.column else "").lower()
    encoder = facts.suspect("encode")
    others = _other_encoders(facts, encoder) if encoder else []
    if encoder and facts.column and not fitting:
        others = [each for each in others if without_split(each.text) == without_split(encoder.statement.text)]
    if encoder and others:
        text = (
            f"This data is numbered by itself{at(encoder.statement)}, apart from the other data ({others[0].where}), "
            f"and it has more categories: the {noun(facts)} reach {facts.largest}, while {the_size(facts)}. So it "
            "holds one that is unseen in training. That also moves the numbers of those sorted after it, so the "
            f"rows with {facts.largest} need not be the new ones. Fit one encoding on the training data and use "
            "it for both, with one more number for unknown categories. A larger size alone would leave the "
            "numbers mismatched."
        )
        return [Proposal("unseen_category", text, [], "shown" if fitting else "likely")]
    if not fitting or not facts.column or is_training or _runs_from_one(facts):
        return []
    unseen = [value for value in facts.column.counts if not facts.is_valid(value)]
    text = (
        f"`{facts.column.path}` holds {some(unseen)} in {how_many(facts)}, unseen in `{fitting[0].path}`, which ends "
        f"at {facts.bound - 1}; {the_size(facts)}. The model has learnt nothing for them. Check that both splits use "
        "the same numbering. If they do, take the size from all the data before you split it, and correct those "
        "values, give training some of each, or send unknown ids to one more row."
    )
    return [Proposal("unseen_category", text, [], "shown")]


def _other_encoders(facts: Facts, encoder: SuspectOperation) -> list[Statement]:
    """Lists the other statements that number categories in the same way."""
    wanted = f"{called(encoder.node)}(" if called(encoder.node) else ".codes"
    return [each for each in facts.bindings.statements if wanted in each.text and each.text != encoder.statement.text]


def other_classes(facts: Facts) -> list[Proposal]:
    """Recognises splits that each number the classes which they happen to hold."""
    for larger, smaller in itertools.product(facts.classes, repeat=2):
        if smaller.count == facts.bound < larger.count and without_split(smaller.path) == without_split(larger.path):
            extra = sorted(set(larger.numbers.values()) - set(smaller.numbers.values()))
            text = (
                f"`{larger.path}` has {some(map(quoted, extra))}, which `{smaller.path}` lacks, and {the_size(facts)}. "
                "Each split numbers its own classes, so those sorted later get other numbers too. Give all the splits "
                "the same classes and one numbering. A wider model alone would leave the numbers mismatched."
            )
            return [Proposal("unseen_category", text, [], "shown")]
    return []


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
        text += f" {writer.statement.where} writes the {facts.bindings.number(writer.operand, writer.statement)}."
    if bad == [facts.bound] and facts.role in ("label", "category") and not facts.classes:
        text += f" (Only if {facts.bound} is a real but rare class does it need an output or a row of its own.)"
    is_listed = found.complete and len(known) in (0, found.bad_samples) and not (scan and scan.state == "running")
    them = "it" if is_one else "them"
    text += f" Correct {them} in the data, or leave {them} out to go on training."
    if known and len(known) < found.bad_samples:
        text += f" Only {len(known)} of them can be named so far."
    return [Proposal("stray_samples", text, samples.left_out(facts, known), "shown" if is_listed else "likely")]


def _which(facts: Facts, known: list[int]) -> str:
    """Names the bad samples in brackets: by their files, their rows or their numbers."""
    scan, column, rows = facts.report.scan, facts.column, facts.prevalence.bad_rows
    files = [each.file for each in scan.offenders] if scan and scan.offenders else facts.origin.sample_files
    if named := [quoted(file) for file in files[:_MAX_FILES] if file]:
        return f" ({numbered('sample', known)}: {', '.join(named)}{', ...' if len(files) > _MAX_FILES else ''})"
    is_table = column and column.container in ("frame", "series")
    if column and rows and (is_table or not known):
        labels = [adapt(column.value).row(position)[0] for position in rows] if is_table else rows
        return f" ({numbered('row', labels)} of `{column.holder}`)"
    return f" ({numbered('sample', known)})" if known else ""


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
    text += (
        "If that is rare in the whole data, those labels are wrong: correct them. If it is common, check that this is "
        "the right field, and look up what each value means: a class needs an output, and a mark `ignore_index`."
    )
    return [Proposal("undecided", f"{text} Count the values to see.", samples.count_values(facts), "open", "check")]
