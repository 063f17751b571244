"""From a finding to the setting behind its limit, a likely cause and a fix."""

from __future__ import annotations

from collections.abc import Mapping

from ..report import Report
from ..rules.evidence import Evidence


def enrich(report: Report, evidence: Evidence | None, variables: Mapping[str, object]) -> None:
    """Fills in the finding's `limit` and the report's `advice`."""
