"""Rules over the shapes and the limit: an index meant for another tensor or dimension, or a size that is not used."""

import ast
import re

from torch.utils.data import Subset

from ....program.objects import peek
from ....program.source.edits import replace
from ....program.source.nodes import argument, bare, base_name, called, first_index, receiver, variable_of
from ..facts import Facts
from ..facts.limit import last_layer, output_size
from ..fixes.resize import resized
from ..hypothesis import Hypothesis, Readings, remedy
from ..phrases import at, noun, quoted, spot, the_size

_SIZE_SETTINGS = ("out_features", "num_embeddings", "num_labels", "num_classes", "vocab_size", "out_channels")


def indexed_twice(facts: Facts) -> Readings:
    """Recognises an index that numbers a whole tensor, and is used on a selection from it."""
    call = facts.call
    if not call.other or not call.bad or facts.kind != "index":
        return
    index, table = ast.unparse(bare(call.bad)), call.statement.code(call.other)
    for hop in (each for each in facts.flow_of_table if each.stage != "transform"):
        if not isinstance(hop.node, ast.Subscript) or isinstance(chosen := first_index(hop.node), ast.Constant):
            continue
        whole = peek.length(facts.bindings.value(hop.node.value, hop.statement)) or 0
        text = f"{quoted(table)} is a subset of {facts.bound:,} rows, from {spot(hop)}, "
        if ast.unparse(chosen) == index and hop.stage != "data":
            text += f"and so is already selected by `{index}`. Do not index that subset twice."
            edits = [replace(call.statement, {call.node: table})] if facts.finding.call == "index" else []
            yield Hypothesis("indexed_twice", text, remedy(edits), "shown")
            return
        if whole > facts.largest and facts.indexed.limit_dim == 0:
            text += f"while the {noun(facts)} reach {facts.largest:,} and so probably number all {whole:,}. "
            yield Hypothesis("indexed_twice", f"{text}Index the whole tensor, or renumber them for the subset.")
            return


def wrong_dimension(facts: Facts) -> Readings:
    """Recognises an index that fits another dimension of the same tensor."""
    finding, index, table, used = facts.finding, facts.shape, facts.indexed.shape, facts.indexed.limit_dim or 0
    is_gather = finding.call.startswith(("gather", "scatter", "take_along"))
    for dim, size in enumerate(table) if facts.kind == "index" and facts.role != "node" and finding.tensors[1:] else ():
        if is_gather:  # in every dimension but the indexed one, the two shapes agree
            fits = len(index) == len(table) and index[dim] < size and index[used] == table[used]
        else:
            fits = size == facts.count == finding.spread.distinct == facts.largest + 1
        if fits and dim != used and size > facts.largest:
            text = (
                f"The index is used on dimension {used}, of size {facts.bound:,}, but it fits dimension {dim} of a "
                f"tensor of shape {tuple(table)}. It is probably meant for that one, or the tensor is transposed."
            )
            node = facts.call.direct_call if is_gather else None
            given = node and argument(node, 0 if receiver(node) else 1, "dim")
            edits = [replace(facts.call.statement, {given: str(dim)})] if given else []
            yield Hypothesis("wrong_dimension", text, remedy(edits))
            return


def swapped_coordinates(facts: Facts) -> Readings:
    call, shape = facts.call, facts.indexed.shape
    parts = getattr(getattr(call.node, "slice", None), "elts", [])
    for part, size in zip(parts, shape, strict=True) if call.bad in parts and len(parts) == len(shape) else ():
        other = facts.reader.numbers(facts.value(part)) if size > facts.largest else None
        fits = other and other.values.numel() == facts.count and int(other.values.max()) < facts.bound
        if fits and call.bad and "arange" not in ast.unparse(part):
            first, second = call.statement.code(call.bad), call.statement.code(part)
            text = (
                f"`{first}` and `{second}` each fit the other's dimension of a tensor of shape {tuple(shape)}, "
                "so they are probably swapped. The row, y, comes before the column, x."
            )
            swapped = replace(call.statement, {call.bad: second, part: first})
            yield Hypothesis("wrong_dimension", text, remedy([swapped]))


