"""From a finding to the setting behind its limit, a likely cause and a fix.

This runs when the GPU may be dead, among objects that it must not disturb. Of a GPU tensor it reads only the shape,
dtype and address, it runs none of the user's code, and every search has a budget.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

from ..report import Advice, Report
from ..rules.evidence import Evidence
from ..rules.sketch import name_tokens
from .causes import CAUSES
from .causes.tokens import vocabulary_of
from .limit import find_limit, mark_lookup
from .next_step import next_steps
from .scene import Scene


def enrich(report: Report, evidence: Evidence | None, variables: Mapping[str, object]) -> None:
    """Fills in the finding's `limit`, the text of its tokens, and the report's `advice`.

    Called again with less evidence, it replaces the advice, but keeps a limit or tokens that it cannot better.
    """
    if report.finding is None or not report.finding.tensors:
        return
    scene = Scene(report, report.finding, evidence.values if evidence else None, variables)
    # Whatever one part trips over in the user's objects, the others can still speak.
    with contextlib.suppress(Exception):
        _add_limit(scene, evidence.limit_address if evidence else None)
    with contextlib.suppress(Exception):
        _add_tokens(scene)
    for cause in CAUSES:
        with contextlib.suppress(Exception):
            if advice := cause(scene):
                report.advice, report.suggestions = [_rounded_off(each) for each in advice], []
                return
    report.advice, report.suggestions = [], next_steps(report, report.finding)


def _rounded_off(advice: Advice) -> Advice:
    """A text leads up to its code, but the call may lie where no code can be written for it."""
    if not advice.fix and advice.text.endswith(":"):
        advice.text = advice.text[:-1] + "."
    return advice


def _add_limit(scene: Scene, address: int | None) -> None:
    scene.limit, earlier = find_limit(scene, address), scene.finding.limit
    if scene.limit:
        if earlier is None or (earlier.inferred and not scene.limit.source.inferred):
            scene.finding.limit = scene.limit.source
        mark_lookup(scene, scene.limit)


def _add_tokens(scene: Scene) -> None:
    picture = scene.finding.picture
    if picture and not picture.tokens and (vocabulary := vocabulary_of(scene)):
        name_tokens(picture, vocabulary.text)
