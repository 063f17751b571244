"""Values that mark padding, void or a place for something else, given to a call that does not skip them."""

from __future__ import annotations

import ast
import re

from ....program.adapters import transformers
from ....program.source.nodes import argument
from ..facts import Facts
from ..facts.names import PLACEHOLDER
from ..fixes import markers, recode, samples
from ..fixes.edits import put_through
from ..fixes.resize import resized
from ..phrases import how_many, the_size
from ..proposal import Proposal

_USUAL_MARKERS = (-1, -100, 255)
_IMAGE_PLACEHOLDER = -200  # as LLaVA and the models derived from it have it
_BYTE_CLASSES = 200  # with more outputs than this, 255 may be a class


def placeholder(facts: Facts) -> list[Proposal]:
    marker = facts.numbers[0]
    named = [name for name, value in facts.namespace.constants.items() if value == marker and PLACEHOLDER.search(name)]
    if len(facts.numbers) > 1 or marker >= 0 or facts.role != "token" or not (named or marker == _IMAGE_PLACEHOLDER):
        return []
    text = (
        f"{marker} is {f'`{named[0]}`, a' if named else 'probably the'} placeholder for an image or the like, and not "
        "a token. "
    )
    call = facts.call
    if not transformers.runs_logits_processor(facts.finding.frames):
        text += (
            "It reached the embedding, so the step that puts the image's features in its place did not run. Check "
            "that the image is passed. If you build the embeddings yourself, look up a stand-in there and overwrite "
            "it."
        )
        return [Proposal("placeholder", text)]
    text += (
        "`repetition_penalty` and similar options look up the score of every id in the prompt. Drop that option, or "
        "give them a real id in its place."
    )
    edits = []
    if call and isinstance(call.node, ast.Call) and argument(call.node, None, "inputs_embeds"):
        ids = argument(call.node, 0, "input_ids", "inputs")
        edits = [put_through(call.statement, ids, f"{{x}}.masked_fill({{x}} == {marker}, 0)")] if ids else []
    return [Proposal("placeholder", text, edits, "shown" if named else "likely")]


def not_ignored(facts: Facts) -> list[Proposal]:
    if len(facts.numbers) != 1 or facts.role in ("ctc_target", "box_label", "node"):
        return []
    marker, found = facts.numbers[0], facts.prevalence
    writer, declared = facts.suspect("pad", "write", "default", "fill"), facts.marker_declaration(marker)
    is_padding = bool(writer and writer.kind == "pad") or fills_row_ends(facts, marker)
    is_usual = marker in _USUAL_MARKERS and (marker < 0 or (facts.is_class and facts.bound <= _BYTE_CLASSES))
    if facts.role == "index" and marker >= 0:
        return []
    if not (is_usual or declared or (is_padding and (writer or marker != facts.bound))):
        return []
    if found.amount == "few" and not (declared or is_padding or marker == -100):
        return []
    if marker == -1 and not (writer or declared or is_padding) and (encoder := facts.suspect("encode")):
        text = (
            f"-1 is the code that {encoder.where} gives a missing value, or one outside the known categories; "
            f'{how_many(facts)} have it. Fill or drop those before you encode, or make "unknown" a category of its '
            "own and count it in the size."
        )
        return [Proposal("missing_category", text, [], "shown")]
    meaning = "unlabelled pixels" if facts.role == "mask" else "padding" if is_padding else "padding or missing labels"
    if writer and writer.kind == "default":
        meaning = "items that a lookup did not find"
    elif not facts.is_class:
        meaning = "padding"
    who = "the collator writes it, at " if writer and writer.stage == "collator" else "written at "
    evidence = f"{who}{writer.where}" if writer else declared or ("it fills the ends of rows" if is_padding else "")
    subject = facts.subject("the mask" if facts.role == "mask" else "the labels" if facts.is_class else "the ids")
    text = f"In {subject}, {marker} probably marks {meaning}{f' ({evidence})' if evidence else ''}"
    if "nll_loss" in facts.finding.op:
        proposal = ignored_by_the_loss(facts, marker, text)
    else:
        proposal = (_in_an_embedding if facts.kind == "token" else _in_a_lookup)(facts, marker, text)
    proposal.certainty = "shown" if writer or declared or (found.whole and marker != -1) else "likely"
    if marker == -1 and facts.is_class and not evidence and facts.bound - 1 not in found.counts:
        return _padding_or_class(facts, proposal)
    return [proposal]


