"""From a finding to the setting behind its limit, its cause, and a fix that a trial can check.

`facts` gathers what is known, `rules` and `hints` judge it, `fixes` writes the lines to paste, and `offers` adds the
cells to run. All this runs none of the user's code, reads a GPU tensor's values only while the GPU is alive, and has a
budget for each search.
"""

import copy
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace

from torch import Tensor

from ...capture.evidence.picture import name_tokens
from ...capture.evidence.verdict import Evidence
from ...program.source import history
from ...program.source.bindings import documents_around
from ...program.source.cell import Cell
from ...program.source.slicing import Program
from ...report import Error, Finding, Report
from ...support import faults, torch_internals
from ..fix import ASK_TO_TRY, Fix, Trial
from . import next_steps
from .facts import Facts
from .facts.limit import find_limit, mark_lookup
from .facts.prevalence import Prevalence
from .offers import Offer, OfferWriter, Option
from .rules import judge, nan_stop

_CHANGED = "The variables have changed since the failure."


class Advisor:
    """Holds the advice for one failure, and the results of its trials. `cell` is None outside a notebook."""

    def __init__(self, cell: Cell | None = None) -> None:
        self.values: Tensor | None = None  # the bad argument on the CPU, once it is known whole
        self.wants_scan = False
        self.prevalence: Prevalence | None = None
        self._cell = cell
        self._address: int | None = None  # of the tensor that sets the limit
        self._stop: Callable[[], BaseException | None] | None = None  # whoever keeps the error keeps its frames
        self._offers: list[Offer] = []
        self._suggestions: list[str] | None = None
        self._rests_on: set[str] = set()  # the variables that the advice was worked out from
        self._trials: dict[str, Trial] = {}

    def begin(self, evidence: Evidence, stop: BaseException | None) -> None:
        """Takes what only the moment of the failure offers."""
        self.values = None if evidence.values is None else evidence.values.detach().clone()
        self._address, self._stop = evidence.limit_address, None if stop is None else faults.weak(stop)

    def advise(self, draft: Report, variables: Mapping[str, object]) -> None:
        """Works the advice out from all that an unpublished report now knows, and writes it and the limit there.

        Once the user has changed what it rests on, the variables say nothing of the failure, and the advice stays.
        """
        if draft.finding and draft.finding.tensors and not self._is_outdated():
            with faults.optional("the advice"), torch_internals.DisableTorchFunction():  # the finding stands without it
                self._judge(draft, variables)
        self._write(draft)

    def _judge(self, report: Report, variables: Mapping[str, object]) -> None:
        assert report.finding
        stop = self._stop and self._stop()
        stack = [frame for frame, _ in traceback.walk_tb(stop.__traceback__)] if stop else []
        later = set(map(id, self._later_cells()))
        documents = [each for each in documents_around(report.finding.site) if id(each) not in later]
        facts = Facts(report, report.finding, self.values, variables, documents, stack)
        try:
            _add_limit(facts, self._address)
            self.prevalence, hypotheses = facts.prevalence, judge(facts)
            writer = OfferWriter(facts, self._cell, history.before(self._cell) if self._cell else [])
            self._offers = [writer.offer(each, hypotheses[0]) for each in hypotheses]
            self.wants_scan = next_steps.wants_scan(facts, hypotheses)
            known = [] if hypotheses else [next_steps.disagreement(facts)]
            known = nan_stop.spoiled_statistics(facts) if report.finding.is_nan_stop else known
            self._suggestions = known + next_steps.further_evidence(facts, hypotheses)
            self._rests_on = {*facts.distances, *(each.variable for each in facts.splits.family)} & variables.keys()
        finally:
            facts.release()

    def _later_cells(self) -> list[Cell]:
        runs = list(history.runs)
        return runs[next((n + 1 for n, cell in enumerate(runs) if cell is self._cell), len(runs)) :]

    def _is_outdated(self) -> bool:
        program = Program(cells := self._later_cells())
        effects = map(program.cell_effects, cells)
        return any((each.may_bind | each.changes) & self._rests_on - program.imported for each in effects)

    def untried(self) -> list[list[Fix]]:
        """Lists the untried fixes, best first, of each reading that has none that passed."""
        offers = [] if self._is_outdated() else self._offers
        still_open = (each.options for each in offers if "passed" not in map(self._state, each.options))
        fixes = (
            [each.fix for each in options if each.fix and self._state(each) == "not_run"] for options in still_open
        )
        return list(filter(None, fixes))

    def record(self, fix: Fix, trial: Trial) -> None:
        self._trials[fix.key] = trial

    def written(self, report: Report) -> Report:
        """Returns a new report with the advice, the state of each trial, and the cells to run."""
        self._write(draft := replace(report))
        return draft

    def _write(self, draft: Report) -> None:
        if self._suggestions is None:
            return
        chosen = list(map(self._chosen, self._offers))
        for option in chosen[1:]:
            option.lines[0].rerun = option.rerun
            option.lines[0].trial_detail = " ".join(filter(None, [option.lines[0].trial_detail, *option.notes])) or None
        first = chosen[0] if chosen else Option([])
        draft.advice = [line for option in chosen for line in option.lines]
        draft.suggestions, draft.rerun, draft.rerun_notes = list(self._suggestions), first.rerun, first.notes

    def _chosen(self, offer: Offer) -> Option:
        """Returns the option that passed, or else the best that has not failed, or else the words alone."""
        ranked = sorted(offer.options, key=lambda each: ("passed", "not_run", "failed").index(self._state(each)))
        if not ranked:
            return copy.deepcopy(offer.words)
        trial = self._trial(ranked[0])
        option = offer.words if trial.state == "failed" else ranked[0]
        lines = [replace(line, trial=trial.state) for line in option.lines]
        lines[0].trial_detail = trial.detail
        return replace(option, lines=lines)

    def _state(self, option: Option) -> str:
        return self._trial(option).state

    def _trial(self, option: Option) -> Trial:
        if option.fix is None:
            return Trial("not_run", "Only a change to a notebook's cells can be tried.")
        return self._trials.get(option.fix.key) or Trial("not_run", _CHANGED if self._is_outdated() else ASK_TO_TRY)


def add_limit(finding: Finding, evidence: Evidence, variables: Mapping[str, object]) -> None:
    """Fills in only the finding's `limit` and the text of its tokens."""
    facts = Facts(Report(Error("", ""), finding), finding, None, variables, documents_around(finding.site))
    _add_limit(facts, evidence.limit_address)
    facts.release()


def _add_limit(facts: Facts, address: int | None) -> None:
    finding = facts.finding
    with faults.optional("finding the limit"):
        facts.limit = find_limit(facts, address) or facts.limit
        source, earlier = facts.limit.source, finding.limit
        if source and (earlier is None or (earlier.inferred and not source.inferred)):
            finding.limit = source
        mark_lookup(facts)
    with faults.optional("naming the tokens"):
        if finding.picture and not finding.picture.tokens and facts.kind == "token" and facts.vocabulary:
            name_tokens(finding.picture, facts.vocabulary.text)
