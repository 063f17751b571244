"""Does a dry run's job: runs the first steps under a checker that lets them go on, and then reads all the data."""

import sys
import traceback
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from ....capture import intercept
from ....capture.callers import locate
from ....capture.evidence.violation import evidence_of, first_violation
from ....capture.rules import Check, Rule
from ....capture.runs import Runs, key_of
from ....explain.advice import add_limit
from ....explain.samples import scan, targets, tracking
from ....explain.samples.link import Argument
from ....program.objects.peek import is_a
from ....program.source import frames
from ....program.source.nodes import variable_of
from ....report import DryRun, Limit, Origin, ScanState
from ....support import faults, torch_internals
from ...job import DryTarget, Message, Outcome
from .. import cpu_cuda, user_code
from ..attempt import Attempt
from ..checks.step import make_valid
from ..cpu_cuda import redirect
from ..tracing.builder import OriginBuilder
from .first_steps import FirstSteps
from .limits import Limits
from .provenance import Provenance

_MAX_FINDINGS = 32
_MAX_VALUES_SENT = 2**16


class DryAttempt(Attempt):
    """Sends each bad call as it meets it, and then, unless the job has samples to feed, what the data holds."""

    devices = frozenset(["cpu"])

    def run(self) -> None:
        target = self._job.target
        assert isinstance(target, DryTarget)
        self._target, self._limits, self._runs = target, Limits(), Runs()
        self._found: set[str] = set()
        self._changed: list[tuple[torch.Tensor, torch.Tensor]] = []  # each argument that was made valid, as it was
        self._prepare()
        self._namespace.update(dict.fromkeys(target.cell.usage.deletes) | self._loaded)
        parts = (part for name in self._loaded for part in self._parts(name))
        self._provenance = Provenance([part for part in parts if is_a(part, torch.nn.Module)])
        self._steps = FirstSteps(self._namespace, target.fed)
        self._builder = OriginBuilder(self._namespace, traced=True)
        self._builder.start_from(self._loaded)
        self._steps.on_batch, self._steps.on_idle = self._provenance.note_batch, self._end_within_loop
        cpu_cuda.set_switches(self._job.switches)
        self._interceptor, outcome = intercept.Interceptor(self), Outcome("not_reproduced")
        try:
            with self._builder.tracing(), self._provenance:
                user_code.run_cell(target.cell, self._namespace)
        except BaseException as error:
            faults.note("the dry run's cell", error)
            outcome = self._failed(error)
        self._end(outcome)

    def before(self, operator: str, rule: Rule, checks: list[Check]) -> None:
        """Learns from a call. A bad one is reported and then given valid values, so that later calls are met too."""
        if self._steps.is_loading or torch_internals.current_autograd_node():
            return
        runs = self._runs.count(key_of(operator, checks[0]))
        where, as_passed = locate(operator, rule, checks)
        for check, passed in zip(checks, as_passed, strict=True):
            link = self._limits.note(where, passed, self._provenance.latest)
            if not first_violation([check]):
                continue
            key = repr((check.low, check.high, link and link.path, id(check.other) if check.kind == "token" else None))
            key += "" if link else repr(where.site)
            if key not in self._found and len(self._found) < _MAX_FINDINGS:
                self._found.add(key)
                device = redirect.device_of_call([check.tensor]) or "cpu"
                evidence = evidence_of(passed, where, "replayed", runs, device=str(device))
                outcome = Outcome("reproduced", finding=evidence.finding)
                outcome.holders, outcome.trail_goes_on = self._builder.add_origin(evidence.finding, passed.tensor, None)
                add_limit(evidence.finding, evidence, self._namespace)
                if not passed.tensor.is_floating_point() and passed.tensor.numel() <= _MAX_VALUES_SENT:
                    outcome.values = passed.tensor.tolist()
                self._send(Message(found=outcome, link=link))
            self._changed.append((check.tensor, check.tensor.detach().clone()))
            make_valid(check)

    def _end_within_loop(self) -> None:
        """Ends the run in a loop that cannot be cut."""
        stack = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if frames.is_users(frame)]
        site = frames.site_of(stack[-1]) if stack else None
        is_last = site is not None and site.line >= self._target.cell.tree.body[-1].lineno
        detail = f"It ended{f' at {site.where}' if site else ''}, in a loop that it could not cut short."
        self._end(Outcome("not_reproduced") if is_last else Outcome("failed", detail))

    def _end(self, outcome: Outcome) -> None:
        self._interceptor.remove()
        self._steps.is_loading = True
        with torch_internals.DisableTorchDispatch():
            for tensor, values in reversed(self._changed):  # it may be a view of the dataset
                with faults.may_fail("putting bad values back"):
                    tensor.data.copy_(values)
            if not self._target.fed:
                for so_far in self._read_all():
                    self._send(so_far)
            elif any(loader.fed for loader in self._steps.loaders) or max(self._target.fed) >= len(self._steps.loaders):
                outcome = Outcome("failed", outcome.detail or "It did not reach them.")
        self._finish(outcome)

    def _read_all(self) -> Iterator[Message]:
        """Reads each loader once, for all the limits that its fields meet, and yields the result so far."""
        names = targets.splits(tracking.recent(), self._namespace, cell=self._target.cell)
        uses, unjudged = self._limits.uses(), [*self._limits.unjudged(), *self._unmet(names)]
        passes: list[list[scan.Scanner]] = []
        limits: dict[str, tuple[Limit, dict[int, scan.Scanner]]] = {}  # with a scanner by the number of each loader
        for number, loader in enumerate(self._steps.loaders):
            name = next((name for name, source in names.items() if source.is_like(loader.source)), None) or None
            target = targets.of_loader(loader.source, name, self._namespace)
            passes.append([])
            for use in (use for use in uses if use.loader is loader):
                call, link = use.call, scan.within_sample(loader.source, use.link)
                argument = Argument(replace(call, origin=Origin(link=link)), None)
                passes[-1].append(scanner := scan.Scanner(target, argument, link, self._namespace, in_sandbox=True))
                limit = Limit(call.call, call.site, call.valid, use.link)
                limits.setdefault(repr((use.link, call.valid)), (limit, {}))[1][number] = scanner
            if passes[-1] and loader.may_lack_samples:
                unjudged.append(f"All of {passes[-1][0].called}: it was made after a loop had been cut short.")

        def result(state: ScanState) -> DryRun:
            scanned = [replace(limit, scan=scan.result(state, [*each.values()])) for limit, each in limits.values()]
            return DryRun(scanned, unjudged)

        for scanners in filter(None, passes):
            yield from (Message(dry_run=result("running")) for _ in scan.read_once(scanners, self._target.seconds))
            unjudged += dict.fromkeys(gap for scanner in scanners for gap in scanner.gaps())
        examples = [_first_bad_sample(scanners) for _, scanners in limits.values()]
        yield Message(dry_run=result("done"), examples=examples)

    def _unmet(self, names: dict[str, Any]) -> Iterator[str]:
        """Names each loader in the cell's own text that it never drew from."""
        used = targets.named_by(self._target.cell, self._namespace)
        for name, source in names.items():
            is_met = any(source.is_like(each.source) for each in self._steps.loaders)
            if not is_met and source.loader is not None and variable_of(name) in used:
                yield f"`{name}`: the first steps never drew from it. Give it a dry run in a cell that uses it at once."


def _first_bad_sample(scanners: dict[int, scan.Scanner]) -> list[int]:
    """Returns the number of a loader that can be fed, and the position of a bad sample in it. Empty if none has one."""
    can_be_fed = ((number, each) for number, each in scanners.items() if each.target.source.loader_is_torchs)
    return next(([number, each.census.bad_rows[0]] for number, each in can_be_fed if each.census.bad_rows), [])
