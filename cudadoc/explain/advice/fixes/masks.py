"""Lines that read and resize a mask without changing its class numbers."""

from __future__ import annotations

import ast
import re

from ....program.source.document import Statement
from ....program.source.flow import calls_among
from ....program.source.nodes import argument, called, receiver
from ..facts import Facts
from .edits import Edit, replace, with_keywords

_MASK = re.compile(r"(?i)mask|label|target|seg|annot|trimap|(^|[^a-z])(gt|y|lbl|msk)($|[^a-z])")
_SCORES = re.compile(r"(?i)logit|pred|out|score")


def nearest_resize(facts: Facts) -> list[Edit]:
    """Changes a statement that resizes a mask with blending, so that it does not blend."""
    named = [(each, call) for each, call in facts.bindings.calls if _MASK.search(each.text.partition("=")[0])]
    for statement, call in [*calls_among(facts.flow), *named]:
        blends = called(call) in ("resize", "Resize", "interpolate") and "nearest" not in statement.code(call).lower()
        if blends and not _SCORES.search(statement.text.partition("=")[0]) and (edit := _nearest(statement, call)):
            return [edit]
    return []


def without_conversion(facts: Facts) -> list[Edit]:
    """Takes out a `.convert("L")`, which replaces a palette's class numbers by the brightness of their colours."""
    for hop in facts.flow:
        if isinstance(call := hop.node, ast.Call) and called(call) == "convert" and (image := receiver(call)):
            return [replace(hop.statement, {call: hop.statement.code(image)})]
    return []


def _nearest(statement: Statement, call: ast.Call) -> Edit | None:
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
