"""What the bad value stands for. 255 marks a void pixel whether it reaches a loss, `one_hot` or `weights[mask]`.

The operator, the shapes, the operations on the value's way and a library's own code tell. The user's names do not.
"""

import ast
import re

from ....program.adapters import torch_geometric, torchvision, transformers
from ....program.objects import peek
from ....program.source.flow import Hop, calls_among
from ....program.source.nodes import argument, bare, called
from ....report import MAX_VALUES
from ....report.usual_causes import Role
from .. import thresholds
from .basic import BasicFacts

CLASS_ROLES = ("label", "mask", "box_label", "ctc_target")
_LIBRARY_LABELS = re.compile("label|target|tags")
_FLOAT_ROLES: dict[str, Role] = {"weight": "sampling_weight", "row_total": "sampling_weight", "nonnegative": "scale"}


def find_role(facts: BasicFacts, has_vocabulary: bool) -> Role:
    finding, kind = facts.finding, facts.kind
    if kind == "probability":
        return "binary_target" if finding.tensors[0].name == "target" else "prediction"
    if kind == "mask_total":
        return "image_slots"
    if kind not in ("index", "token", "label"):
        return _FLOAT_ROLES.get(kind, "other") if "float" in facts.dtype else "other"
    if "ctc" in finding.op:
        return "ctc_target"
    if kind == "index" and facts.runs(transformers.CACHE):
        return "cache_slot"
    if kind != "label" and _is_position(facts):
        return "position"
    if kind == "token" and transformers.TOKEN_TYPE_WORDS.search(facts.library_code):
        return "token_type"
    if kind == "token" or facts.runs(transformers.LOGITS_PROCESSOR, innermost=True):
        return "token" if kind == "index" or facts.is_pretrained or has_vocabulary else "category"
    if kind == "index" and (facts.runs(torch_geometric.GRAPH_CODE) or edge_list(facts)):
        return "node"
    if kind == "label" or _indexes_by_class(facts):
        return "box_label" if facts.runs(torchvision.DETECTORS) else "mask" if _is_mask(facts) else "label"
    is_schedule = any(called(hop.node) in ("linspace", "cumprod") for hop in facts.flow_of_table)
    return "timestep" if is_schedule and len(finding.tensors[-1].shape) == 1 else "index"


def edge_list(facts: BasicFacts) -> Hop | None:
    """Returns the tensor of two rows, sources and destinations, that the index is taken from."""
    for hop in facts.flow:
        shape = peek.shape(facts.bindings.value(hop.node, hop.statement)) or []
        is_row = facts.library_code or (hop.keys[:1] in ((0,), (1,)) and facts.shape == shape[1:])
        if len(shape) == 2 == shape[0] < shape[1] and is_row:
            return hop
    return None


def _indexes_by_class(facts: BasicFacts) -> bool:
    """Says whether an index is a class: it picks from a model's scores, or a loss gets it too, or it is a mask."""
    call, finding = facts.call, facts.finding
    is_label = finding.bad_values == [-100] or _LIBRARY_LABELS.search(facts.library_code)
    picks_scores = facts.table is not None or any(called(hop.node).endswith("softmax") for hop in facts.flow_of_table)
    is_pixel = (len(finding.tensors[-1].shape) == 1 or finding.call.startswith("scatter")) and _is_mask(facts)
    losses = facts.bindings.calls_to("cross_entropy|nll_loss")
    targets = (argument(loss, 1, "target") for each, loss in losses if each.function is call.statement.function)
    is_target = call.bad and ast.unparse(bare(call.bad)) in {ast.unparse(bare(each)) for each in targets if each}
    return bool(is_label or picks_scores or is_pixel or is_target)


def _is_mask(facts: BasicFacts) -> bool:
    """Says whether the labels are pixels. Many losses flatten a mask first, so what it was before counts too."""
    shapes, spread = [facts.shape], facts.finding.spread
    if facts.count >= thresholds.MIN_FLAT_MASK:
        if (spread.minimum, spread.maximum, spread.distinct) == (0, 255, 2):
            return True
        earlier = (peek.shape(facts.bindings.value(hop.node, hop.statement)) for hop in facts.flow if not hop.keys)
        shapes += filter(None, earlier)
    return any(len(shape) >= 3 and min(shape[-2:]) >= thresholds.MIN_MASK_SIDE for shape in shapes)


def _is_position(facts: BasicFacts) -> bool:
    """Says whether the bad values count upwards along a sequence: a library says so, or an `arange` of its length."""
    bad = facts.numbers
    if not bad or facts.is_negative:
        return False
    if facts.finding.bad_count is not None and bad != list(range(bad[0], facts.largest + 1)[:MAX_VALUES]):
        return False
    if facts.library_code:
        return bool(transformers.POSITION_WORDS.search(facts.library_code))
    counted = [Hop(at, end) for at, call in calls_among(facts.flow) if called(call) == "arange" for end in call.args]
    for hop in facts.inputs_of(*counted):
        is_size = called(hop.node) == "size" or getattr(hop.node, "attr", None) == "shape"
        counts_rows = hop.keys[:1] == (0,) or ast.unparse(hop.node).endswith("size(0)")
        if is_size and (facts.kind == "token" or not counts_rows):
            return True
    return False
