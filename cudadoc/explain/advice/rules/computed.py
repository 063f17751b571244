"""Values that the user's code made. The fix is on that line, and neither the data nor the model is to blame.

The culprit is the last step that accounts for the bad value. A table leads from its operation to the advice.
"""

import ast
from collections.abc import Callable

from torch.utils.data import DataLoader

from ....program.objects import peek
from ....program.source.edits import Edit, operand, put_through, replace, with_keywords
from ....program.source.nodes import called, constant
from .. import thresholds
from ..facts import Facts
from ..facts.non_finite import float16_autocast
from ..facts.suspects import WRITING, OperationKind, Suspect
from ..fixes import recode
from ..fixes.resize import resized
from ..hypothesis import Hypothesis, Readings, remedy
from ..phrases import at, noun, route, some, spot, the_size
from . import marks


def explain(facts: Facts) -> Readings:
    """Words the culprit. One that is known only from the source is never more than likely."""
    if facts.role == "position":  # those are counted out on purpose, and it is the sequence that is too long
        return
    for suspect in (each for each in facts.suspects if each.kind in _BY_OPERATION):
        for found in _BY_OPERATION[suspect.kind](facts, suspect):
            if found.certainty == "likely" and suspect.statement is facts.made_at:
                found.certainty = "shown"
            found.by_hand = suspect.statement
            yield found
            return
    if not (facts.writer and marks.evidence_for(facts, facts.numbers[0])):
        yield from _made_in_the_loop(facts)


def _never_filled(facts: Facts, empty: Suspect) -> Readings:
    text = (
        f"The {noun(facts)} start as uninitialised memory{at(empty.statement)}, and values such as {facts.numbers[-1]} "
        "suggest that part of it is never written. Use only the part that has been filled; zeros would hide the gap."
    )
    yield Hypothesis("uninitialised", text)


def _wrapped_around(facts: Facts, cast: Suspect) -> Readings:
    text = (
        f"The {noun(facts)} pass through an integer type that ends at {cast.amount:,}{at(cast.statement)}, so larger "
        f"ones wrapped around to values such as {facts.numbers[0]:,}. Use a wider type there, and make the data again."
    )
    yield Hypothesis("integer_overflow", text)


def _drawn_too_high(facts: Facts, draw: Suspect) -> Readings:
    is_counted_out, call = called(draw.node) in ("arange", "range", "randperm"), facts.call
    # Outside the loop, labels and ids that are drawn or counted out stand for the data, unless the end is a size.
    ends_at_the_size = draw.amount == facts.bound and not isinstance(draw.operand, ast.Constant)
    is_miscounted = ends_at_the_size and 0 in facts.prevalence.counts
    is_data = draw.stage == "data" and (facts.has_loader or facts.role not in ("index", "timestep"))
    if (is_data and not is_miscounted) or (facts.is_class and is_counted_out and draw.stage != "loop"):
        return
    end, last = draw.statement.code(draw.operand), facts.bound - 1
    text = f"{spot(draw)} gives values up to {draw.amount:,}, but {the_size(facts)}, so the last valid one is {last:,}."
    if is_counted_out and call.other and _is_a_short_batch(facts, draw.amount + 1):
        text += f" This batch is smaller than `{end}`, as the last one of an epoch often is. Use its own size."
        own_size = replace(draw.statement, {draw.operand: f"{operand(call.statement, call.other)}.shape[0]"})
        yield Hypothesis("drawn_too_high", text, remedy([own_size]))
    elif draw.amount == facts.bound and not is_counted_out:
        lowered = remedy([_one_lower(facts, draw)], remakes_values=True)
        yield Hypothesis("drawn_too_high", f"{text} Draw below {facts.bound:,}.", lowered)
    else:
        text += f" Take both from the same number: lower `{end}`, or make that size {draw.amount + 1:,}."
        yield Hypothesis("schedule_too_short" if facts.role == "timestep" else "drawn_too_high", text)


def _is_a_short_batch(facts: Facts, expected: int) -> bool:
    """Says whether the indexed tensor has a row for each sample of a batch, of which the loader's are this large."""
    sizes = {peek.integer(loader, "batch_size") for loader in facts.namespace.of_type(DataLoader).values()}
    for statement, call in facts.bindings.calls_to("DataLoader"):
        sizes.update(facts.bindings.number(each, statement) for each in [*call.args, *(k.value for k in call.keywords)])
    is_in_loop = any(hop.statement.is_in_loop or hop.statement.function for hop in facts.flow_of_table)
    return expected in sizes and is_in_loop and facts.indexed.limit_dim == 0


