"""What to do when no cause fits. It follows from the evidence alone, and guesses at nothing."""

from __future__ import annotations

from ..report import Finding, Report

_REQUIREMENTS = {
    "div": "Look for a zero in the divisor; if one is legitimate, add a small epsilon.",
    "log": "Look for a zero or a negative number in its input.",
    "sqrt": "Look for a negative number in its input.",
    "rsqrt": "Look for a zero or a negative number in its input.",
}


def next_steps(report: Report, finding: Finding) -> list[str]:
    origin = finding.origin
    if origin is None:
        return []
    if origin.index_changed:
        return ["Backward reads the index again. Give the forward call its own copy of it, with `.clone()`."]
    if origin.samples:
        which = "that sample" if len(origin.samples) == 1 else "those samples"
        unscanned = report.scan is not None and report.scan.state == "not_run"
        return [f"Correct or remove {which}." + ' "Find all bad samples" shows whether there are more.' * unscanned]
    if (first := origin.first_non_finite) and first.op:
        name = first.op.partition("::")[2].strip("_")
        start = f"Start at {first.site.where}, where `{name}` made the first NaN or inf."
        return [f"{start} {_REQUIREMENTS.get(name, '')}".strip()]
    return []
