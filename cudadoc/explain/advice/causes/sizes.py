"""A layer or a table that is too small. A larger one always ends the error, so each of these needs real evidence."""

import ast
import math
import re

from ....program.objects import peek
from ....program.source.nodes import argument, base_name, called, variable_of
from .. import thresholds
from ..facts import Facts
from ..facts.declared import declared_count
from ..facts.limit import SIZE_NAME, last_layer, output_size
from ..facts.names import words
from ..fixes import recode, resize, samples
from ..fixes.edits import Edit, replace
from ..proposal import Proposal, at, capitalised, noun, quoted, some, the_size

_BACKGROUND = words("background|bg|void|unlabell?ed|other|none")
_SIZE_SETTINGS = ("out_features", "num_embeddings", "num_labels", "num_classes", "vocab_size", "out_channels")


def set_without_effect(facts: Facts) -> list[Proposal]:
    """Recognises a right size that was set in a way which does not reach the failing layer."""
    layer = facts.limit.layer
    if not layer or facts.is_negative or facts.kind == "index":
        return []
    for statement in facts.bindings.statements:
        match statement.node:
            case ast.Assign([ast.Attribute(_, name) as target], value) if name in _SIZE_SETTINGS:
                is_of_model = not statement.definition and base_name(target) == variable_of(layer.path)
                if is_of_model and (size := facts.bindings.number(value, statement) or 0) > facts.largest:
                    text = (
                        f"Setting `{ast.unparse(target)}`{at(statement)} does not change a layer that is already "
                        f"built: `{layer.path}` still has size {facts.bound:,}. Build it with {size:,}."
                    )
                    return [Proposal("size_not_applied", text, resize.resized(facts, size), "shown")]
    return []


def head_not_used(facts: Facts) -> list[Proposal]:
    """Recognises a layer of the right size that nothing calls."""
    layer = facts.limit.layer
    if facts.role not in ("label", "mask") or "nll_loss" not in facts.finding.op or facts.is_negative:
        return []
    near = [each for each in facts.namespace.models if facts.distance(each.path) < math.inf]
    for model in [layer.model] if layer else near:
        for head in model.children:
            last, name = last_layer(head), head.path.removeprefix(model.path)
            outputs = output_size(last.module) if last else 0
            mentions = [each for each in facts.bindings.statements if re.search(rf"{re.escape(name)}\b", each.text)]
            nodes = (each.node for each in mentions)
            is_only_set = all(isinstance(node, ast.Assign) and name not in ast.unparse(node.value) for node in nodes)
            if outputs > facts.largest and name.startswith(".") and mentions and is_only_set:
                text = (
                    f"`{head.path}`{at(mentions[0])} has {outputs:,} outputs, enough for these labels, but the scores "
                    f"have {facts.bound:,}, so it is probably never called. Check that `forward` ends in it, and that "
                    "a new head was given the name that the model really uses."
                )
                return [Proposal("size_not_applied", text)]
    return []


def swapped_arguments(facts: Facts) -> list[Proposal]:
    size, width = facts.size, peek.integer(facts.table, "embedding_dim")
    if not size or not width or width <= facts.largest or facts.is_negative or len(size.constructor.args) < 2:
        return []
    first, second = size.constructor.args[:2]
    is_count = SIZE_NAME.search(ast.unparse(second)) or called(second) == "len"
    if called(size.constructor) != "Embedding" or not is_count or SIZE_NAME.search(ast.unparse(first)):
        return []
    built = size.built_in
    text = (
        f"`nn.Embedding` takes the number of rows first and their width second. Here they are probably swapped: it has "
        f"{facts.bound:,} rows of width {width:,}, and the ids reach {facts.largest:,}."
    )
    swapped = replace(built, {first: built.code(second), second: built.code(first)})
    return [Proposal("arguments_swapped", text, [swapped])]


def no_blank(facts: Facts) -> list[Proposal]:
    if facts.role != "ctc_target":
        return []
    if facts.is_negative:
        text = (
            f"CTC reads each target up to its length, and met the padding {some(facts.numbers)}. So the target lengths "
            "probably count the padding. Pass the number of real symbols in each."
        )
        return [Proposal("ctc_lengths", text)]
    if facts.numbers != [facts.bound] or _sets_blank(facts) or 0 in facts.prevalence.counts:
        return []
    text = (
        f"CTC needs an output for each symbol and one more for the blank, which is 0 here. The symbols run up to "
        f"{facts.bound}, and {the_size(facts)}, so it needs {facts.bound + 1} outputs. Do not shift the targets down: "
        "the first symbol would become the blank."
    )
    return [Proposal("ctc_blank", text, resize.resized(facts, facts.bound + 1), "shown")]