def _one_lower(facts: Facts, draw: Suspect) -> Edit:
    """Lowers a draw by one. Timesteps from 1 to T become 0 to T - 1; elsewhere only the end moves."""
    match end := draw.operand:
        case ast.BinOp(left, ast.Add(), ast.Constant(1)):
            lower = draw.statement.code(left)
        case ast.Constant(int(number)):
            lower = str(number - 1)
        case _:
            lower = f"{operand(draw.statement, end)} - 1"
    starts = [] if facts.reserves_zero or facts.is_class else draw.node.args[:2]
    return replace(draw.statement, {each: "0" for each in starts if constant(each) == 1} | {end: lower})


def _rounded_up(facts: Facts, cast: Suspect) -> Readings:
    """Recognises an index that was scaled or rounded up to the size. Another formula would move the good ones too."""
    bound = facts.bound
    text = f"The only bad value is the size itself, {bound:,}, so a computed index was probably "
    cure = (
        "If its input may lie at the very top of its range, clamp that one index to the last. If the input lies "
        "outside its range, as a box outside the image does, correct the data."
    )
    if (header := float16_autocast([cast.statement, *facts.running])) and bound > thresholds.EXACT_IN_FLOAT16:
        text += f"rounded up to it{at(cast.statement)}, as float16 does above 2048. Compute indices without autocast."
        yield Hypothesis(
            "rounded_up", text, remedy([with_keywords(header, header.calls("autocast")[0], enabled=False)])
        )
    for hop in facts.flow if bound > 1 and not _may_count_from_one(facts) else ():
        is_product = isinstance(hop.node, ast.BinOp) and isinstance(hop.node.op, ast.Mult)
        if is_product and bound in (facts.number(each, hop) for each in ast.iter_child_nodes(hop.node)):
            yield Hypothesis("rounded_up", f"{text}scaled up to it, in {spot(hop)}. {cure}")
    if called(cast.node) in ("round", "ceil") and not facts.is_class:
        yield Hypothesis("rounded_up", f"{text}rounded up to it, in {spot(cast)}. {cure}")


def _may_count_from_one(facts: Facts) -> bool:
    """Says whether classes lack 0 and end at the size. Whichever code made them, the counts then tell more."""
    return facts.is_class and facts.largest == facts.bound and 0 not in facts.prevalence.counts


def _last_bucket(facts: Facts, bucket: Suspect) -> Readings:
    text = (
        f"`{called(bucket.node)}`{at(bucket.statement)} gives a value at or past the last boundary a bin of its own, "
        f"so n boundaries make n + 1 bins, but {the_size(facts)}. Give it only the inner ones, or add the missing bin."
    )
    is_shifted = any(isinstance(hop.node, ast.BinOp) and hop.node.left is bucket.node for hop in facts.flow)
    inner = {facts.bound: "{x}[:-1]", facts.bound + 1: "{x}[:-1]" if is_shifted else "{x}[1:-1]"}.get(bucket.amount)
    edits = [put_through(bucket.statement, bucket.operand, inner)] if inner else []
    yield Hypothesis("last_bucket", text, remedy(edits, remakes_values=True))


def _raised(facts: Facts, shift: Suspect) -> Readings:
    """Recognises a constant that code added. If stored data counts from 1 because of it, the counts show that."""
    if facts.writer or facts.role in _NEVER_SHIFTED or (shift.stage == "data" and facts.role != "index"):
        return
    text = f"{spot(shift)} takes the {noun(facts)} up to {facts.largest:,}, but {the_size(facts)}. "
    if facts.kind == "token" or facts.reserves_zero:
        text += f"If that is to keep 0 for padding, the size must grow by {shift.amount} too."
        yield Hypothesis("off_by_one", text, resized(facts, facts.bound + shift.amount))
    elif facts.is_class:
        text += "PyTorch counts classes from 0, so drop the addition."
        yield Hypothesis("off_by_one", text, recode.without_shift(facts, shift))
    else:
        yield Hypothesis(
            "off_by_one", f"{text}The last element has none after it: stop one earlier, or treat it apart."
        )


def _lowered(facts: Facts, shift: Suspect) -> Readings:
    """Recognises a constant that code subtracted, without which the values would be valid."""
    if facts.writer or facts.role in _NEVER_SHIFTED:
        return
    counts, bad = facts.prevalence.counts, facts.numbers[0]
    text = f"{spot(shift)} takes the {noun(facts)} down to {bad}. "
    runs = {id(each.statement.document) for each in facts.suspects if each.statement.text == shift.statement.text}
    if counts and max(counts) - shift.amount >= facts.bound:
        if max(counts) < facts.bound - 1:  # it subtracts too much, as the counts show
            return
        text += (
            f"The other values fill the range, so {bad - shift.amount} is probably a class that was not counted, or "
            f"marks unlabelled items: give it an output and drop the subtraction, or else pass `ignore_index={bad}`."
        )
        yield from [Hypothesis("labels_shifted", text, [], "open")] if facts.is_class else []
    elif len(runs) > 1:
        text += "That line has run more than once on the same data. Load the data afresh and run it once. "
        yield Hypothesis("labels_shifted", f"{text}If the error stays, the values started at 0: drop the line.")
    elif facts.is_class:
        text += "So they probably start at 0 already. Drop the subtraction."
        remedies = recode.without_shift(facts, shift)
        yield Hypothesis("labels_shifted", text, remedies, needs_count=not facts.prevalence.whole)
    else:
        text += "So it got a 0, such as an empty sequence's length or a first step. Handle that case apart."
        yield Hypothesis("off_by_one", text)


