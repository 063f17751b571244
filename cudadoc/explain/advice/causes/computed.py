"""Values that the user's code made. The fix is on that line, and neither the data nor the model is to blame."""

import ast
import re

from ....program.source.nodes import called, constant, last_name
from .. import thresholds
from ..facts import Facts
from ..facts.non_finite import float16_autocast
from ..facts.suspects import SuspectOperation
from ..fixes import recode
from ..fixes.edits import Edit, operand, put_through, replace, with_keywords
from ..fixes.resize import resized
from ..proposal import Proposal, at, noun, route, some, spot, the_size

_COUNT = re.compile(r"(?i)^n$|^n_|num_|bins|size|levels")
_BATCH_SIZE = re.compile(r"(?i)batch_?size|^(bs|bsz|b)$")


def never_filled(facts: Facts) -> list[Proposal]:
    empty, is_garbage = facts.suspect("empty"), max(map(abs, facts.numbers)) >= thresholds.GARBAGE
    if empty and (is_garbage or facts.largest > 2 * facts.bound or facts.numbers[0] < -1):
        text = (
            f"The {noun(facts)} start as uninitialised memory{at(empty.statement)}, and values such as "
            f"{facts.numbers[-1]} suggest that part of it is never written. Use only the part that has been filled; "
            "zeros would hide the gap."
        )
        return [Proposal("uninitialised", text)]
    return []


def wrapped_around(facts: Facts) -> list[Proposal]:
    if not (cast := facts.suspect("narrow")):
        return []
    text = (
        f"The {noun(facts)} pass through an integer type that ends at {cast.amount:,}{at(cast.statement)}, so larger "
        f"ones wrapped around to values such as {facts.numbers[0]:,}. Use a wider type there, and make the data again."
    )
    return [Proposal("integer_overflow", text, [], "shown")]


def drawn_too_high(facts: Facts) -> list[Proposal]:
    draw = facts.suspect("draw")
    if not draw or not draw.operand:
        return []
    if facts.is_class and called(draw.node) in ("range", "arange") and draw.stage != "loop":
        return []  # it counts out the classes of the data
    # Outside the loop, labels and ids that are drawn or counted out stand for the data, unless the end is a size.
    ends_at_the_size = draw.amount == facts.bound and not isinstance(draw.operand, ast.Constant)
    is_miscounted = ends_at_the_size and 0 in facts.prevalence.counts
    if draw.stage == "data" and facts.role not in ("index", "timestep") and not is_miscounted:
        return []
    end, last = draw.statement.code(draw.operand), facts.bound - 1
    text = f"{spot(draw)} gives values up to {draw.amount:,}, but {the_size(facts)}, so the last valid one is {last:,}."
    is_a_batch = any(isinstance(hop.statement.node, ast.For) for hop in facts.flow_of_table)
    if _BATCH_SIZE.search(last_name(draw.operand)) and facts.call and facts.call.other and is_a_batch:
        actual = f"{operand(facts.call.statement, facts.call.other)}.shape[{facts.finding.tensors[1].limit_dim}]"
        text += f" This batch is smaller than `{end}`, as the last one of an epoch often is. Use its own size."
        return [Proposal("drawn_too_high", text, [replace(draw.statement, {draw.operand: actual})], "shown")]
    if draw.amount == facts.bound and called(draw.node) not in ("arange", "range", "randperm"):
        return [Proposal("drawn_too_high", f"{text} Draw below {facts.bound:,}.", _one_lower(facts, draw), "shown")]
    text += f" Take both from the same number: lower `{end}`, or make that size {draw.amount + 1:,}."
    return [Proposal("schedule_too_short" if facts.role == "timestep" else "drawn_too_high", text, [], "shown")]