def fills_row_ends(facts: Facts, value: int) -> bool:
    """Says whether a value lies only at the ends of sequences, as padding does."""
    stored = facts.column.numbers.values if facts.column else None
    rows = stored if stored is not None and stored.dim() == 2 else facts.values
    if rows is None or rows.dim() != 2 or rows.shape[1] < 2:
        return False
    marked = (rows == value).char()
    return bool(marked.sum() > 1 and (marked.diff(dim=1) >= 0).all() and not marked[:, 0].any())


def _padding_or_class(facts: Facts, ignoring: Proposal) -> list[Proposal]:
    last = facts.bound - 1
    text = (
        f"-1 may mark missing labels, or be the first of classes that run from -1 to {last - 1}. Ignoring a real "
        f"class would drop it without any error. If {last} occurs anywhere in the data, -1 is a mark. Count the "
        "values to see."
    )
    covers, edits = recode.recode(facts, recode.shift(facts, 1))
    return [
        Proposal("ignore_index", text, samples.count_values(facts), "open", "check"),
        Proposal("ignore_index", "If it is a mark, skip it.", ignoring.edits),
        Proposal("labels_shifted", f"If it is a class, add 1.{covers}", edits, purpose="alternative"),
    ]


def ignored_by_the_loss(facts: Facts, marker: int, start: str) -> Proposal:
    ignored, picture = facts.ignored, facts.finding.picture
    text = f"{start}, but the loss skips only {ignored}."
    is_in_use = ignored != -100 or bool(picture and any(bar.state == "ignored" for bar in picture.bars))
    if not is_in_use and (edits := markers.with_ignore_index(facts, marker)):
        text += f" Pass `ignore_index={marker}`, and leave those out of any accuracy too."
        return Proposal("ignore_index", text, edits)
    is_a_class = ignored is not None and facts.is_valid(ignored)
    if is_a_class and facts.suspect("pad") and (edits := markers.with_ignore_index(facts, marker)):
        text += f" That is a valid class, which is then never learnt. Pass `ignore_index={marker}` in its place."
        return Proposal("ignore_index", text, edits)
    text += f" Mark those with {ignored}, its `ignore_index`, instead."
    edits = recode.at_the_call(facts, f"{{x}}.masked_fill({{x}} == {marker}, {ignored or 0})")
    return Proposal("ignore_index", text, edits)


def _in_an_embedding(facts: Facts, marker: int, start: str) -> Proposal:
    text = f"{start}, but an embedding cannot skip anything. "
    if marker == facts.bound:
        text += f"It needs a row for that id too, and {the_size(facts)}."
        return Proposal("ignore_index", text, resized(facts, marker + 1))
    if marker == -100 and (edits := markers.copied_labels(facts, marker)):
        text += "The labels and the inputs are one tensor here. Put the -100 into a copy that only the loss gets."
        return Proposal("ignore_index", text, edits)
    if (writer := facts.suspect("default")) is not None:
        text += f"Give unknown items an id of their own at {writer.where}, and count it in the table's size."
        return Proposal("ignore_index", text)
    padding = markers.padding_id(facts)
    if marker == -100:
        text += "Keep the pad id in the inputs, and -100 in the labels only."
    else:
        text += "Pad with an id that has a row."
    if padding is None:
        text += " Set one aside for it with `padding_idx`, since reusing a real id would feed that item to the model."
    return Proposal("ignore_index", text, [] if padding is None else markers.with_stand_in(facts, marker, padding))


def _in_a_lookup(facts: Facts, marker: int, start: str) -> Proposal:
    call = facts.call
    if call and not call.direct:
        text = f"{start}, but `{call.callee or 'the library'}` uses it as an index. "
        if any(re.search(r"(?i)crf", frame.file or "") for frame in facts.finding.frames):
            text += (
                f"A CRF looks up every tag before it applies its mask. Give it a valid tag in place of {marker}. "
                "Those that its mask does not hide, such as special tokens, are then trained as that tag, so choose "
                'the one for "outside".'
            )
            return Proposal("ignore_index", text, markers.with_stand_in(facts, marker, 0))
        text += (
            f"If it takes an `ignore_index`, pass {marker}. Otherwise leave the positions where the label == {marker} "
            "out of both its arguments."
        )
        return Proposal("ignore_index", text)
    name = "indexing" if facts.finding.call == "index" else f"`{facts.finding.call}`"
    text = (
        f"{start}, but {name} has no `ignore_index`, and masking its result comes too late. Give those positions a "
        "stand-in, and zero their result."
    )
    return Proposal("ignore_index", text, markers.zeroed_lookup(facts, marker))