def _written_constant(facts: Facts, writer: Suspect) -> Readings:
    is_data = writer.stage == "data" and writer.kind == "write" and not writer.statement.definition
    if is_data or len(facts.numbers) > 1 or marks.evidence_for(facts, facts.numbers[0]):
        return
    text = f"The {facts.numbers[0]} is not in the data: {spot(writer)} writes it, and {the_size(facts)}. "
    if facts.kind == "token" and facts.numbers == [facts.bound]:
        text += "An extra id for unknown items, padding or a mask needs a row of its own."
        yield Hypothesis("written_by_code", text, resized(facts, facts.bound + 1))
    else:
        text += 'It probably stands for "none" or "unknown". Find out why those items get it, and leave them out, or '
        yield Hypothesis("written_by_code", f"{text}give them the number that this model keeps for that purpose.")


def _found_in_another_tensor(facts: Facts, search: Suspect) -> Readings:
    """Recognises an index from `argmax`, `topk` or the like, which numbers the dimension that was searched."""
    if not facts.is_negative and facts.kind != "label" and search is facts.suspects[0] and facts.role != "node":
        text = (
            f"The {noun(facts)} come from {spot(search)} and reach {facts.largest:,}, but {the_size(facts)}. They "
            "number the dimension that was searched there, so that must have the same size and meaning. If the tensor "
            "was flattened, index the flat one too, or split them with `torch.unravel_index`."
        )
        yield Hypothesis("index_of_another_tensor", text, [], "open")


def _made_in_the_loop(facts: Facts) -> Readings:
    """Recognises an index that grows with the counter of a running loop, or else one that no sample holds."""
    origin, running = facts.origin, {each for statement in facts.running for each in statement.ancestors}
    loops = (hop for hop in facts.inputs if hop.statement in running and isinstance(hop.statement.node, ast.For))
    counter = next((hop for hop in loops if called(hop.node) in ("range", "trange")), None)
    # A field that is only scaled, or classes that are only shifted, are the data's.
    is_rescaled = origin.conversion and (facts.is_class or origin.conversion.startswith(("*", "/")))
    if counter and facts.finding.runs and not (facts.column or origin.link or facts.is_negative):
        name = ast.unparse(counter.statement.node.target)  # type: ignore[attr-defined]
        text = (
            f"The {noun(facts)} are computed from `{name}`, which grows with each pass of {spot(counter)}. They have "
            f"just reached {facts.largest:,}, but {the_size(facts)}. Size it for the last pass."
        )
        yield Hypothesis("made_by_code", text, by_hand=facts.size.statement if facts.size else None)
    elif origin.made_by == "collator" and _may_count_from_one(facts):
        return
    elif origin.made_by in ("collator", "loop", "model") and (origin.loader or origin.came_with) and not is_rescaled:
        text = (
            f"No sample holds {some(facts.numbers)}: the {origin.made_by} computes it, and {the_size(facts)}. Make "
            f"that code keep to 0 to {facts.bound - 1:,}. Changing the data or the size would only hide it."
        )
        yield Hypothesis("made_by_code", text + route(facts), [], "open", by_hand=facts.made_at)


def changed_by_reading(facts: Facts) -> Hypothesis:
    """Answers for a dataset that changes as it is read. That may have made the value, or only hide its origin."""
    dataset = f"`{facts.origin.dataset}`" if facts.origin.dataset else "the dataset"
    text = (
        f"Loading a sample of {dataset} changes what the next load gives, so the values depend on how often each was "
        "read. Look in `__getitem__`, the transforms and the collator for a change in place (`y -= 1` on a view, "
        "where `y = y - 1` makes a copy), a `pop` or a counter. Then make the data again from its source, since it "
        "may have been changed already. If the failure comes back, its sample can be named."
    )
    return Hypothesis("dataset_changes_when_read", text, [], "open")


_NEVER_SHIFTED = ("ctc_target", "box_label", "node")  # the libraries' own hints speak for these
# Of each culprit's readings, the first counts.
_BY_OPERATION: dict[OperationKind, Callable[[Facts, Suspect], Readings]] = {
    "empty": _never_filled,
    "narrow": _wrapped_around,
    "draw": _drawn_too_high,
    "round": _rounded_up,
    "bucket": _last_bucket,
    "add": _raised,
    "subtract": _lowered,
    "search": _found_in_another_tensor,
    **dict.fromkeys(WRITING, _written_constant),
}
