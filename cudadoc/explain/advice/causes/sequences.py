"""Sequences that outgrow a table of positions, a cache or their image features."""

from __future__ import annotations

import ast

from ....program.adapters import transformers
from ....program.objects import peek
from ....program.source.nodes import argument, called
from .. import thresholds
from ..facts import Facts
from ..fixes import samples, sequences
from ..fixes.edits import Edit, with_keywords
from ..fixes.resize import resized
from ..phrases import numbered, the_size
from ..proposal import Proposal


def image_tokens(facts: Facts) -> list[Proposal]:
    if facts.role != "image_slots":
        return []
    mask, source = facts.finding.tensors[:2]
    width, chosen, held = (mask.shape or [1])[-1], facts.numbers[0], int(facts.finding.valid.high or 0)
    if len(mask.shape) < 2 or chosen % width or held % width or source.shape[-1:] != [width]:
        text = (
            f"The mask selects {chosen:,} elements, and the source has only {held:,}. The mask counts after it is "
            f"broadcast to {tuple(mask.shape)}."
        )
        return [Proposal("mask_larger_than_source", text)]
    text = (
        f"The mask marks {chosen // width:,} tokens, but there are features for only {held // width:,}. In a "
        "vision-language model, the text then holds more image placeholder tokens than the images give features. Make "
        "both in one call of the model's own processor, with one placeholder for each image, and keep its image size "
        "and patch size."
    )
    return [Proposal("image_tokens", text)]


def cache_full(facts: Facts) -> list[Proposal]:
    if facts.role != "cache_slot" or facts.is_negative:
        return []
    text = (
        f"The key-value cache is full: it has {facts.bound:,} slots, and this step writes to slot {facts.largest:,}. "
        "Its length (`max_cache_len`) must cover the prompt and all the new tokens. A cache that is used again must "
        "be reset first."
    )
    return [Proposal("cache_full", text, sequences.larger_cache(facts), "shown")]


def too_long(facts: Facts) -> list[Proposal]:
    if facts.role != "position":
        return []
    offset, limit = _unused_rows(facts), facts.finding.limit
    most, length = facts.bound - offset, facts.largest + 1 - offset
    setting = f" (`{limit.setting}`)" if limit and limit.setting else ""
    text = f"The sequence is too long: it has {length:,} tokens, and the model has positions for {most:,}{setting}."
    if offset:
        text += f" The first {offset} of the table's {facts.bound:,} rows are not used."
    cure, edits = _shortened(facts, length, most)
    return [Proposal("sequence_too_long", text + cure, edits, "shown")]


def _shortened(facts: Facts, length: int, most: int) -> tuple[str, list[Edit]]:
    """Says how to keep a sequence of `length` tokens within `most` positions, and gives the edits for that."""
    call, text = facts.call, ""
    node = call.node if call and not call.direct and isinstance(call.node, ast.Call) else None
    if call and node and called(node) == "generate":
        text += " The prompt and the new tokens both count."
        if length == most + 1:
            return f"{text} Stop in time.", [with_keywords(call.statement, node, max_new_tokens=None, max_length=most)]
        most -= min(sequences.new_tokens(facts, node), most // 2)
    elif call and node and transformers.is_pipeline(facts.bindings.value(node.func, call.statement)):
        most -= min(sequences.new_tokens(facts, node), most // 2) if argument(node, None, "max_new_tokens") else 0
        edit = with_keywords(call.statement, node, truncation=True, max_length=most)
        return " Split the text, or let the pipeline cut it.", [edit]
    if length == most + 1 and (edits := sequences.sliding_window(facts, most)):
        return f"{text} It grows while you generate, so give the model only the last {most:,}.", edits
    long_ones = samples.known_bad_samples(facts) if facts.origin.length_limit else []
    if long_ones:
        text += f" {numbered('Sample', long_ones)} {'are' if len(long_ones) > 1 else 'is'} longer than that."
    if edits := sequences.truncated(facts, most):
        return f"{text} Split the text, or let the tokenizer truncate it.", edits
    scan, origin = facts.scan, facts.origin
    affected, surveyed = (scan.offender_count, scan.scanned) if scan else (origin.affected, origin.surveyed)
    if long_ones and surveyed and affected <= thresholds.FEW_SAMPLES * surveyed:
        return f"{text} Split or truncate such samples, or leave them out.", samples.left_out(facts, long_ones)
    if not (call and call.direct):
        return f"{text} Split or truncate the inputs to {most:,} tokens.", []
    text += f" Crop the inputs to {most:,}"
    if facts.kind == "index":
        return f"{text}, or compute the table for the longest position: {the_size(facts)}.", []
    text += ". Or, if the model is still to be trained, give the table a row for each position of the longest."
    return text, resized(facts, length)


def _unused_rows(facts: Facts) -> int:
    """Counts the first rows of the table that the model leaves unused, as BART and RoBERTa do."""
    if facts.call and facts.call.direct:
        return 0
    if (offset := peek.integer(facts.table, "offset")) is not None:
        return offset
    if (padding := peek.integer(facts.table, "padding_idx")) is not None:
        return padding + 1
    return max(0, min(2, facts.largest + 1 - facts.shape[-1])) if facts.count > 1 else 0
