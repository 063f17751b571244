"""Turns what the tracer and the batches know of the bad argument into an Origin."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ....capture.evidence.verdict import DTYPE_NAMES
from ....explain.origin import weights
from ....explain.origin.inference import variable_of
from ....explain.origin.merging import joined_steps
from ....explain.samples import tracking
from ....explain.samples.fields import leaves
from ....explain.samples.identify import identify
from ....explain.samples.link import is_cast_of_non_finite
from ....explain.samples.source import named, outermost_beneath_subsets
from ....program.objects.walk import contents
from ....program.source import frames
from ....report import Finding, Origin, Site, Step
from ....support import faults, torch_internals
from ..cpu_cuda import redirect
from .tracer import Tracer
from .trail import (
    CodePlace,
    Root,
    Seen,
    StorageHistory,
    Trail,
    extent_of,
    history_of,
    is_traceable,
    root_of,
    set_history,
)

_FIRST_RUN_BUDGET = 1200  # operators other than views; a longer cell gets its trail from a second run
_MAX_WALKED = 20_000
_NOTES = {"made": "made by {}", "changed": "changed by {}", "written": "written in place by {}"}
_COLLATING = ("aten::stack", "aten::cat", "aten::lift_fresh")
_PLAIN_NOTES = {"lift_fresh": "made from Python or NumPy data", "to_copy": "moved or cast"}


class OriginBuilder:
    def __init__(self, namespace: dict[str, Any], trace_all: bool) -> None:
        self._namespace = namespace
        self._tracer = Tracer(math.inf if trace_all else _FIRST_RUN_BUDGET, self._stop_soon)
        tracking.install()
        self._watch_batches()
        self._entered = False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._stop_soon)

    @property
    def traced(self) -> bool:
        return not self._tracer.stopped

    def start_from(self, variables: dict[str, Any]) -> None:
        """Notes which variables hold each storage."""
        found = []
        with torch_internals.DisableTorchFunction():
            for name, value in variables.items():
                parts = enumerate(contents(value, self._namespace, _MAX_WALKED))
                found += [(distance, name, part) for distance, part in parts if is_traceable(part)]
            for _, name, tensor in sorted(found, key=lambda each: (each[0] > 0, _is_wrapper(variables[each[1]]))):
                if name not in (holders := root_of(tensor).variables):
                    holders.append(name)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        self._tracer.__enter__()
        self._entered = True
        try:
            yield
        finally:
            self._leave()

    def _stop_soon(self) -> None:
        self._tracer.stopped = True
        redirect.call_between_operators(self._leave)

    def _leave(self) -> None:
        depth = torch_internals.dispatch_mode_count()
        on_top = depth and torch_internals.dispatch_mode_at(depth - 1) is self._tracer
        is_in_backward = torch_internals.current_graph_task() >= 0  # which has its own copy of the stack
        if self._entered and on_top and not is_in_backward:
            self._entered = False
            redirect.call_between_operators(None)
            self._tracer.__exit__(None, None, None)

    def _watch_batches(self) -> None:
        iterators: Any = torch_internals.DataLoaderIterator
        advance = iterators.__next__

        def marking_next(iterator: Any) -> Any:
            batch = advance(iterator)
            if self.traced:
                with faults.optional("marking a batch"):
                    _mark_as_batch(batch)
            return batch

        iterators.__next__ = marking_next

    def add_origin(self, finding: Finding, argument: Tensor, known: Finding | None = None) -> tuple[list[str], bool]:
        """Returns the variables that the value came from, and whether its trail goes on outside the replay.

        The samples are not looked for again if the kernel's finding, `known`, has them.
        """
        was_traced, self._tracer.stopped = self.traced, True
        trail = self._trail(finding, argument) if was_traced else Trail()
        origin = finding.origin = Origin()
        if not (known and known.origin and (known.origin.link or known.origin.changes_when_read)):
            with faults.optional("naming the samples"):
                found = identify(finding, argument, self._namespace, alive=True, contained=True)
                origin = finding.origin = found or origin
        self._add_trail(origin, finding, trail)
        weights.add_non_finite(finding, origin, self._namespace, alive=True)
        if was_traced and (node := torch_internals.current_autograd_node()):
            self._add_forward(origin, torch_internals.sequence_number_of(node), argument)
        self._tracer.stopped = not was_traced
        root = trail.root or Root()
        holders = list(root.variables)
        if holders and root.exact and not trail.changed:
            origin.variable = holders[0]
        if (root.in_batch or origin.samples) and not holders and (name := origin.dataset or self._latest_dataset()):
            holders.append(variable_of(name))
        return holders, trail.root is not None and not root.seen_made

    def _add_trail(self, origin: Origin, finding: Finding, trail: Trail) -> None:
        first = trail.first_non_finite
        steps = [self._step(seen._replace(run=None, module=seen.module if first else None)) for seen in trail.steps]
        if steps and trail.steps[-1].role == "carried" and steps[-1].site.code == finding.site.code:
            steps.pop()
        origin.trail, origin.operators = joined_steps(origin.trail, steps), list(trail.operators)
        origin.first_non_finite = self._step(first) if first else None
        origin.from_non_finite |= trail.from_non_finite or is_cast_of_non_finite(finding)
        if origin.made_by in (None, "loop") and (maker := _maker(finding, trail)) and maker.place:
            origin.made_by, origin.made_at = "loop" if maker.module is None else "model", _site(maker.place)

    def _latest_dataset(self) -> str | None:
        source = next((epoch.source(self._namespace) for epoch in tracking.latest()), None)
        return named(outermost_beneath_subsets(source.dataset), self._namespace)[0] if source else None

    def _trail(self, finding: Finding, argument: Tensor) -> Trail:
        history, extent = history_of(argument), extent_of(argument)
        if not extent.finite:
            return history.non_finite
        low, values = finding.valid.low, finding.bad_values
        return history.low if low is not None and all(float(value) < low for value in values) else history.high

    def _add_forward(self, origin: Origin, node: int, argument: Tensor) -> None:
        if node in self._tracer.nodes:
            place, count = self._tracer.nodes[node]
            origin.forward_site, origin.index_changed = _site(place), history_of(argument).written > count

    def _step(self, seen: Seen) -> Step:
        name, dtype = seen.operator.partition("::")[2].lstrip("_"), DTYPE_NAMES[seen.dtype]
        note = _NOTES.get(seen.role, "passed on by {}").format(name)
        note = _PLAIN_NOTES.get(name, note)
        site = _site(seen.place) if seen.place else Site("", 0)
        return Step(site, note, seen.operator, module=self._path_of(seen.module), step=seen.run, dtype=dtype)

    def _path_of(self, module: torch.nn.Module | None) -> str | None:
        if module is None:
            return None
        models = [(name, each) for name, each in self._namespace.items() if issubclass(type(each), torch.nn.Module)]
        paths = [path for name, model in models for path, each in model.named_modules(prefix=name) if each is module]
        return max(paths, key=lambda path: path.count("."), default=type(module).__name__)


def _site(place: CodePlace) -> Site:
    return frames.site_at(*place)


def _maker(finding: Finding, trail: Trail) -> Seen | None:
    """The last step after loading that turned valid values into bad ones, or else the one that made them anew."""
    low, high = finding.valid.low, finding.valid.high

    def had_valid_input(seen: Seen) -> bool:
        before = seen.before
        return before is not None and (low is None or low <= before.low) and (high is None or before.high <= high)

    if trail.first_non_finite:
        return None if trail.root and trail.root.in_batch else trail.first_non_finite
    makers = [*(trail.steps[:1] if trail.root is None else ()), *filter(had_valid_input, trail.steps)]
    return makers[-1] if makers else None


def _mark_as_batch(batch: Any) -> None:
    with torch_internals.DisableTorchFunction(), torch_internals.DisableTorchDispatch():
        for field in filter(is_traceable, (leaf for _, leaf in leaves(batch))):
            old = history_of(field)
            low, high, non_finite = map(_from_batch, (old.low, old.high, old.non_finite))
            set_history(field, StorageHistory(old.extent, low, high, non_finite))


def _from_batch(trail: Trail) -> Trail:
    """The steps inside the dataset stay. Its collation, which appears on the line of the loop, goes."""
    old = trail.root or Root()
    steps = trail.steps[:-1] if trail.steps and trail.steps[-1].operator in _COLLATING else trail.steps
    seen_made = trail.root is None and bool(steps)
    root = Root(old.variables, old.exact and not trail.changed, seen_made, in_batch=True)
    return trail._replace(steps=tuple(seen._replace(before=None) for seen in steps), root=root, changed=False)


def _is_wrapper(value: object) -> bool:
    """Users think of the value as being in the model or the dataset, not in what was built around those."""
    return issubclass(type(value), (torch.optim.Optimizer, torch.utils.data.DataLoader))