def _sets_blank(facts: Facts) -> bool:
    """Says whether the CTC loss takes another class than 0 for its blank."""
    if not (call := facts.call) or not isinstance(node := call.node, ast.Call):
        return False
    given = argument(node, 4 if called(node) == "ctc_loss" else None, "blank")
    loss = facts.bindings.value(node.func, call.statement)
    return bool(facts.bindings.number(given, call.statement) or peek.integer(loss, "blank"))


def no_background(facts: Facts) -> list[Proposal]:
    is_stray = facts.prevalence.amount == "few" and facts.largest > facts.bound
    if facts.role != "box_label" or facts.is_negative or is_stray:
        return []
    largest = max([facts.largest, *facts.prevalence.counts])
    text = (
        f"This detector keeps class 0 for the background, and `num_classes` counts it. The labels reach {largest}, "
        f"and {the_size(facts)}, so it needs {'' if largest == facts.bound else 'at least '}{largest + 1}. "
    )
    if largest == facts.bound:
        text += "Do not shift the labels down: the first category would become background."
    else:
        text += "Or, if the category ids have gaps, as COCO's 80 run up to 90, number them from 1."
    edits = resize.resized(facts, largest + 1)
    return [Proposal("background_class", text, edits, "shown" if largest == facts.bound else "likely")]


def by_largest_value(facts: Facts) -> list[Proposal]:
    """Recognises a size that was taken from the data's largest value, which leaves no room for that value itself."""
    size, found = facts.size, facts.prevalence
    if not size or facts.numbers != [facts.bound] or max([*found.counts, facts.bound]) != facts.bound:
        return []
    node = size.node
    while isinstance(node, ast.Call) and called(node) in ("int", "item"):
        node = node.args[0] if node.args else node.func.value  # type: ignore[attr-defined]
    if called(node) != "max" or (facts.is_class and 0 not in found.counts):
        return []
    text = f"The size is the largest value itself ({quoted(size.code)}), but the values count from 0. Add 1."
    cause = "too_few_outputs" if facts.is_class else "table_too_small"
    return [Proposal(cause, text, resize.resized(facts, facts.bound + 1), "shown")]


def too_few_outputs(facts: Facts) -> list[Proposal]:
    found, bound = facts.prevalence, facts.bound
    if not facts.is_class or facts.is_negative:
        return []
    values = [value for value in facts.values_in_all_splits if value >= 0]
    needed = max([facts.largest, *values]) + 1
    names = next((each for each in facts.classes if each.count > bound and max(each.numbers) + 1 >= needed), None)
    count, code = declared_count(facts), None
    extra = [value for value in values if bound <= value < needed]
    is_filled = len(values) >= thresholds.FILLED * needed and 2 * len(extra) > needed - bound
    is_filled = is_filled and found.whole and found.amount == "many"
    reach = f"The labels in {found.split} go up to {needed - 1:,}, so there are probably"
    if names:
        needed = max(names.numbers) + 1
        reason = f"`{names.path}` names {names.count:,} classes"
        plain = (each.path for each in facts.classes if each.path.isidentifier() and each.count == needed)
        code = next((f"len({path})" for path in plain), None)
    elif facts.reserves_zero and needed == bound + 1 and found.amount != "few":
        reason = f"0 is kept for padding and the labels go up to {bound}, which makes {needed} classes"
    elif is_filled or (count and count[1] == needed and found.amount != "few"):
        reason = f"{reach} {needed:,} classes"
    elif not found.whole and _looks_like_classes(facts, needed):
        reason = f"{reach} at least {needed:,} classes"
    else:
        return []
    if count and not names and count[1] >= needed and (count[1] == needed or not found.whole):
        needed, code, reason = count[1], count[0], f"{reason} (`{count[0]}` is {count[1]:,})"
    text, edits = f"{reason}, but {the_size(facts)}.", resize.resized(facts, needed, code)
    fewer = next((each for each in facts.classes if each.count == bound), None)
    is_mostly_zero = facts.role == "mask" and 2 * found.counts.get(0, 0) > sum(found.counts.values())
    if fewer and is_mostly_zero and needed == bound + 1 and not _BACKGROUND.search(" ".join(fewer.numbers.values())):
        text += (
            f" `{fewer.path}` names {bound} classes and no background, and most pixels are 0. So 0 is probably the "
            "background, which needs an output of its own. Do not shift the labels down."
        )
        return [Proposal("background_class", text, edits)]
    if fewer and not names and not facts.reserves_zero:
        return _one_class_or_none(facts, f"{text} `{fewer.path}` names only {bound}.", needed, edits)
    if not (names or is_filled or code) and needed > 2 * bound and len(found.counts) > thresholds.FILLED * facts.count:
        text += " Hardly any value repeats, so they may be row numbers, ids or quantities. Count the values to see."
        return [
            Proposal("too_few_outputs", text, samples.count_values(facts), "open", "check"),
            Proposal("too_few_outputs", "If they are classes, the model needs an output for each.", edits),
        ]
    text += " It needs one for each class."
    if bound == 1 and needed == 2 and "nll_loss" in facts.finding.op:
        text += " (To keep a single output, use `BCEWithLogitsLoss` with float labels instead.)"
    return [Proposal("too_few_outputs", text, edits, "shown" if names or is_filled else "likely")]