def sized_for_a_subset(facts: Facts) -> Readings:
    """Recognises a table with a row for each sample of a Subset, whose samples keep their old numbers."""
    for path, value in facts.namespace.others:
        indices = peek.attribute(value, "indices") if peek.is_a(value, Subset) else None
        if type(indices) is list and len(indices) == facts.bound and set(facts.numbers) <= set(indices):
            text = (
                f"`{path}` is a subset of {facts.bound:,} samples, and {the_size(facts)}. But its samples keep their "
                f"numbers in the whole dataset, which reach {facts.largest:,}. Size it by `len({path}.dataset)`."
            )
            yield Hypothesis("indexed_twice", text)
            return


def length_as_position(facts: Facts) -> Readings:
    """Recognises one number for each row of a batch that runs from 1 up to the rows' length."""
    table = facts.indexed
    batch_dim = {1: 0, 0: 1 if len(table.shape) > 2 else None}.get(table.limit_dim or 0)
    is_one_for_each_row = batch_dim is not None and table.shape[batch_dim] in facts.shape and facts.call.other
    is_counted = (
        any(called(hop.node) in ("sum", "len") for hop in facts.flow) or (facts.finding.spread.minimum or 0) > 0
    )
    if facts.numbers != [facts.bound] or not is_one_for_each_row or not is_counted or not facts.call.bad:
        return
    text = f"{facts.subject('The index')} is probably a length, and reaches {facts.bound:,} while {the_size(facts)}. "
    if any(isinstance(hop.node, ast.BinOp) and isinstance(hop.node.op, ast.Sub) for hop in facts.flow):
        yield Hypothesis("length_as_position", f"{text}So it was probably measured before the sequences were cut.")
    else:
        text += "The last element lies at the length minus 1; the shorter rows have been reading their padding."
        lowered, mapping = facts.call.with_bad("{x} - 1"), {length + 1: length for length in range(facts.bound)}
        yield Hypothesis("length_as_position", text, remedy(lowered, mapping=mapping, at_call=True))


def set_without_effect(facts: Facts) -> Readings:
    """Recognises a right size that was set in a way which does not reach the failing layer."""
    path = facts.limit.layer.path if facts.limit.layer and facts.kind != "index" else ""
    for statement in (each for each in facts.bindings.statements if path and not each.definition):
        match statement.node:
            case ast.Assign([ast.Attribute(_, name) as target], value) if name in _SIZE_SETTINGS:
                size = facts.bindings.number(value, statement) or 0
                if base_name(target) == variable_of(path) and size > facts.largest:
                    text = (
                        f"Setting `{ast.unparse(target)}`{at(statement)} does not change a layer that is already "
                        f"built: `{path}` still has size {facts.bound:,}. Build it with {size:,}."
                    )
                    yield Hypothesis("size_not_applied", text, resized(facts, size), "shown")
                    return


def head_not_used(facts: Facts) -> Readings:
    """Recognises a layer of the right size that nothing calls."""
    models = [facts.limit.layer.model] if facts.limit.layer else facts.near_models
    for head in (each for model in models if "nll_loss" in facts.finding.op for each in model.children):
        last, name = last_layer(head), head.path.removeprefix(head.model.path)
        outputs = output_size(last.module) if last else 0
        mentions = [each for each in facts.bindings.statements if re.search(rf"{re.escape(name)}\b", each.text)]
        is_only_set = all(isinstance(it.node, ast.Assign) and name not in ast.unparse(it.node.value) for it in mentions)
        if outputs > facts.largest and name.startswith(".") and mentions and is_only_set:
            text = (
                f"`{head.path}`{at(mentions[0])} has {outputs:,} outputs, but the scores have {facts.bound:,}, so it "
                "is probably never called. Check that `forward` ends in it, under the name that the model really uses."
            )
            yield Hypothesis("size_not_applied", text)
            return


def swapped_arguments(facts: Facts) -> Readings:
    """Recognises an embedding whose width is the number of ids, and whose rows are far too few."""
    size, width = facts.size, peek.integer(facts.table, "embedding_dim") or 0
    fits = 2 * facts.bound <= facts.largest < width <= 2 * facts.largest
    if fits and size and called(size.constructor) == "Embedding" and len(size.constructor.args) > 1:
        built, (first, second) = size.built_in, size.constructor.args[:2]
        text = (
            "`nn.Embedding` takes the number of rows first and their width second. Here they are probably swapped: it "
            f"has {facts.bound:,} rows of width {width:,}, and the ids reach {facts.largest:,}."
        )
        swapped = replace(built, {first: built.code(second), second: built.code(first)})
        yield Hypothesis("arguments_swapped", text, remedy([swapped], new_size=width))