def _one_lower(facts: Facts, draw: SuspectOperation) -> list[Edit]:
    """Lowers a draw by one. Timesteps from 1 to T become 0 to T - 1; elsewhere only the end moves."""
    end, statement = draw.operand, draw.statement
    assert end is not None and isinstance(draw.node, ast.Call)
    match end:
        case ast.BinOp(left, ast.Add(), ast.Constant(1)):
            lower = statement.code(left)
        case ast.Constant(int(number)):
            lower = str(number - 1)
        case _:
            lower = f"{operand(statement, end)} - 1"
    starts = [each for each in draw.node.args[:2] if each is not end and constant(each) == 1]
    moves_start = not facts.reserves_zero and not facts.is_class
    return [replace(statement, {end: lower, **{each: "0" for each in starts if moves_start}})]


def rounded_up(facts: Facts) -> list[Proposal]:
    bound = facts.bound
    if facts.numbers != [bound] or bound < 2:
        return []
    casts = [hop for hop in facts.flow if _is_cast_to_integer(hop.node)]
    text = f"The only bad value is the size itself, {bound:,}, so a computed index was probably "
    for hop in facts.flow if casts else ():
        node, statement = hop.node, hop.statement
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
            for factor, other in ((node.right, node.left), (node.left, node.right)):
                value = facts.bindings.number(factor, statement)
                if value == bound or (value is None and _COUNT.search(last_name(factor))):
                    rounds = any(called(each.node) in ("round", "ceil") for each in casts)
                    scaled = f"{operand(statement, other)} * ({statement.code(factor)} - 1){'' if rounds else ' + 0.5'}"
                    text += f"scaled up to it, at the top of its range{at(statement)}. "
                    text += "Scale so that the top is the last index."
                    return [Proposal("rounded_up", text, [replace(statement, {node: scaled})])]
    for hop in casts:
        header = float16_autocast([hop.statement, *facts.bindings.running])
        if header and bound > thresholds.EXACT_IN_FLOAT16:
            text += (
                f"rounded up to it{at(hop.statement)}, as float16 does above 2048. Compute indices without autocast."
            )
            return [Proposal("rounded_up", text, [with_keywords(header, header.calls("autocast")[0], enabled=False)])]
        function = getattr(hop.node, "func", None)
        if called(hop.node) in ("round", "ceil") and isinstance(function, ast.Attribute) and not facts.is_class:
            edit = replace(hop.statement, {function: f"{operand(hop.statement, function.value)}.floor"})
            return [Proposal("rounded_up", f"{text}rounded up to it{at(hop.statement)}. Round down instead.", [edit])]
    return []


def _is_cast_to_integer(node: ast.AST) -> bool:
    if called(node) in ("to", "type", "astype"):
        return bool(re.search(r"long|int", " ".join(map(ast.unparse, getattr(node, "args", [])))))
    return called(node) in ("long", "int", "round", "ceil", "floor")


def last_bucket(facts: Facts) -> list[Proposal]:
    bucket = facts.suspect("bucket")
    if not bucket or not bucket.operand or facts.largest > facts.bound + 1:
        return []
    text = (
        f"`{called(bucket.node)}`{at(bucket.statement)} gives a value at or past the last boundary a bin of its own, "
        f"so n boundaries make n + 1 bins, but {the_size(facts)}. Give it only the inner ones, or add the missing bin."
    )
    inner = {facts.bound: "{x}[:-1]", facts.bound + 1: "{x}[1:-1]"}.get(bucket.amount)
    is_shifted = any(isinstance(hop.node, ast.BinOp) and hop.node.left is bucket.node for hop in facts.flow)
    inner = "{x}[:-1]" if is_shifted and bucket.amount == facts.bound + 1 else inner
    return [Proposal("last_bucket", text, [put_through(bucket.statement, bucket.operand, inner)] if inner else [])]


