"""The headline, and the wording of numbers and lists."""

from __future__ import annotations

from collections.abc import Sequence

from .. import MAX_VALUES, Finding, Report, Valid, Value
from .safe import one_line

_CALLS = {"index": "Indexing", "index_put": "Assignment by index"}
_NOUNS = {"label": ("label", "labels"), "token": ("id", "ids"), "index": ("index", "indices")}


def headline(report: Report) -> str:
    """What is wrong, in one sentence."""
    if report.finding is None:
        return one_line(
            f"{report.error.message.rstrip('. ') or report.error.type}, and its cause is not known yet", 300
        )
    return finding_headline(report.finding)


def finding_headline(finding: Finding) -> str:
    if finding.approximate:
        lead = "Likely cause: "
    else:
        lead = "Warning: " if finding.unchecked and finding.evidence == "protected" else ""
    return one_line(lead + _violation(finding), 400)


def reminder(report: Report) -> str:
    """Two lines for a later cell that fails because the CUDA context is already dead."""
    if report.finding:
        site = report.finding.site
        what = f", from {site.where}: {site.code}"
    elif report.error.site:
        what = f", first noticed at {report.error.site.where}: {report.error.site.code}"
    else:
        what = f": {report.error.message}"
    restore = ", then run %load_ext cudadoc and %cudadoc restore" if report.restorable else ""
    return (
        one_line(f"cudadoc: this is still the earlier GPU failure{what}", 300)
        + f"\nThe GPU is unusable until you restart the kernel{restore}."
    )


def number(value: Value) -> str:
    """An element as one would type it."""
    if not isinstance(value, float):
        return "NaN" if value == "nan" else one_line(str(value), 40)
    short = f"{value:.4g}"
    # 1.0000001 is no probability, and must not be shown as 1.
    return f"{value:.9g}" if float(short) == 1 and value != 1 else short


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listed(items: Sequence[str]) -> str:
    """As in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def position(indices: Sequence[int | str]) -> str:
    return f"[{', '.join(map(str, indices))}]"


def valid_range(valid: Valid) -> str:
    if valid.low is not None and valid.high is not None:
        text = f"{number(valid.low)} to {number(valid.high)}" if valid.low < valid.high else "none"
        text = f"only {number(valid.low)}" if valid.low == valid.high else text
    elif valid.low is not None:
        text = f"{number(valid.low)} or more"
    else:
        text = "any" if valid.high is None else f"at most {number(valid.high)}"
    return text if valid.ignore is None else f"{text}, or {valid.ignore} to ignore"


def bad_values(finding: Finding) -> str:
    """The bad values, in few enough words for a headline."""
    texts = list(dict.fromkeys(map(number, finding.bad_values)))
    if len(texts) <= 3:
        return listed(texts)
    if any(isinstance(value, float) for value in finding.bad_values):
        return f"values such as {listed(_worst(finding)[:4])}"
    if len(finding.bad_values) < MAX_VALUES:
        return f"{texts[0]}, {texts[1]}, ..., {texts[-1]}"
    return f"{texts[0]}, {texts[1]} and more"


def _worst(finding: Finding) -> list[str]:
    """The extremes. The list of bad values may have been cut, but the spread has both ends."""
    valid, spread = finding.valid, finding.spread
    worst = [value for value in finding.bad_values[:1] if not isinstance(value, str)]
    if spread.maximum is not None and valid.high is not None and spread.maximum > valid.high:
        worst.append(spread.maximum)
    worst_first = [*worst, *(value for value in finding.bad_values if isinstance(value, str))]
    return list(dict.fromkeys(map(number, worst_first)))


def _violation(finding: Finding) -> str:
    call, valid = _CALLS.get(finding.call, finding.call), finding.valid
    name = finding.tensors[0].name if finding.tensors else "its input"
    values = bad_values(finding) or "a bad value"
    if valid.kind in _NOUNS:
        noun = _NOUNS[valid.kind][len(finding.bad_values) > 1]
        got = f"{noun} {values}" if finding.bad_values else f"a bad {noun}"
        if finding.bound is None:
            return f"{call} got {got}{_valid_note(valid)}"
        return f"{call} got {got}, but {_limit(finding, finding.bound)}{_valid_note(valid)}"
    exact = valid.low is not None and valid.low == valid.high
    allowed = number(valid.low) if exact and valid.low is not None else valid_range(valid)
    match valid.kind:
        case "probability":
            return f"{call} got {values} in {name}, but probabilities must lie between 0 and 1"
        case "weight":
            return f"{call} got {values} in {name}, but sampling weights must be finite and not negative"
        case "nonnegative":
            return f"{call} got {values} in {name}, but every value there must be {allowed}"
        case "offset":
            return f"{call} got {values} in {name}, but an offset there must be {allowed}"
        case "step":
            return f"{call} got a step of {values} from one element of {name} to the next, but it must be {allowed}"
        case "row_total":
            rows = "a row" if finding.bad_count in (None, 1) else f"{finding.bad_count:,} rows"
            return f"{call} got {rows} of {name} with no weight above zero, so there is nothing to draw from"
        case "row_sum":
            return f"{call} got a row of {name} whose sum overflows float16, so the GPU cannot normalise it"
        case "mask_total":
            return f"{call} got a mask that selects {values} of the elements, but that number must be {allowed}"
        case "total":
            return f"{call} got {name} with a sum of {values}, but the sum must be {allowed}"
        case "assertion":
            return f"{call} failed: {finding.message or 'the tensor it asserts is zero'}"
    return f"{call} got {values} in {name}{_valid_note(valid)}"


def _valid_note(valid: Valid) -> str:
    return "" if valid.low is None and valid.high is None else f" (valid: {valid_range(valid)})"


def _limit(finding: Finding, bound: int) -> str:
    if finding.valid.kind == "token":
        return f"the table has {bound} {'row' if bound == 1 else 'rows'}"
    if finding.valid.kind == "label":
        classes = f"{bound} {'class' if bound == 1 else 'classes'}"
        return f"it encodes {classes}" if "one_hot" in finding.call else f"the model has {classes}"
    dim = next((tensor.limit_dim for tensor in finding.tensors if tensor.limit_dim is not None), None)
    return f"the size is {bound}" if dim is None else f"dimension {dim} has size {bound}"
