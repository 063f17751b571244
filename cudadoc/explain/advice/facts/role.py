"""What the bad value stands for. 255 marks a void pixel whether it reaches a loss, `one_hot` or `weights[mask]`."""

from __future__ import annotations

import ast
import re
from typing import TYPE_CHECKING

from ....program.adapters import torch_geometric, transformers
from ....report import MAX_VALUES
from ....report.usual_causes import Role
from .. import thresholds
from .call import THIN_WRAPPER
from .columns import LABEL_WORDS
from .nodes import bare, called, words

if TYPE_CHECKING:
    from . import Facts

POSITIONS = words(r"pos|posn|posemb\w*|position\w*|wpe|pe|rope|rotary|cos|sin|freqs")
SEGMENTS = re.compile(r"(?i)token_?type|(?<![a-z])(seg|segment)(?![a-z])")
_CACHE = words("cache|kv")
_SCHEDULE = words(r"alphas?|betas?|sigmas?|timesteps?|schedule|scheduler|cumprod|noise")
_GRAPH = words(r"edges?|nodes?|adj")
_TEXT = words(r"tok|tokens?|words?|vocab|wte|input_ids|text|chars?|src|tgt|trg|shared")
_DETECTOR = re.compile(r"torchvision[/\\]models[/\\]detection")
_FLOAT_ROLES: dict[str, Role] = {"weight": "sampling_weight", "row_total": "sampling_weight", "nonnegative": "scale"}


def find_role(facts: Facts) -> Role:
    finding = facts.finding
    kind, frames = finding.valid.kind, finding.frames
    if kind == "probability":
        return "binary_target" if finding.tensors[0].name == "target" else "prediction"
    if kind == "mask_total":
        return "image_slots"
    if kind not in ("index", "token", "label"):
        return _FLOAT_ROLES.get(kind, "other") if "float" in finding.tensors[0].dtype else "other"
    if "ctc" in finding.op:
        return "ctc_target"
    index_words, table_words = _index_words(facts), facts.table_words
    if any(_DETECTOR.search(frame.file or "") for frame in frames) and (kind == "label" or "label" in index_words):
        return "box_label"
    if kind == "label":
        return "mask" if _is_mask(facts, index_words) else "label"
    if kind == "index" and (transformers.runs_cache_update(frames) or _is_cache(facts, table_words)):
        return "cache_slot"
    if SEGMENTS.search(table_words) and kind == "token":
        return "token_type"
    if _is_position(facts, f"{table_words} {index_words}"):
        return "position"
    if torch_geometric.runs_graph_code(frames) or _GRAPH.search(f"{index_words} {_words_on_the_way(facts)}"):
        return "node"
    is_named_label = kind == "index" and LABEL_WORDS.search(index_words) and not _is_a_coordinate(facts)
    if is_named_label or (kind == "index" and facts.table is not None):
        return "mask" if _is_mask(facts, index_words) else "label"
    if _SCHEDULE.search(f"{table_words} {index_words}") or (index_words.strip() == "t" and kind == "index"):
        return "timestep"
    if kind == "token" or transformers.runs_logits_processor(frames):
        is_text = kind == "index" or _TEXT.search(f"{table_words} {index_words}") or facts.is_pretrained
        return "token" if is_text or facts.vocabulary else "category"
    if finding.bad_values == [-100]:
        return "mask" if _is_mask(facts, index_words) else "label"
    return "mask" if finding.bad_values == [255] and _is_mask(facts, index_words) else "index"


def _index_words(facts: Facts) -> str:
    """What the innermost line calls the bad argument."""
    call = facts.call
    if call and call.direct:
        return ast.unparse(bare(call.bad)) if call.bad else ""
    library = [frame for frame in facts.finding.frames if not THIN_WRAPPER.search(frame.file or "")]
    inner = [frame for frame in library if frame.function != "__torch_function__"][-1:]
    return " ".join(frame.code[slice(*frame.columns)] if frame.columns else frame.code for frame in inner)


def _is_a_coordinate(facts: Facts) -> bool:
    """In `image[y, x]`, `y` is no label."""
    node = facts.call and facts.call.node
    names = [ast.unparse(each) for each in getattr(getattr(node, "slice", None), "elts", [])]
    return any(re.fullmatch(r"xs?", name) for name in names)


def _words_on_the_way(facts: Facts) -> str:
    return " ".join(facts.names_on_the_way) if facts.finding.valid.kind == "index" else ""


def _is_cache(facts: Facts, table_words: str) -> bool:
    writes = facts.finding.call.startswith(("index_copy", "index_put", "scatter"))
    return writes and bool(_CACHE.search(table_words)) and facts.numbers[:1] >= [facts.bound]


def _is_mask(facts: Facts, index_words: str) -> bool:
    """Many losses flatten the mask first, so its name and its values count as well as its shape."""
    shape, spread = facts.finding.tensors[0].shape, facts.finding.spread
    if len(shape) >= 3 and min(shape[-2:]) >= thresholds.MIN_MASK_SIDE:
        return True
    is_black_and_white = (spread.minimum, spread.maximum, spread.distinct) == (0, 255, 2)
    return facts.count >= thresholds.MIN_FLAT_MASK and (is_black_and_white or "mask" in index_words.lower())


def _is_position(facts: Facts, names: str) -> bool:
    """The bad values must count upwards from the bound along a sequence. A name alone proves little."""
    finding, bad = facts.finding, facts.numbers
    if not bad or bad[0] < 0:
        return False
    shape, is_named = finding.tensors[0].shape or [1], bool(POSITIONS.search(names))
    if finding.bad_count is None:
        return is_named and max(shape) + 2 > bad[-1]
    if bad != list(range(bad[0], facts.largest + 1)[:MAX_VALUES]):
        return False
    if is_named:  # a few new positions after those in a cache, or every position from the start
        return (finding.spread.distinct or 0) >= facts.largest - int(finding.spread.minimum or 0) - 1
    counted = (hop.node for hop in facts.flow if called(hop.node) == "arange")
    is_counted = any(re.search(r"\.size\(|\.shape\[|seq|len|\bT\b", ast.unparse(node)) for node in counted)
    return finding.valid.kind == "token" and is_counted and finding.spread.distinct == facts.largest + 1
