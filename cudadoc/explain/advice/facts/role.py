"""What the bad value stands for. 255 marks a void pixel whether it reaches a loss, `one_hot` or `weights[mask]`."""

import ast
import re

from ....program.adapters import torch_geometric, transformers
from ....program.source.nodes import bare, called
from ....report import MAX_VALUES
from ....report.usual_causes import Role
from .. import thresholds
from .basic import BasicFacts
from .call import THIN_WRAPPER, code_of
from .names import LABELS, POSITIONS, SEGMENTS, words

CLASS_ROLES = ("label", "mask", "box_label", "ctc_target")
_SCHEDULE = words(r"alphas?|betas?|sigmas?|timesteps?|schedule|scheduler|cumprod|noise")
_GRAPH = words(r"edges?|nodes?|adj")
_TEXT = words(r"tok|tokens?|words?|vocab|wte|input_ids|text|chars?|src|tgt|trg|shared")
_DETECTOR = re.compile(r"torchvision[/\\]models[/\\]detection")
_FLOAT_ROLES: dict[str, Role] = {"weight": "sampling_weight", "row_total": "sampling_weight", "nonnegative": "scale"}


def find_role(facts: BasicFacts, has_vocabulary: bool) -> Role:
    finding = facts.finding
    kind, frames = facts.kind, finding.frames
    if kind == "probability":
        return "binary_target" if finding.tensors[0].name == "target" else "prediction"
    if kind == "mask_total":
        return "image_slots"
    if kind not in ("index", "token", "label"):
        return _FLOAT_ROLES.get(kind, "other") if "float" in facts.dtype else "other"
    if "ctc" in finding.op:
        return "ctc_target"
    index_words, table_words = _index_words(facts), facts.table_words
    if any(_DETECTOR.search(frame.file or "") for frame in frames) and (kind == "label" or "label" in index_words):
        return "box_label"
    class_role: Role = "mask" if _is_mask(facts, index_words) else "label"
    if kind == "label":
        return class_role
    if kind == "index" and transformers.runs_cache_update(frames):
        return "cache_slot"
    if SEGMENTS.search(table_words) and kind == "token":
        return "token_type"
    if _is_position(facts, f"{table_words} {index_words}"):
        return "position"
    on_the_way = facts.names_on_the_way if kind == "index" else []
    if torch_geometric.runs_graph_code(frames) or _GRAPH.search(" ".join([index_words, *on_the_way])):
        return "node"
    is_named_label = kind == "index" and LABELS.search(index_words) and not _is_a_coordinate(facts)
    if is_named_label or (kind == "index" and facts.table is not None):
        return class_role
    if _SCHEDULE.search(f"{table_words} {index_words}") or (index_words.strip() == "t" and kind == "index"):
        return "timestep"
    if kind == "token" or transformers.runs_logits_processor(frames):
        is_text = kind == "index" or _TEXT.search(f"{table_words} {index_words}") or facts.is_pretrained
        return "token" if is_text or has_vocabulary else "category"
    is_marker = finding.bad_values == [-100] or (finding.bad_values == [255] and class_role == "mask")
    return class_role if is_marker else "index"


def _index_words(facts: BasicFacts) -> str:
    """Returns what the innermost line calls the bad argument."""
    call = facts.call
    if call and call.direct:
        return ast.unparse(bare(call.bad)) if call.bad else ""
    library = [frame for frame in facts.finding.frames if not THIN_WRAPPER.search(frame.file or "")]
    return next((code_of(frame) for frame in reversed(library) if frame.function != "__torch_function__"), "")


def _is_a_coordinate(facts: BasicFacts) -> bool:
    """Says whether the index stands beside an `x`, as in `image[y, x]`, where `y` is no label."""
    node = facts.call and facts.call.node
    names = [ast.unparse(each) for each in getattr(getattr(node, "slice", None), "elts", [])]
    return any(re.fullmatch(r"xs?", name) for name in names)


def _is_mask(facts: BasicFacts, index_words: str) -> bool:
    """Says whether the labels are pixels. Many losses flatten a mask first, so its name and values count too."""
    shape, spread = facts.shape, facts.finding.spread
    if len(shape) >= 3 and min(shape[-2:]) >= thresholds.MIN_MASK_SIDE:
        return True
    is_black_and_white = (spread.minimum, spread.maximum, spread.distinct) == (0, 255, 2)
    return facts.count >= thresholds.MIN_FLAT_MASK and (is_black_and_white or "mask" in index_words.lower())


def _is_position(facts: BasicFacts, names: str) -> bool:
    """Says whether the bad values count upwards along a sequence. A name alone proves little."""
    finding, bad = facts.finding, facts.numbers
    if not bad or facts.is_negative:
        return False
    shape, is_named = facts.shape or [1], bool(POSITIONS.search(names))
    if finding.bad_count is None:
        return is_named and max(shape) + 2 > bad[-1]
    if bad != list(range(bad[0], facts.largest + 1)[:MAX_VALUES]):
        return False
    if is_named:  # a few new positions after those in a cache, or every position from the start
        return (finding.spread.distinct or 0) >= facts.largest - int(finding.spread.minimum or 0) - 1
    counted = (hop.node for hop in facts.flow if called(hop.node) == "arange")
    is_counted = any(re.search(r"\.size\(|\.shape\[|seq|len|\bT\b", ast.unparse(node)) for node in counted)
    return facts.kind == "token" and is_counted and finding.spread.distinct == facts.largest + 1
