"""Masks that were treated as pictures by Pillow, OpenCV or torchvision: blended, compressed, or made grey."""

import ast
import re

from ....program.source.document import Statement
from ....program.source.edits import Edit, replace, with_keywords
from ....program.source.flow import calls_among
from ....program.source.nodes import argument, called, receiver
from .. import thresholds
from ..facts import Facts
from ..fixes import marks, recode
from ..hypothesis import Hypothesis, Readings, Remedy, remedy
from ..phrases import at, quoted, some, the_size

# A function that resizes, the keyword and position by which it takes its method, and its name for "nearest".
# albumentations already treats masks apart, and NumPy's and scikit-image's functions take no such argument.
_RESIZES = [
    (r"(cv2?)\.resize", "interpolation", None, r"\1.INTER_NEAREST"),
    (r"(?!A\.|albumentations\.)(.+)\.Resize", "interpolation", 1, r"\1.InterpolationMode.NEAREST"),
    (r"Resize", "interpolation", 1, "torchvision.transforms.InterpolationMode.NEAREST"),
    (r"(.*\.)?(T?F|functional)\.resize", "interpolation", 2, "torchvision.transforms.InterpolationMode.NEAREST"),
    (r"(?!(np|numpy|(skimage\.)?transform)\.)(?s:.+)\.resize", "resample", 1, "Image.NEAREST"),
]


def blended(facts: Facts) -> Readings:
    """Recognises values between a mask's real ones, by the step that made them or by how few pixels hold them."""
    bad, counts = facts.numbers, facts.batch_counts
    if facts.largest > 255 or bad == [255]:
        return
    common = sorted(counts, key=counts.__getitem__)[-facts.bound - 1 :]
    between = [value for value in counts if not facts.is_valid(value) and value != 255 and value not in common]
    is_border = sum(counts[value] for value in between) < thresholds.BORDER_PIXELS * facts.count
    text = f"Values such as {some(bad[:: len(bad) // 3 + 1])} in {facts.subject('the mask')} are no classes: "
    cure = "Resize masks with nearest-neighbour sampling"
    stored = next((each.file for each in facts.origin.shown_samples if each.file_holds_value), None)
    seen = [(facts.made_at, call) for call in facts.made_at.calls()] if facts.made_at else []
    resize = next(filter(None, (_nearest(*each) for each in [*seen, *calls_among(facts.flow)] if not stored)), None)
    if stored and stored.lower().endswith((".jpg", ".jpeg")):
        text += (
            f"{quoted(stored)} is a JPEG, whose lossy compression scatters values around each real one. Export the "
            "masks again as PNG. Rounding each pixel to the nearest real value comes close, but errs along borders."
        )
        yield Hypothesis("mask_blended", text, [], "shown")
    elif resize and ((is_seen := resize.statement is facts.made_at) or (is_border and (between or not counts))):
        text += f"resizing it like a picture{at(resize.statement)} blends the numbers along each border. {cure}."
        yield Hypothesis("mask_blended", text, _without_blending(facts, resize), "shown" if is_seen else "likely")
    elif is_border and len(between) >= thresholds.BLENDED_VALUES and facts.largest >= thresholds.BRIGHT:
        text += "they lie between its real ones, so it was probably resized like a picture or saved as a JPEG. "
        yield Hypothesis("mask_blended", f"{text}{cure}, and store them as PNG.")


def _without_blending(facts: Facts, resize: Edit) -> list[Remedy]:
    """Resizes by the nearest neighbour. A real 255 is still there afterwards, and is void or the one foreground."""
    counts = facts.batch_counts
    if facts.largest < 255 or facts.ignored in (None, 255):
        return remedy([resize], remakes_values=True)
    if facts.bound == 2 and counts.get(1, 0) < counts.get(255, 0) * thresholds.RARE_BESIDE_A_CLASS:
        note, edits = "That leaves 255 for white, which must become class 1.", recode.at_the_call(facts, "{x} // 255")
    else:
        note, edits = "That leaves 255, which probably marks unlabelled pixels.", marks.with_ignore_index(facts, 255)
    return remedy([resize, *edits] if edits else [], note, remakes_values=True, skipped=[255])


def grey_levels(facts: Facts, values: list[int], renumbering: list[Remedy]) -> Hypothesis | None:
    """Words gaps between a mask's values, if those are as bright as colours."""
    if facts.role != "mask" or not 3 * facts.bound <= values[-1] <= 255:
        return None
    subject = facts.subject("the mask")
    if values == [0, 255] and facts.bound == 2:
        text = (
            f"The 255 in {subject} is probably the white of a black and white image, and ignoring it would leave only "
            "background. Make it class 1."
        )
        return Hypothesis("mask_0_255", text, recode.recode(facts, recode.arithmetic("{x} // 255", {0: 0, 255: 1})))
    text = f"The values in {subject}, {some(values)}, are probably colours or grey levels, and {the_size(facts)}. "
    for hop in facts.flow:
        if isinstance(call := hop.node, ast.Call) and called(call) == "convert" and (image := receiver(call)):
            note = "A palette image stores the class numbers, and `convert` replaces them by their colours."
            as_stored = remedy([replace(hop.statement, {call: hop.statement.code(image)})], note, remakes_values=True)
            return Hypothesis("mask_colours", f"{text}The loss needs class numbers.", as_stored + renumbering)
    return Hypothesis("mask_colours", f"{text}Renumber them, with one table for all the masks.", renumbering)


def _nearest(statement: Statement, call: ast.Call) -> Edit | None:
    """Makes one call resize by the nearest neighbour. Returns None for any call that does not blend."""
    callee = "" if "nearest" in statement.code(call).lower() else statement.code(call.func)
    if callee.endswith("interpolate") and argument(call, None, "mode"):
        return with_keywords(statement, call, mode='"nearest"', align_corners=None, antialias=None)
    for pattern, keyword, position, code in _RESIZES:
        if found := re.fullmatch(pattern, callee):
            if given := argument(call, position, keyword):
                return None if statement.code(given) == "0" else replace(statement, {given: found.expand(code)})
            return with_keywords(statement, call, **{keyword: found.expand(code)})
    return None
