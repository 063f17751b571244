"""The headline, and the wording of numbers and lists."""

import itertools
from collections.abc import Iterable, Sequence

from .. import MAX_VALUES, Finding, Report, Valid, Value
from .safe import one_line

SHOWN_NAMES = 6  # the most that are shown of names, samples and reasons
SHOWN_ITEMS = 12  # the most that are shown of notes, suggestions, advice and frames

_CALLS = {"index": "Indexing", "index_put": "Assignment by index"}
_NOUNS = {"label": ("label", "labels"), "token": ("id", "ids"), "index": ("index", "indices")}
# What the call got, for each other kind of valid range.
_VIOLATIONS = {
    "probability": "got {values} in {name}, but probabilities must lie between 0 and 1",
    "weight": "got {values} in {name}, but sampling weights must be finite and not negative",
    "nonnegative": "got {values} in {name}, but every value there must be {allowed}",
    "offset": "got {values} in {name}, but an offset there must be {allowed}",
    "step": "got a step of {values} from one element of {name} to the next, but it must be {allowed}",
    "row_total": "got {rows} of {name} with no weight above zero, so there is nothing to draw from",
    "row_sum": "got a row of {name} whose sum overflows float16, so the GPU cannot normalise it",
    "mask_total": "got a mask that selects {values} of the elements, but that number must be {allowed}",
    "total": "got {name} with a sum of {values}, but the sum must be {allowed}",
}


def headline(report: Report) -> str:
    """Returns one sentence that says what is wrong."""
    if report.dry_run:
        return one_line(report.error.message, 400)
    if report.finding:
        return finding_headline(report.finding)
    return one_line(f"{report.error.message.rstrip('. ') or report.error.type}, and its cause is not known yet", 300)


def finding_headline(finding: Finding) -> str:
    if finding.is_nan_stop:
        culprit = "the derivative of " * bool(finding.backward) + finding.call.replace("to_copy", "a cast")
        made = "" if finding.call == "backward" else f": {culprit} {'probably ' * finding.approximate}made the first "
        return one_line(f"{finding.message}{made}{made and _bad_values(finding)}", 400)
    if finding.approximate:
        lead = "Likely cause: "
    else:
        lead = "Warning: " if finding.unchecked and finding.evidence == "protected" else ""
    return one_line(f"{lead}{_CALLS.get(finding.call, finding.call)} {_violation(finding)}", 400)


def reminder(report: Report) -> str:
    """Returns two lines for a later cell that fails because the CUDA context is already dead."""
    if report.finding:
        site = report.finding.site
        what = f", from {site.where}: {site.code}"
    elif report.error.site:
        what = f", first noticed at {report.error.site.where}: {report.error.site.code}"
    else:
        what = f": {report.error.message}"
    restore = ", then run %load_ext cudadoc and %cudadoc restore" if report.restorable else ""
    first_line = one_line(f"cudadoc: this is still the earlier GPU failure{what}", 300)
    return f"{first_line}\nThe GPU is unusable until you restart the kernel{restore}."


def number(value: Value) -> str:
    """Formats a tensor's element as one would type it."""
    if not isinstance(value, float):
        return "NaN" if value == "nan" else one_line(str(value), 40)
    short = f"{value:.4g}"
    # 1.0000001 is no probability, and must not be shown as 1.
    return f"{value:.9g}" if float(short) == 1 and value != 1 else short


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun if count == 1 else noun + 's'}"


def listed(items: Sequence[str]) -> str:
    """Joins the items, as in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def name_ranks(ranks: Iterable[int]) -> str:
    """Names ranks, as in "ranks 0-2, 5"."""
    numbered = list(enumerate(sorted(set(ranks))))
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(numbered, lambda pair: pair[1] - pair[0])]
    text = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return one_line(f"ranks {text}" if len(numbered) > 1 else f"rank {text}", 200)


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


def _bad_values(finding: Finding) -> str:
    """Lists the bad values, in few enough words for a headline."""
    texts = list(dict.fromkeys(map(number, finding.bad_values)))
    if len(texts) <= 3:
        return listed(texts)
    if any(isinstance(value, float) for value in finding.bad_values):
        return f"values such as {listed(_worst(finding)[:4])}"
    if len(finding.bad_values) < MAX_VALUES:
        return f"{texts[0]}, {texts[1]}, ..., {texts[-1]}"
    return f"{texts[0]}, {texts[1]} and more"


def _worst(finding: Finding) -> list[str]:
    """Returns the least and greatest bad value, then NaN and inf. The greatest is the spread's, as the list is cut."""
    valid, spread = finding.valid, finding.spread
    worst = [value for value in finding.bad_values[:1] if not isinstance(value, str)]
    if spread.maximum is not None and valid.high is not None and spread.maximum > valid.high:
        worst.append(spread.maximum)
    worst_first = [*worst, *(value for value in finding.bad_values if isinstance(value, str))]
    return list(dict.fromkeys(map(number, worst_first)))


def _violation(finding: Finding) -> str:
    """Returns the headline's words after the name of the call."""
    valid, values = finding.valid, _bad_values(finding) or "a bad value"
    name = finding.tensors[0].name if finding.tensors else "its input"
    if valid.kind == "assertion":
        return f"failed: {finding.message or 'the tensor it asserts is zero'}"
    if valid.kind in _VIOLATIONS:
        rows = "a row" if finding.bad_count in (None, 1) else f"{finding.bad_count:,} rows"
        allowed = number(valid.low) if valid.low is not None and valid.low == valid.high else valid_range(valid)
        return _VIOLATIONS[valid.kind].format(values=values, name=name, allowed=allowed, rows=rows)
    aside = "" if valid.low is None and valid.high is None else f" (valid: {valid_range(valid)})"
    if valid.kind not in _NOUNS:  # a kind from a later release
        return f"got {values} in {name}{aside}"
    noun = _NOUNS[valid.kind][len(finding.bad_values) > 1]
    got = f"got {noun} {values}" if finding.bad_values else f"got a bad {noun}"
    return got + aside if finding.bound is None else f"{got}, but {_limit(finding, finding.bound)}{aside}"


def _limit(finding: Finding, bound: int) -> str:
    if finding.valid.kind == "token":
        return f"the table has {bound} {'row' if bound == 1 else 'rows'}"
    if finding.valid.kind == "label":
        classes = f"{bound} {'class' if bound == 1 else 'classes'}"
        return f"it encodes {classes}" if "one_hot" in finding.call else f"the model has {classes}"
    dim = next((tensor.limit_dim for tensor in finding.tensors if tensor.limit_dim is not None), None)
    return f"the size is {bound}" if dim is None else f"dimension {dim} has size {bound}"
