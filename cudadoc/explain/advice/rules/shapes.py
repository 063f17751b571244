"""Rules over the shapes and the limit: an index meant for another tensor or dimension, or a size that is not used."""

import ast
import math
import re

from torch.utils.data import Subset

from ....program.objects import peek
from ....program.source.edits import put_through, replace
from ....program.source.nodes import argument, bare, base_name, called, first_index, receiver, variable_of
from ..facts import Facts
from ..facts.limit import last_layer, output_size
from ..fixes.remedies import remedy
from ..fixes.resize import resized
from ..hypothesis import Hypothesis
from ..phrases import at, noun, quoted, spot, the_size

_SIZE_SETTINGS = ("out_features", "num_embeddings", "num_labels", "num_classes", "vocab_size", "out_channels")


def indexed_twice(facts: Facts) -> list[Hypothesis]:
    """Recognises an index that numbers a whole tensor, and is used on a selection from it."""
    call = facts.call
    if not call or not call.other or not call.bad or facts.is_negative or facts.kind != "index":
        return []
    index, table = ast.unparse(bare(call.bad)), quoted(call.statement.code(call.other))
    for hop in facts.flow_of_table:
        if not isinstance(hop.node, ast.Subscript) or hop.stage == "transform":
            continue
        if isinstance(chosen := first_index(hop.node), ast.Constant):
            continue
        if ast.unparse(chosen) == index and hop.stage != "data":
            text = (
                f"{table} is already selected by `{index}`, in {spot(hop)}, so it has only {facts.bound:,} of the "
                f"rows that `{index}` numbers. Do not index that subset twice."
            )
            edits = [replace(call.statement, {call.node: call.statement.code(call.other)})] if call.node else []
            return [Hypothesis("indexed_twice", text, remedy(edits if facts.finding.call == "index" else []), "shown")]
        whole = peek.length(facts.bindings.value(hop.node.value, hop.statement))
        if whole and whole > facts.largest and facts.finding.tensors[1].limit_dim == 0:
            text = (
                f"{table} is a subset of {facts.bound:,} rows, from {spot(hop)}, while the {noun(facts)} reach "
                f"{facts.largest:,} and so probably number all {whole:,}. Index the whole tensor, or renumber them "
                "for the subset."
            )
            return [Hypothesis("indexed_twice", text)]
    return []


def wrong_dimension(facts: Facts) -> list[Hypothesis]:
    """Recognises an index that fits another dimension of the same tensor."""
    finding, call = facts.finding, facts.call
    if facts.kind != "index" or len(finding.tensors) < 2 or facts.is_negative or facts.role == "node":
        return []
    index, table = facts.shape, finding.tensors[1]
    used, is_gather = table.limit_dim or 0, finding.call.startswith(("gather", "scatter", "take_along"))
    for dim, size in enumerate(table.shape):
        if is_gather:  # in every dimension but the indexed one, the two shapes agree
            fits = len(index) == len(table.shape) and index[dim] < size and index[used] == table.shape[used]
        else:
            fits = size == facts.count == finding.spread.distinct == facts.largest + 1
        if fits and dim != used and size > facts.largest:
            text = (
                f"The index is used on dimension {used}, of size {facts.bound:,}, but it fits dimension {dim}, of "
                f"size {size:,}, in a tensor of shape {tuple(table.shape)}. It is probably meant for that one, or the "
                "tensor is transposed."
            )
            node = call.direct_call if call and is_gather else None
            given = node and argument(node, 0 if receiver(node) else 1, "dim")
            edits = [replace(call.statement, {given: str(dim)})] if call and given else []
            return [Hypothesis("wrong_dimension", text, remedy(edits))]
    return []


