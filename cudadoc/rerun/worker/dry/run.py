"""Does a dry run's job: runs the first steps under a checker that lets them go on, and then reads all the data."""

import ast
import collections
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
from ....explain.samples import scan, targets, tracking
from ....explain.samples.link import Argument
from ....explain.samples.source import beneath
from ....program.objects.peek import is_a
from ....program.source import frames
from ....program.source.nodes import variable_of
from ....report import DryRun, Limit, Origin, ScanState, Site
from ....support import faults, torch_internals
from ...job import DryTarget, Message, Outcome
from .. import cpu_cuda, user_code
from ..attempt import Attempt
from ..checker import make_valid
from ..cpu_cuda import redirect
from ..tracing.builder import OriginBuilder
from ..tracing.tracer import Operator
from .branches import Branches
from .first_steps import MAX_LOADERS, FirstSteps, MetLoader
from .limits import Limits, Use
from .provenance import Provenance, is_unused_index

_MAX_FINDINGS = 32
_USUAL_LOADERS = 3


class DryAttempt(Attempt):
    """Sends each bad call as it meets it, and then, unless the job has samples to feed, what the data holds."""

    devices = frozenset(["cpu"])

    def run(self) -> None:
        target = self._job.target
        assert isinstance(target, DryTarget)
        self._target, self._limits, self._runs, self._branches = target, Limits(), Runs(), Branches()
        self._found: set[str] = set()
        self._changed: list[tuple[torch.Tensor, torch.Tensor]] = []  # each argument that was made valid, as it was
        self._prepare()
        self._namespace.update(dict.fromkeys(target.cell.usage.deletes) | self._loaded)
        parts = (part for name in self._loaded for part in self._parts(name))
        self._provenance = Provenance([part for part in parts if is_a(part, torch.nn.Module)])
        self._steps = FirstSteps(self._namespace, target.fed, self._end_within_loop)
        self._builder = OriginBuilder(self._namespace, self._scratch, traced=True)
        self._builder.start_from(self._loaded)
        self._builder.tracer.on_operator = self._note_operator
        self._steps.on_batch = self._provenance.note_batch
        cpu_cuda.set_switches(self._job.switches)
        self._interceptor, outcome = intercept.Interceptor(self), Outcome("not_reproduced")
        try:
            with self._builder.tracing():
                user_code.run_cell(target.cell, self._namespace)
        except BaseException as error:
            faults.note("the dry run's cell", error)
            outcome = self._failed(error)
            if outcome.unexplained and self._steps.at_first_cut:
                outcome.detail = f"{outcome.detail} That may come only of the loops being cut short."
        self._end(outcome)

    def _note_operator(self, operator: Operator, inputs: list[torch.Tensor], results: list[torch.Tensor]) -> None:
        self._provenance.note_operator(operator, inputs, results)
        if not self._steps.is_loading:
            self._branches.note_running_calls()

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
                self._builder.complete(outcome, passed.tensor, evidence, None)
                self._send(Message(found=outcome, link=link))
            self._changed.append((check.tensor, check.tensor.detach().clone()))
            make_valid(check)

    def _end_within_loop(self) -> None:
        """Ends the run in a loop that cannot be cut."""
        sites = [frames.site_of(frame) for frame, _ in traceback.walk_stack(sys._getframe()) if frames.is_users(frame)]
        is_last = len(self._steps.loaders) < MAX_LOADERS and _is_last_loop(sites[::-1])
        detail = f"It ended{f' at {sites[-1].where}' if sites else ''}, in a loop that it could not cut short."
        self._end(Outcome("not_reproduced") if is_last else Outcome("failed", detail))

    def _end(self, outcome: Outcome) -> None:
        self._interceptor.remove()
        self._steps.is_loading = True
        with torch_internals.DisableTorchDispatch():
            for tensor, values in reversed(self._changed):  # it may be a view of the dataset
                with faults.may_fail("putting bad values back"):
                    tensor.data.copy_(values)
            if not self._target.fed:
                for so_far in self._read_all(has_ended=outcome.state != "failed"):
                    self._send(so_far)
            elif any(loader.fed for loader in self._steps.loaders) or max(self._target.fed) >= len(self._steps.loaders):
                outcome = Outcome("failed", outcome.detail or "It did not reach them.")
        self._finish(outcome)

    def _read_all(self, has_ended: bool) -> Iterator[Message]:
        """Reads each loader once, for all the limits that its fields meet, and yields the result so far."""
        names = targets.splits(tracking.recent(), self._namespace, cell=self._target.cell)
        uses = self._limits.uses()
        unjudged = self._limits.unjudged()
        with faults.optional("the calls that were not reached"), torch_internals.DisableTorchFunction():
            unjudged += dict.fromkeys(self._branches.unreached(self._namespace)) if has_ended else ()
        unjudged += self._unmet(names, uses)
        passes: list[list[scan.Scanner]] = []
        limits: dict[str, tuple[Limit, dict[int, scan.Scanner]]] = {}  # with a scanner by the number of each loader
        repeats = _repeats(self._steps.loaders, uses)
        for number, loader in enumerate(self._steps.loaders):
            name = next((name for name, source in names.items() if source.is_like(loader.source)), None) or None
            target = targets.of_loader(loader.source, name, self._namespace)
            passes.append([])
            for use in (use for use in uses if use.loader is loader and loader not in repeats):
                call, link = use.call, scan.within_sample(loader.source, use.link)
                argument = Argument(replace(call, origin=Origin(link=link)), None)
                passes[-1].append(scanner := scan.Scanner(target, argument, link, self._namespace, in_sandbox=True))
                if scan.is_bad_once_collated(loader.source, argument, use.link, link):
                    unjudged.append(f"The padding of {scanner.called}: its collator adds what `{call.call}` refuses.")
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

    def _unmet(self, names: dict[str, Any], uses: list[Use]) -> Iterator[str]:
        """Names each loader, dataset and tensor of labels or ids in the cell's own text that it never used."""
        met = [each for each in self._steps.loaders if each.draws > 1 or any(use.loader is each for use in uses)]
        used = targets.named_by(self._target.cell, self._namespace)
        unmet = [name for name, source in names.items() if not any(source.is_like(each.source) for each in met)]
        unmet += [name for name, value in used.items() if value is self._loaded.get(name) and is_unused_index(value)]
        for name in filter(lambda name: name and variable_of(name) in used, unmet):
            yield f"`{name}`: the first steps never used it. Give it a dry run in a cell that uses it at once."


