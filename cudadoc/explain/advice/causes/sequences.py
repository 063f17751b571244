"""Sequences that outgrow a table of positions, a cache or their image features."""

from __future__ import annotations

import ast

from ....program.adapters import transformers
from ....program.objects import peek
from ..facts import Facts
from ..facts.nodes import argument, called
from ..fixes import samples, sequences
from ..fixes.edits import Edit, with_keywords
from ..fixes.resize import resized
from ..phrases import some, the_size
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
    if facts.role != "cache_slot" or facts.numbers[0] < 0:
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
    offset, limit, call = _unused_rows(facts), facts.finding.limit, facts.call
    most, length = facts.bound - offset, facts.largest + 1 - offset
    setting = f" (`{limit.setting}`)" if limit and limit.setting else ""
    text = f"The sequence is too long: it has {length:,} tokens, and the model has positions for {most:,}{setting}."
    if offset:
        text += f" The first {offset} of the table's {facts.bound:,} rows are not used."
    node = call.node if call and not call.direct and isinstance(call.node, ast.Call) else None
    if call and node and called(node) == "generate":
        text += " The prompt and the new tokens both count."
        if length == most + 1:
            return [
                _shown(
                    f"{text} Stop in time.", [with_keywords(call.statement, node, max_new_tokens=None, max_length=most)]
                )
            ]
        most -= min(sequences.new_tokens(facts, node), most // 2)
    elif call and node and transformers.is_pipeline(facts.bindings.value(node.func, call.statement)):
        most -= min(sequences.new_tokens(facts, node), most // 2) if argument(node, None, "max_new_tokens") else 0
        return [
            _shown(
                f"{text} Split the text, or let the pipeline cut it.",
                [with_keywords(call.statement, node, truncation=True, max_length=most)],
            )
        ]
    if length == most + 1 and (edits := sequences.sliding_window(facts, most)):
        return [_shown(f"{text} It grows while you generate, so give the model only the last {most:,}.", edits)]
    long_ones = samples.known_bad_samples(facts) if facts.origin.length_limit else []
    if long_ones:
        text += (
            f" Sample{'s' if len(long_ones) > 1 else ''} {some(long_ones)} {'are' if len(long_ones) > 1 else 'is'} "
            "longer than that."
        )
    if edits := sequences.truncated(facts, most):
        return [_shown(f"{text} Split the text, or let the tokenizer truncate it.", edits)]
    is_own = bool(call and call.direct)
    if long_ones and facts.has_few_offenders:
        return [
            _shown(f"{text} Split or truncate such samples, or leave them out.", samples.left_out(facts, long_ones))
        ]
    if not is_own:
        return [_shown(f"{text} Split or truncate the inputs to {most:,} tokens.", [])]
    if facts.finding.valid.kind == "index":
        return [
            _shown(
                f"{text} Crop the inputs to {most:,}, or compute the table for the longest position: "
                f"{the_size(facts)}.",
                [],
            )
        ]
    text += (
        f" Crop the inputs to {most:,}. Or, if the model is still to be trained, give the table a row for each "
        "position of the longest."
    )
    return [_shown(text, resized(facts, length))]


def _shown(text: str, edits: list[Edit]) -> Proposal:
    return Proposal("sequence_too_long", text, edits, "shown")


def _unused_rows(facts: Facts) -> int:
    """BART and RoBERTa leave the first rows of the table unused."""
    if facts.call and facts.call.direct:
        return 0
    if (offset := peek.integer(facts.table, "offset")) is not None:
        return offset
    if (padding := peek.integer(facts.table, "padding_idx")) is not None:
        return padding + 1
    return max(0, min(2, facts.largest + 1 - facts.finding.tensors[0].shape[-1])) if facts.count > 1 else 0