def swapped_coordinates(facts: Facts) -> list[Hypothesis]:
    call, shape = facts.call, facts.finding.tensors[-1].shape
    parts = getattr(getattr(call and call.node, "slice", None), "elts", [])
    if facts.role != "index" or facts.is_negative or not call or call.bad not in parts or len(parts) != len(shape):
        return []
    for part, size in zip(parts, shape, strict=True):
        other = facts.reader.numbers(facts.bindings.value(part, call.statement)) if size > facts.largest else None
        fits = other and other.values.numel() == facts.count and int(other.values.max()) < facts.bound
        if fits and "arange" not in ast.unparse(part):
            first, second = call.statement.code(call.bad), call.statement.code(part)  # type: ignore[arg-type]
            text = (
                f"`{first}` and `{second}` each fit the other's dimension of a tensor of shape {tuple(shape)}, "
                "so they are probably swapped. The row, y, comes before the column, x."
            )
            swapped = replace(call.statement, {call.bad: second, part: first})
            return [Hypothesis("wrong_dimension", text, remedy([swapped]))]
    return []


def numbers_the_whole_dataset(facts: Facts) -> list[Hypothesis]:
    if facts.role not in ("index", "category") or facts.is_negative:
        return []
    for path, value in facts.namespace.others:
        indices = peek.attribute(value, "indices") if peek.is_a(value, Subset) else None
        if type(indices) is list and len(indices) == facts.bound and set(facts.numbers) <= set(indices):
            text = (
                f"`{path}` is a subset of {facts.bound:,} samples, and {the_size(facts)}. But its samples keep their "
                f"numbers in the whole dataset, which reach {facts.largest:,}. Size it by `len({path}.dataset)`."
            )
            return [Hypothesis("indexed_twice", text)]
    return []


def length_as_position(facts: Facts) -> list[Hypothesis]:
    """Recognises one number for each row of a batch that runs from 1 up to the rows' length."""
    call, finding = facts.call, facts.finding
    if facts.numbers != [facts.bound] or facts.role != "index" or not call or not call.bad or len(finding.tensors) < 2:
        return []
    table = finding.tensors[1]
    batch_dim = {1: 0, 0: 1 if len(table.shape) > 2 else None}.get(table.limit_dim or 0)
    is_one_for_each_row = batch_dim is not None and table.shape[batch_dim] in facts.shape
    is_counted = any(called(hop.node) in ("sum", "len") for hop in facts.flow)
    if not is_one_for_each_row or not (is_counted or (finding.spread.minimum or 0) >= 1):
        return []
    text = f"{facts.subject('The index')} is probably a length, and reaches {facts.bound:,} while {the_size(facts)}. "
    if any(isinstance(hop.node, ast.BinOp) and isinstance(hop.node.op, ast.Sub) for hop in facts.flow):
        text += "So the lengths were probably measured before the sequences were cut."
        return [Hypothesis("length_as_position", text)]
    text += "The last element lies at the length minus 1; the shorter rows have been reading their padding."
    lowered = [put_through(call.statement, call.bad, "{x} - 1")]
    mapping = {length: length - 1 for length in range(1, facts.bound + 1)}
    return [Hypothesis("length_as_position", text, remedy(lowered, mapping=mapping, at_call=True))]


def set_without_effect(facts: Facts) -> list[Hypothesis]:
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
                    return [Hypothesis("size_not_applied", text, resized(facts, size), "shown")]
    return []


def head_not_used(facts: Facts) -> list[Hypothesis]:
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
                return [Hypothesis("size_not_applied", text)]
    return []


def swapped_arguments(facts: Facts) -> list[Hypothesis]:
    """Recognises an embedding whose width is the number of ids, and whose rows are far too few."""
    size, width = facts.size, peek.integer(facts.table, "embedding_dim")
    if not size or not width or called(size.constructor) != "Embedding" or len(size.constructor.args) < 2:
        return []
    if not 2 * facts.bound <= facts.largest < width <= 2 * facts.largest:
        return []
    built, (first, second) = size.built_in, size.constructor.args[:2]
    text = (
        f"`nn.Embedding` takes the number of rows first and their width second. Here they are probably swapped: it has "
        f"{facts.bound:,} rows of width {width:,}, and the ids reach {facts.largest:,}."
    )
    swapped = replace(built, {first: built.code(second), second: built.code(first)})
    return [Hypothesis("arguments_swapped", text, remedy([swapped], new_size=width))]


RULES = (
    indexed_twice,
    numbers_the_whole_dataset,
    wrong_dimension,
    swapped_coordinates,
    length_as_position,
    set_without_effect,
    head_not_used,
    swapped_arguments,
)
