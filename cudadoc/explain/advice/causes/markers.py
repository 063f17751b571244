"""Values that are marks or colours, and not classes: padding, void, placeholders, and masks treated as pictures."""

import ast
import re

from ....program.adapters import transformers
from ....program.objects import peek
from ....program.source.document import Statement
from ....program.source.flow import calls_among
from ....program.source.nodes import argument, base_name, called, constant, receiver
from ....program.source.usage import nodes_in
from .. import thresholds
from ..facts import Facts
from ..facts.names import PLACEHOLDER
from ..fixes import recode, samples
from ..fixes.edits import Edit, operand, put_through, replace, twins, with_keywords
from ..fixes.resize import resized
from ..proposal import Proposal, how_many, some, the_size

_USUAL_MARKERS = (-1, -100, 255)
_IMAGE_PLACEHOLDER = -200  # as LLaVA and the models derived from it have it
_BYTE_CLASSES = 200  # with more outputs than this, 255 may be a class
_MASK = re.compile(r"(?i)mask|label|target|seg|annot|trimap|(^|[^a-z])(gt|y|lbl|msk)($|[^a-z])")
_SCORES = re.compile(r"(?i)logit|pred|out|score")


def placeholder(facts: Facts) -> list[Proposal]:
    marker = facts.numbers[0]
    named = [name for name, value in facts.namespace.constants.items() if value == marker and PLACEHOLDER.search(name)]
    if len(facts.numbers) > 1 or marker >= 0 or facts.role != "token" or not (named or marker == _IMAGE_PLACEHOLDER):
        return []
    text = f"{marker} is {f'`{named[0]}`, a' if named else 'probably a'} placeholder for an image or the like. "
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
            f"-1 is the code that {encoder.statement.where} gives a missing value, or one outside the known "
            f'categories; {how_many(facts)} have it. Fill or drop those before you encode, or make "unknown" a '
            "category of its own and count it in the size."
        )
        return [Proposal("missing_category", text, [], "shown")]
    meaning = "unlabelled pixels" if facts.role == "mask" else "padding" if is_padding else "padding or missing items"
    who = "the collator writes it, at " if writer and writer.stage == "collator" else "written at "
    evidence = (
        f"{who}{writer.statement.where}" if writer else declared or ("it fills the ends of rows" if is_padding else "")
    )
    subject = facts.subject("the mask" if facts.role == "mask" else "the labels" if facts.is_class else "the ids")
    text = f"In {subject}, {marker} probably marks {meaning}{f' ({evidence})' if evidence else ''}"
    if "nll_loss" in facts.finding.op:
        proposal = _ignored_by_the_loss(facts, marker, text)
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
    """Gives both readings of a -1, where the last class does not occur."""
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


def _ignored_by_the_loss(facts: Facts, marker: int, start: str) -> Proposal:
    ignored = facts.ignored
    text = f"{start}, but the loss skips only {ignored}."
    skips_a_class = ignored is not None and facts.is_valid(ignored) and facts.suspect("pad")
    if (skips_a_class or recode.ignored_in_use(facts) is None) and (edits := _with_ignore_index(facts, marker)):
        text += " That is a valid class, which is then never learnt." if skips_a_class else ""
        text += f" Pass `ignore_index={marker}`, and leave those out of any accuracy too."
        return Proposal("ignore_index", text, edits)
    text += f" Mark those with {ignored}, its `ignore_index`, instead."
    edits = recode.at_the_call(facts, f"{{x}}.masked_fill({{x}} == {marker}, {ignored or 0})")
    return Proposal("ignore_index", text, edits)


