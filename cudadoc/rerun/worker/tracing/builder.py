"""Turns what the tracer and the batches know of the bad argument into an Origin."""

import contextlib
import os
import uuid
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ....capture.evidence.verdict import DTYPE_NAMES, Evidence
from ....explain.advice import add_limit
from ....explain.origin import weights
from ....explain.samples import tracking
from ....explain.samples.identify import identify
from ....explain.samples.source import named, outermost_beneath_subsets
from ....program.objects.walk import contents
from ....program.source import frames
from ....program.source.nodes import variable_of
from ....report import Finding, Origin, Site, Step
from ....support import faults, torch_internals
from ...job import Outcome
from ...merge import joined_steps
from .tracer import OperatorTracer, Root, Seen, Trail, extent_of, history_of, is_traceable, mark_as_batch, root_of

_MAX_WALKED, _MAX_VALUES_SENT = 20_000, 2**22
_NOTES = {"made": "made by {}", "changed": "changed by {}", "written": "written in place by {}"}
_PLAIN_NOTES = {"lift_fresh": "made from Python or NumPy data", "to_copy": "moved or cast"}


class OriginBuilder:
    """Owns the tracer. A replay that is not `traced` gets an origin with samples, but with no trail."""

    def __init__(self, namespace: dict[str, Any], scratch: Path, traced: bool) -> None:
        self._namespace, self._scratch, self.tracer = namespace, scratch, OperatorTracer()
        self.tracer.stopped = not traced
        tracking.install()
        self._watch_batches()
        if hasattr(os, "register_at_fork"):  # what a loader's worker traced would never come back
            os.register_at_fork(after_in_child=lambda: setattr(self.tracer, "stopped", True))

    def start_from(self, variables: dict[str, Any]) -> None:
        """Notes which variables hold each storage."""
        found, self.tracer.cuts = [], {}
        with torch_internals.DisableTorchFunction():
            for name, value in variables.items():
                parts = enumerate(contents(value, self._namespace, _MAX_WALKED))
                found += [(distance, name, part) for distance, part in parts if is_traceable(part)]
            for _, name, tensor in sorted(found, key=lambda each: (each[0] > 0, _is_wrapper(variables[each[1]]))):
                if name not in (holders := root_of(tensor).variables):
                    holders.append(name)

    def tracing(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self.tracer.stopped else self.tracer

    def cuts(self) -> dict[str, list[int]]:
        """Returns the rows that the step took from each variable that is a tensor, as for a batch with no loader."""
        found = {}
        for name, (run, how) in list(self.tracer.cuts.items()):
            with faults.may_fail("a cut along another dimension"), torch_internals.DisableTorchDispatch():
                if type(array := self._namespace[name]) is Tensor:
                    found[name] = run(torch.arange(len(array)), *how).flatten().tolist()
        return found

    def _watch_batches(self) -> None:
        iterators: Any = torch_internals.DataLoaderIterator
        advance = iterators.__next__

        def marking_next(iterator: Any) -> Any:
            batch = advance(iterator)
            if not self.tracer.stopped:
                with faults.optional("marking a batch"):
                    mark_as_batch(batch)
            return batch

        iterators.__next__ = marking_next

    def complete(self, outcome: Outcome, argument: Tensor, evidence: Evidence, known: Finding | None) -> None:
        """Adds the origin and the limit to the outcome of a bad call, and saves its argument for the kernel."""
        with faults.optional("the origin"):
            self.add_origin(outcome, evidence.finding, argument, known)
        add_limit(evidence.finding, evidence, self._namespace)
        if evidence.values is not None and evidence.values.numel() <= _MAX_VALUES_SENT:
            with faults.optional("sending the values"):
                torch.save(evidence.values.detach().clone(), self._scratch / (name := f"{uuid.uuid4()}.pt"))
                outcome.values = name

    def add_origin(self, outcome: Outcome, finding: Finding, argument: Tensor, known: Finding | None) -> None:
        """Sets the origin. It looks for samples only if the kernel's finding, `known`, has none."""
        was_traced, self.tracer.stopped = not self.tracer.stopped, True
        trail = _trail_of(finding, argument) if was_traced else Trail(root=Root())
        origin = finding.origin = Origin()
        if not (known and known.origin and (known.origin.link or known.origin.changes_when_read)):
            with faults.optional("naming the samples"):
                found = identify(finding, argument, self._namespace, alive=True, contained=True)
                origin = finding.origin = found or origin
        self._add_trail(origin, finding, trail)
        weights.add_non_finite(finding, origin, self._namespace, alive=True)
        node = torch_internals.current_autograd_node()
        if node and (forward := self.tracer.nodes.get(torch_internals.sequence_number_of(node))):
            place, count = forward
            origin.forward_site, origin.index_changed = frames.site_at(*place), history_of(argument).written > count
        root = trail.root or Root()
        holders = outcome.holders = list(root.variables)
        outcome.trail_goes_on = trail.root is not None and not root.seen_made
        if holders and root.exact and not trail.changed:
            origin.variable = holders[0]
        if (root.in_batch or origin.samples) and not holders and (name := origin.dataset or self._latest_dataset()):
            holders.append(variable_of(name))
        self.tracer.stopped = not was_traced

    def _add_trail(self, origin: Origin, finding: Finding, trail: Trail) -> None:
        first = trail.first_non_finite
        steps = [self._step(seen._replace(run=None, module=seen.module if first else None)) for seen in trail.steps]
        if steps and trail.steps[-1].role == "carried" and steps[-1].site.code == finding.site.code:
            steps.pop()
        origin.trail, origin.operators = joined_steps(origin.trail, steps), list(trail.operators)
        origin.first_non_finite = self._step(first) if first else None
        origin.from_non_finite |= trail.from_non_finite
        if origin.made_by in (None, "loop") and (maker := _maker(finding, trail)) and maker.place:
            origin.made_by, origin.made_at = "loop" if maker.module is None else "model", frames.site_at(*maker.place)

    def _latest_dataset(self) -> str | None:
        source = next((epoch.source(self._namespace) for epoch in tracking.latest()), None)
        return named(outermost_beneath_subsets(source.dataset), self._namespace)[0] if source else None

    def _step(self, seen: Seen) -> Step:
        name, dtype = seen.operator.partition("::")[2].lstrip("_"), DTYPE_NAMES[seen.dtype]
        note = _NOTES.get(seen.role, "passed on by {}").format(name)
        note = _PLAIN_NOTES.get(name, note)
        site = frames.site_at(*seen.place) if seen.place else Site("", 0)
        module = None if seen.module is None else self._path_of(seen.module)
        return Step(site, note, seen.operator, module=module, step=seen.run, dtype=dtype)

    def _path_of(self, module: torch.nn.Module) -> str:
        """Returns a module's longest path from one of the user's variables, or else its class."""
        models = [(name, each) for name, each in self._namespace.items() if issubclass(type(each), torch.nn.Module)]
        paths = [path for name, model in models for path, each in model.named_modules(prefix=name) if each is module]
        return max(paths, key=lambda path: path.count("."), default=type(module).__name__)


def _trail_of(finding: Finding, argument: Tensor) -> Trail:
    """Picks the one of the argument's three trails that its bad values lie on."""
    history, low = history_of(argument), finding.valid.low
    if not extent_of(argument).finite:
        return history.non_finite
    return history.low if low is not None and all(float(value) < low for value in finding.bad_values) else history.high


def _maker(finding: Finding, trail: Trail) -> Seen | None:
    """Returns the last step after loading that turned valid values bad, or else the one that made them anew."""
    low, high = finding.valid.low, finding.valid.high

    def had_valid_input(seen: Seen) -> bool:
        before = seen.before
        return before is not None and (low is None or low <= before.low) and (high is None or before.high <= high)

    if trail.first_non_finite:
        return None if trail.root and trail.root.in_batch else trail.first_non_finite
    makers = [*(trail.steps[:1] if trail.root is None else ()), *filter(had_valid_input, trail.steps)]
    return makers[-1] if makers else None


def _is_wrapper(value: object) -> bool:
    """Says whether this is built around a model or a dataset. Users think of a value as being in those."""
    return issubclass(type(value), (torch.optim.Optimizer, torch.utils.data.DataLoader))