def shifted(facts: Facts) -> list[Proposal]:
    """Recognises a constant that code added or subtracted, without which the values would be valid."""
    shift, counts = facts.suspect("shift"), facts.prevalence.counts
    is_written = facts.suspect("pad", "write", "default", "fill")
    if not shift or is_written or facts.role in ("ctc_target", "box_label", "node"):
        return []
    made = spot(shift)
    if shift.amount < 0:
        if counts and max(counts) - shift.amount >= facts.bound:
            text = (
                f"{made} turns {facts.numbers[0] - shift.amount} into {facts.numbers[0]}, while the other values fill "
                f"the range. So {facts.numbers[0] - shift.amount} is probably a class that was not counted, or marks "
                "unlabelled items: give it an output and drop the subtraction, or else pass "
                f"`ignore_index={facts.numbers[0]}`."
            )
            return [Proposal("labels_shifted", text, [], "open")] if facts.is_class else []
        text = f"{made} takes the {noun(facts)} down to {facts.numbers[0]}. "
        runs = {id(each.statement.document) for each in facts.suspects if each.statement.text == shift.statement.text}
        if len(runs) > 1:
            text += (
                "That line has run more than once on the same data. Load the data afresh and run it once. If the error "
                "stays, the values started at 0: drop the line."
            )
            return [Proposal("labels_shifted", text)]
        if not facts.is_class:
            text += "So it got a 0, such as an empty sequence's length or a first step. Handle that case apart."
            return [Proposal("off_by_one", text)]
        text += "So they probably start at 0 already. Drop the subtraction, and load them afresh."
        return [Proposal("labels_shifted", text, recode.without_shift(facts, shift.statement, shift.node))]
    if shift.stage == "data" and facts.role != "index":
        return []  # the stored data counts from 1, which has its own advice
    text = f"{made} takes the {noun(facts)} up to {facts.largest:,}, but {the_size(facts)}. "
    if facts.kind == "token" or facts.reserves_zero:
        text += f"If that is to keep 0 for padding, the size must grow by {shift.amount} too."
        return [Proposal("off_by_one", text, resized(facts, facts.bound + shift.amount))]
    if facts.is_class:
        text += "PyTorch counts classes from 0, so drop the addition."
        return [Proposal("off_by_one", text, recode.without_shift(facts, shift.statement, shift.node))]
    text += "The last element has none after it: stop one earlier, or treat the last apart."
    return [Proposal("off_by_one", text)]


def written_constant(facts: Facts) -> list[Proposal]:
    writer = facts.suspect("fill", "pad", "default", "write")
    is_data = writer and writer.stage == "data" and writer.kind == "write" and not writer.statement.definition
    if not writer or not writer.operand or is_data or len(facts.numbers) > 1:
        return []
    text = f"The {facts.numbers[0]} is not in the data: {spot(writer)} writes it, and {the_size(facts)}. "
    if facts.kind == "token" and facts.numbers == [facts.bound]:
        text += "An extra id for unknown items, padding or a mask needs a row of its own."
        return [Proposal("written_by_code", text, resized(facts, facts.bound + 1), "shown")]
    text += (
        'It probably stands for "none" or "unknown". Find out why those items get it, and leave them out, or give them '
        "the number that this model keeps for that purpose."
    )
    return [Proposal("written_by_code", text, [], "shown")]


def changed_by_reading(facts: Facts) -> list[Proposal]:
    """Answers for a dataset that changes as it is read. That may have made the value, or only hide its origin."""
    dataset = f"`{facts.origin.dataset}`" if facts.origin.dataset else "the dataset"
    text = (
        f"Loading a sample of {dataset} changes what the next load gives, so the values depend on how often each was "
        "read. Look in `__getitem__`, the transforms and the collator for a change in place (`y -= 1` on a view, "
        "where `y = y - 1` makes a copy), a `pop` or a counter. Then make the data again from its source, since it "
        "may have been changed already. If the failure comes back, its sample can be named."
    )
    return [Proposal("dataset_changes_when_read", text, [], "open", "check")]


def made_after_loading(facts: Facts) -> list[Proposal]:
    origin = facts.origin
    if origin.made_by not in ("collator", "loop", "model") or not (origin.loader or origin.came_with):
        return []
    if origin.conversion and origin.conversion.startswith(("*", "/")):  # a rescaled field is still the data's own
        return []
    text = (
        f"No sample holds {some(facts.numbers)}: the {origin.made_by} computes it, and {the_size(facts)}. Make that "
        f"code keep to 0 to {facts.bound - 1:,}. Changing the data or the size would only hide it.{route(facts)}"
    )
    return [Proposal("made_by_code", text)]