def _in_an_embedding(facts: Facts, marker: int, start: str) -> Proposal:
    text = f"{start}, but an embedding cannot skip anything. "
    if marker == facts.bound:
        text += f"It needs a row for that id too, and {the_size(facts)}."
        return Proposal("ignore_index", text, resized(facts, marker + 1))
    if marker == -100 and (edits := _copied_labels(facts, marker)):
        text += "The labels and the inputs are one tensor here. Put the -100 into a copy that only the loss gets."
        return Proposal("ignore_index", text, edits)
    if (writer := facts.suspect("default")) is not None:
        text += f"Give unknown items an id of their own at {writer.statement.where}, and count it in the table's size."
        return Proposal("ignore_index", text)
    padding = _padding_id(facts)
    text += f"Give it an id that has a row, such as the pad id, and keep {marker} for the labels only."
    if padding is None:
        text += " Set one aside for it with `padding_idx`, since reusing a real id would feed that item to the model."
    return Proposal("ignore_index", text, [] if padding is None else _with_stand_in(facts, marker, padding))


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
            return Proposal("ignore_index", text, _with_stand_in(facts, marker, 0))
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
    return Proposal("ignore_index", text, _zeroed_lookup(facts, marker))


def _with_ignore_index(facts: Facts, marker: int) -> list[Edit]:
    call = facts.call
    if not call or not (node := call.direct_call):
        return []
    if called(node) in ("cross_entropy", "nll_loss"):
        return [with_keywords(each, twin, ignore_index=marker) for each, twin in twins(facts, call.statement, node)]
    for statement, maker in calls_among(facts.flow_of(call.statement, node.func)):
        if maker is node.func or called(maker) in ("CrossEntropyLoss", "NLLLoss"):
            return [with_keywords(statement, maker, ignore_index=marker)]
    return [Edit(f"{call.callee}.ignore_index = {marker}", "before", call.statement)]


def _with_stand_in(facts: Facts, marker: int, replacement: int | str) -> list[Edit]:
    """Replaces the marker within the call alone, so that a loss further down still sees the marker."""
    hop = facts.passed
    if hop is None or hop.keys or not isinstance(hop.node, ast.expr):
        return []
    return [put_through(hop.statement, hop.node, f"{{x}}.masked_fill({{x}} == {marker}, {replacement})")]


def _zeroed_lookup(facts: Facts, marker: int) -> list[Edit]:
    """Looks up a stand-in at the marked places, and makes the result zero there."""
    call, finding = facts.call, facts.finding
    if not call or not call.direct or not call.node or not call.bad:
        return []
    statement, bad = call.statement, operand(call.statement, call.bad)
    stand_in, keep = f"{bad}.masked_fill({bad} == {marker}, 0)", f"({bad} != {marker})"
    if finding.call.startswith("scatter") and isinstance(call.node, ast.Call):
        written = argument(call.node, 2, "value")
        if not written or constant(written) != 1:
            return []
        return [replace(statement, {call.bad: stand_in, written: f"{keep}.to(torch.{finding.tensors[1].dtype})"})]
    extra_dims = {"one_hot": 1, "gather": 0, "take_along_dim": 0, "index": len(finding.tensors[-1].shape) - 1}
    if finding.call not in extra_dims:
        return []
    other_indices = getattr(getattr(call.node, "slice", None), "elts", [])[1:]
    dims = extra_dims[finding.call] - len(other_indices)
    keep += f"[...{', None' * dims}]" if dims > 0 else ""
    whole, part = statement.code(call.node), statement.code(call.bad)
    head, _, tail = whole.rpartition(part)
    return [replace(statement, {call.node: f"({head}{stand_in}{tail} * {keep})"})]


def _copied_labels(facts: Facts, marker: int) -> list[Edit]:
    """Gives the labels their own copy, where the marker is written into another name for the inputs."""
    bindings = facts.bindings
    for statement in bindings.statements:
        match statement.node:
            case ast.Assign([ast.Subscript(target)], value) if bindings.number(value, statement) == marker:
                for alias in bindings.of_name(base_name(target), statement):
                    match alias.node:
                        case ast.Assign([name], ast.Name() | ast.Attribute() | ast.Subscript() as shared):
                            if ast.unparse(name) == ast.unparse(target):
                                return [replace(alias, {shared: f"{alias.code(shared)}.clone()"})]
    return []