def _repeats(loaders: list[MetLoader], uses: list[Use]) -> list[MetLoader]:
    """Lists the loaders whose samples later ones give to the same limits, as the folds of a cross-validation do."""
    covered: dict[object, set[int]] = collections.defaultdict(set)
    repeats = []
    for loader in reversed(loaders) if len(loaders) > _USUAL_LOADERS else ():
        source, whole = loader.source, loader.source.beneath_plain_subsets().dataset
        if whole is not source.dataset or source.drawn:
            own = {beneath(source.dataset, n, False, whole)[1] for n in source.drawn or range(len(source.dataset))}
            met = frozenset(repr((use.link, use.call.valid)) for use in uses if use.loader is loader)
            seen = covered[id(whole), id(source.collate), met]
            repeats += [loader] if own <= seen else []
            seen |= own
    return repeats


def _is_last_loop(sites: list[Site]) -> bool:
    """Says whether the cell has nothing left to do but repeat the loop that runs at these sites, outermost first."""
    statements = filter(None, map(frames.statement_at, sites))
    running = [each for at in statements for each in reversed(at.ancestors) if each.definition is at.definition]
    for number, each in enumerate(running):
        if any(later.lineno > each.line and not isinstance(later, ast.Return) for later in each.block):
            return False
        if isinstance(each.node, ast.For):  # its later passes may have other data, if an inner loop has held it up
            return not any(isinstance(inner.node, ast.While) for inner in running[number:])
        if isinstance(each.node, ast.While):
            return True
    return bool(running)


def _first_bad_sample(scanners: dict[int, scan.Scanner]) -> list[int]:
    """Returns the number of a loader that can be fed, and the position of a bad sample in it. Empty if none has one."""
    can_be_fed = ((number, each) for number, each in scanners.items() if each.target.source.loader_is_torchs)
    return next(([number, each.census.bad_rows[0]] for number, each in can_be_fed if each.census.bad_rows), [])