def _one_class_or_none(facts: Facts, start: str, needed: int, widening: list[Edit]) -> list[Proposal]:
    """Gives both readings of data that has more values than the user has names."""
    text = f"{start} The extra value may be a class, or mark what is unlabelled: see the dataset's description."
    as_class = 'If it is a class, such as "background" or "other", it needs an output too.'
    proposals = [
        Proposal("too_few_outputs", text, [], "open", "check"),
        Proposal("too_few_outputs", as_class, widening),
    ]
    if needed == facts.bound + 1 and (ignored := facts.ignored) is not None:
        edits = recode.at_the_call(facts, f"torch.where(({{x}} == 0) | ({{x}} == {ignored}), {ignored}, {{x}} - 1)")
        text = "If 0 means unlabelled and the names start at 1, skip it and move the rest down, in the evaluation too."
        proposals.append(Proposal("ignore_index", text, edits, purpose="alternative"))
    return proposals


def not_classes(facts: Facts) -> list[Proposal]:
    """Recognises row numbers or quantities in place of the labels. A layer that wide would run, and learn nothing."""
    found, size = facts.prevalence, facts.origin.dataset_size
    if facts.role != "label" or facts.kind != "label" or facts.classes or found.amount != "many":
        return []
    if facts.bound == 1 and len(found.counts) > thresholds.MAX_CLASSES_FOR_ONE_OUTPUT:
        text = (
            f"{capitalised(found.split)} holds {len(found.counts):,} different values, and {the_size(facts)}. That "
            "is probably a quantity to predict, which needs float targets and a loss such as `MSELoss`. If they are "
            "classes, each needs an output."
        )
        return [Proposal("not_classes", text)]
    is_distinct = set(found.counts.values()) == {1} and len(found.counts) > facts.bound
    if is_distinct and size and thresholds.FILLED * size <= facts.largest < size:
        text = (
            f"No value in {found.split} repeats, and they reach {facts.largest:,} in a dataset of {size:,}, so they "
            "are probably the samples' own numbers and not their labels. Check the order in which the batch is "
            "unpacked."
        )
        return [Proposal("not_classes", text)]
    return []


def _looks_like_classes(facts: Facts, needed: int) -> bool:
    """Says whether the batch could be a fair sample of 0 to `needed` - 1, and not valid labels with a stray value."""
    bad, bound, finding, found = facts.numbers, facts.bound, facts.finding, facts.prevalence
    if finding.bad_count is None or found.amount == "few" or (facts.role == "mask" and needed > thresholds.BRIGHT * 2):
        return False
    if found.amount != "many" and len(bad) < 2:
        return False
    if bad == list(range(bound, needed)):
        return True
    expected_distinct = needed * (1 - (1 - 1 / needed) ** facts.count)
    is_varied = len(bad) > 1 or needed <= 2 * bound
    return is_varied and (finding.spread.distinct or 0) >= thresholds.FAIR_DISTINCT * expected_distinct


def table_too_small(facts: Facts) -> list[Proposal]:
    """Recognises ids that fill a larger range than the table has rows for."""
    found = facts.prevalence
    if facts.kind != "token" or facts.is_negative or not found.counts or facts.is_pretrained:
        return []
    needed = facts.values_in_all_splits[-1] + 1
    is_filled = len(found.counts) >= thresholds.FILLED * needed and found.whole
    if found.amount == "few" or not (is_filled or (len(facts.numbers) > 1 and _looks_like_classes(facts, needed))):
        return []
    least = "" if found.whole else "at least "
    text = (
        f"The {noun(facts)} in {found.split} are spread over 0 to {needed - 1:,}, so they probably need "
        f"{least}{needed:,} rows, but {the_size(facts)}. Size it from the same vocabulary or data that makes the ids."
    )
    edits = resize.resized(facts, needed)
    loading = facts.bindings.calls_to("load_state_dict|from_pretrained")
    if any(not argument(call, None, "config") for _, call in loading):
        edits = []
        text += " If its weights are trained, encode the data as it was then instead: new rows would be untrained."
    return [Proposal("table_too_small", text, edits, "shown" if is_filled else "likely")]
