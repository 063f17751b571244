"""What protection and the guard have found, kept until it is reported. `except` and magics can swallow an error."""

import collections
import weakref
from dataclasses import dataclass, field, replace

from ..report import Error, Site
from ..report.finding import EvidenceSource
from ..report.render.words import finding_headline
from ..support import faults
from . import context
from .callers import locate
from .errors import BadValueError, is_stop, stopped_call
from .evidence.verdict import CallSite, Evidence
from .evidence.violation import evidence_of
from .intercept import OnError
from .rules import Check, Rule

_KEPT_STOPS = 16  # DataParallel stops one call on each GPU
_KEPT_ELEMENTS = 2**20  # of the argument of each of those


@dataclass
class Found:
    """The stops and the warning since the last report."""

    stopped: Evidence | None = None  # the last call that was stopped
    stop_count: int = 0
    stopped_earlier: bool = False  # it was stopped before this cell began, so by another thread or a widget
    warning: Evidence | None = None  # the first call that went on although the GPU would read out of bounds
    _by_error: weakref.WeakKeyDictionary[BaseException, Evidence] = field(default_factory=weakref.WeakKeyDictionary)
    _latest: collections.deque[Evidence] = field(default_factory=lambda: collections.deque(maxlen=_KEPT_STOPS))

    def add(self, error: Exception, evidence: Evidence) -> None:
        evidence.error = Error(type(error).__name__, str(error).partition("\n")[0], str(error))
        is_large = evidence.values is not None and evidence.values.numel() > _KEPT_ELEMENTS
        self._latest.appendleft(replace(evidence, values=None) if is_large else evidence)
        self._by_error[error] = self.stopped = evidence
        self.stopped_earlier = False
        self.stop_count += 1

    def forget_last(self) -> None:
        """Leaves out the last stop, which a resume has skipped and will list itself."""
        self.stopped = None
        self.stop_count -= 1

    def in_traceback(self, raised: BaseException | None) -> tuple[BaseException, Evidence] | None:
        """Returns the first error in the chain of `raised` that comes from one of these stops, with its evidence."""
        chain = list(faults.chain(raised))
        for error in chain:
            if is_stop(error) and error in self._by_error:
                return error, self._by_error[error]
        for error in chain:  # DataParallel and TorchScript rebuild an exception from its text
            with faults.may_fail("the text of an error"):
                for evidence in list(self._latest):
                    if evidence.error and evidence.error.text in str(error):
                        return error, evidence
        return None


class Stops:
    """Turns bad calls into evidence, and collects it in `found`."""

    def __init__(self) -> None:
        self.found = Found()

    def take(self) -> Found:
        found, self.found = self.found, Found()
        return found

    def add_stop(self, operator: str, rule: Rule, check: Check, source: EvidenceSource, runs: int | None) -> Exception:
        """Notes a stop, and returns the error to raise. No fault in here may keep the call from being stopped."""
        problem, evidence = f"{rule.call} got a value out of range", None
        with faults.optional("describing a stopped call"):
            evidence = _explain(operator, rule, check, source, runs)
            problem = finding_headline(evidence.finding)
        error = BadValueError(problem) if source == "guarded" else stopped_call(problem)
        if evidence:
            self.found.add(error, evidence)
        return error

    def add_warning(self, operator: str, rule: Rule, check: Check, runs: int | None) -> OnError:
        """Notes the first call that goes on with values that the GPU does not check."""
        if self.found.warning:
            return None
        self.found.warning = _explain(operator, rule, check, "protected", runs)
        return self._withdraw_warning

    def _withdraw_warning(self, error: Exception) -> None:
        """Drops the warning if the host refused its call, since no kernel then saw the values."""
        if not context.is_fatal(error):
            self.found.warning = None


def _explain(operator: str, rule: Rule, check: Check, source: EvidenceSource, runs: int | None) -> Evidence:
    """Returns the evidence of the running call's broken check, on the argument as the user shaped it."""
    where = CallSite(operator.partition(".")[0], rule.call, Site("", 0), unchecked=rule.unchecked)
    with faults.optional("finding the line of a call"):
        where, (check,) = locate(operator, rule, [check])
    return evidence_of(check, where, source, runs)
