"""What can be said of a value's origin at once, without a replay."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...capture.evidence.verdict import Evidence
from ...program.source.bindings import Bindings, documents_around
from ...report import Origin
from ...support import faults, torch_internals
from ..samples.identify import identify
from ..samples.link import is_cast_of_non_finite
from . import weights
from .inference import add_inferred_steps, dataset_to_follow


def add_origin(evidence: Evidence, variables: Mapping[str, Any], alive: bool) -> None:
    """Gives the finding its origin, unless nothing is known. `alive` says that the GPU can still be read."""
    finding = evidence.finding
    with torch_internals.DisableTorchFunction(), torch_internals.DisableTorchDispatch():
        origin = finding.origin = identify(finding, evidence.values, variables, alive) or Origin()
        origin.from_non_finite |= is_cast_of_non_finite(finding)
        with faults.optional("the weights"):
            weights.add_non_finite(finding, origin, variables, alive)
        with faults.optional("the inferred steps"):
            holder = dataset_to_follow(origin)
            if holder or origin.non_finite_parameters:
                bindings = Bindings(documents_around(finding.site), variables)
                weights.add_last_change(finding, origin, bindings)
                if holder:
                    add_inferred_steps(finding, origin, holder, bindings)
    if origin == Origin():
        finding.origin = None