def _padding_id(facts: Facts) -> int | str | None:
    """Returns an id that the inputs can be padded with: the one that the marker overwrote, or the table's own."""
    if writer := facts.suspect("write"):
        for node in nodes_in(writer.statement.node):
            match node:
                case ast.Compare(left, [ast.Eq()], [right]) if "mask" not in ast.unparse(left):
                    if (number := facts.bindings.number(right, writer.statement)) is not None:
                        return int(number)
    if (own := peek.integer(facts.table, "padding_idx")) is not None:
        return own
    return f"{facts.vocabulary.path}.pad_token_id" if facts.vocabulary and facts.vocabulary.is_tokenizer else None


def blended(facts: Facts) -> list[Proposal]:
    bad, counts = facts.numbers, facts.batch_counts
    if facts.role != "mask" or bad[0] < 0 or facts.largest > 255 or bad == [255]:
        return []
    edits = _nearest_resize(facts)
    if counts:
        common = sorted(counts, key=counts.__getitem__)[-facts.bound - 1 :]
        between = [value for value in counts if not facts.is_valid(value) and value != 255 and value not in common]
        share = sum(counts[value] for value in between) / facts.count
        is_border = share < thresholds.BORDER_PIXELS * (2 if edits else 1)
        fits = is_border and len(between) >= (2 if edits else thresholds.BLENDED_VALUES)
    else:
        fits = bool(edits) and bad[-1] > 2 * facts.bound
    if not fits or (facts.largest < thresholds.BRIGHT and not edits):
        return []
    text = (
        f"Values such as {some(bad[:: len(bad) // 3 + 1])} in {facts.subject('the mask')} lie between its real ones, "
        "so it was probably resized like a picture, which blends the class numbers along each border"
    )
    text += "." if edits else " (saving it as a JPEG does too)."
    text += " Resize masks with nearest-neighbour sampling, and store them as PNG."
    proposals = [Proposal("mask_blended", text, edits)]
    if facts.largest == 255 and facts.ignored not in (None, 255):
        is_binary = facts.bound == 2 and counts.get(1, 0) < counts.get(255, 0) * thresholds.RARE_BESIDE_A_CLASS
        rest = "That leaves 255, which probably marks unlabelled pixels"
        proposals.append(_white_as_one(facts) if is_binary else _ignored_by_the_loss(facts, 255, rest))
    return proposals


def black_and_white(facts: Facts) -> list[Proposal]:
    """Recognises a 255 that is the foreground. Ignoring it would train on the background alone, without any error."""
    if not facts.is_class or facts.numbers != [255] or facts.bound > 2 or 1 in facts.prevalence.counts:
        return []
    return [_white_as_one(facts)] if facts.role == "mask" and not facts.marker_declaration(255) else []


def _white_as_one(facts: Facts) -> Proposal:
    text = (
        f"The 255 in {facts.subject('the mask')} is probably the white of a black and white image, and ignoring it "
        "would leave only background. "
    )
    if not facts.prevalence.counts:
        text += "(If the mask also holds 1, then 255 means unlabelled: pass `ignore_index=255` instead.) "
    covers, edits = recode.recode(facts, recode.arithmetic("{x} // 255"))
    text += f"Make it class 1.{covers}"
    if facts.bound == 1:
        text += " The model then needs two outputs, or `BCEWithLogitsLoss` for its one."
    return Proposal("mask_0_255", text, edits, "shown" if facts.prevalence.whole else "likely")


def colours(facts: Facts) -> list[Proposal]:
    """Recognises a palette's grey levels or channels, by a few bright values that cover whole regions."""
    found = facts.prevalence
    values = [value for value in found.counts if value != 255 or len(found.counts) <= facts.bound]
    bright = [value for value in values if value >= facts.bound]
    if facts.role != "mask" or not bright or found.amount == "few" or min(values) < 0 or facts.numbers == [255]:
        return []
    has_small_classes = any(0 < value < facts.bound for value in values) and facts.bound < 10
    if max(bright) > 255 or max(bright) < 3 * facts.bound or len(values) > facts.bound + 1 or has_small_classes:
        return []
    text = (
        f"{facts.subject('The mask')} holds {some(found.counts)}, which are probably colours or grey levels and not "
        f"class numbers, and {the_size(facts)}. "
    )
    if edits := _without_conversion(facts):
        text += (
            "A palette image stores the class numbers, and `convert` replaces them by their colours. See whether the "
            'file\'s `mode` is "P"; if so, read it as it is.'
        )
        proposals = [Proposal("mask_colours", text, edits)]
        if len(values) == facts.bound:
            covers, mapped = recode.recode(facts, recode.renumber(facts, values))
            text = f"If it has no palette, map each value to a class.{covers}"
            proposals.append(Proposal("mask_colours", text, mapped, purpose="alternative"))
        return proposals
    text += "Renumber them: map each to its class, with one table for all the masks."
    if len(values) != facts.bound:
        text += " Count the values to find them all."
        return [Proposal("mask_colours", text, samples.count_values(facts), purpose="check")]
    covers, edits = recode.recode(facts, recode.renumber(facts, values))
    return [Proposal("mask_colours", text + covers, edits, "shown" if found.whole else "likely")]


def _nearest_resize(facts: Facts) -> list[Edit]:
    """Changes a statement that resizes a mask with blending, so that it does not blend."""
    named = [(each, call) for each, call in facts.bindings.calls if _MASK.search(each.text.partition("=")[0])]
    for statement, call in [*calls_among(facts.flow), *named]:
        blends = called(call) in ("resize", "Resize", "interpolate") and "nearest" not in statement.code(call).lower()
        if blends and not _SCORES.search(statement.text.partition("=")[0]) and (edit := _nearest(statement, call)):
            return [edit]
    return []


def _without_conversion(facts: Facts) -> list[Edit]:
    """Takes out a `.convert("L")`, which replaces a palette's class numbers by the brightness of their colours."""
    for hop in facts.flow:
        if isinstance(call := hop.node, ast.Call) and called(call) == "convert" and (image := receiver(call)):
            return [replace(hop.statement, {call: hop.statement.code(image)})]
    return []


def _nearest(statement: Statement, call: ast.Call) -> Edit | None:
    """Makes one call resize by the nearest neighbour. Returns None if it already does, or is not for masks alone."""
    name = called(call)
    owner = statement.code(call.func.value) if isinstance(call.func, ast.Attribute) else ""
    if name == "interpolate":
        if argument(call, None, "mode") is None:
            return None
        return with_keywords(statement, call, mode='"nearest"', align_corners=None, antialias=None)
    if owner in ("cv", "cv2"):
        return with_keywords(statement, call, interpolation=f"{owner}.INTER_NEAREST")
    if name == "Resize" and owner in ("A", "albumentations"):
        return None  # it already treats masks apart
    if name == "Resize" or owner.rpartition(".")[2] in ("F", "TF", "functional"):
        if name == "Resize" and not _MASK.search(statement.text.partition("=")[0]):
            return None  # the pictures go through it too
        modes = owner if name == "Resize" and owner else "torchvision.transforms"
        keyword, code, position = "interpolation", f"{modes}.InterpolationMode.NEAREST", 1 if name == "Resize" else 2
    elif owner and owner.rpartition(".")[2] not in ("np", "numpy", "transform"):
        keyword, code, position = "resample", "Image.NEAREST", 1
    else:
        return None
    if given := argument(call, position, keyword):
        return None if statement.code(given) == "0" else replace(statement, {given: code})
    return with_keywords(statement, call, **{keyword: code})
