"""Replays a stop for a NaN or inf, to name the operator that made it and the samples that it came with."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...capture.evidence.verdict import CallSite
from ...capture.evidence.violation import evidence_of
from ...capture.non_finite import BackwardWatch
from ...capture.rules import Check
from ...explain.samples import tracking
from ...explain.samples.fields import fields
from ...explain.samples.identify import identify
from ...explain.samples.source import beneath, named
from ...report import Finding, Origin, TensorInfo, Valid
from ...snapshot import randomness
from ...support import faults, torch_internals
from ..job import LOCAL, READER, Outcome, StepTarget
from . import user_code
from .attempt import Attempt
from .cpu_cuda import redirect
from .tracing.tracer import Trail, history_of

_TRACED = ("trail", "first_non_finite", "operators", "non_finite_parameters")


class _Met(BaseException):
    """Ends the user's code at the backward pass that was looked for."""


class NonFiniteAttempt(Attempt):
    _tries = 0  # of the step, so far

    def _replay_step(self, target: StepTarget) -> Outcome:
        """Replays the batch that a library's step was given. A Trainer fetches many ahead, to accumulate them."""
        held = [each for each in fields(self._loaded.get(LOCAL + "args")).values() if each.dim()]

        def is_held(indices: list[Any]) -> bool:
            reader = self._loaded[READER]
            field = max(fields(reader.batch(list(map(reader.read, indices)))).values(), key=Tensor.numel)
            return any(torch.equal(field.double().nan_to_num(), each.double().nan_to_num()) for each in held)

        batches = target.batches
        with faults.may_fail("reading the latest batches"), torch_internals.DisableTorchFunction():
            batches = list(itertools.islice(filter(is_held, target.batches if held else []), 1)) or batches
        return super()._replay_step(replace(target, batches=batches))

    def _check(self, code: Callable[[], None]) -> Outcome:
        """Runs the failing step or cell. It returns only if that did not make the NaN or inf again."""
        expected, target = self._job.expected, self._job.target
        assert expected and expected.runs is not None
        met: list[tuple[Outcome, Trail]] = []

        def on_non_finite(bad: Tensor, name: str, _: object) -> None:
            if isinstance(target, StepTarget) or watch.passes - 1 == expected.runs:
                with torch_internals.DisableTorchFunction(), torch_internals.DisableTorchDispatch():
                    trail, is_whole_step = history_of(bad).non_finite, self._tries == 1 or tracking.recent()
                    is_explained = _begins_at_a_source(trail) or (trail.first_non_finite and is_whole_step)
                    if is_explained and (name == "loss") == ("loss" in str(expected.message)):
                        met.append((self._outcome(expected, bad, trail), trail))
                raise _Met

        self._tries += 1
        tracking.release()
        with contextlib.closing(watch := BackwardWatch(on_non_finite)):
            outcome = super()._check(code)
        for found, trail in met[:1]:
            origin, first = found.finding and found.finding.origin, trail.first_non_finite
            if origin and first and not origin.samples and isinstance(target, StepTarget):
                with faults.optional("the samples of a NaN"):
                    self._add_samples(origin, first.result, target)
            self._finish(found)
        return outcome

    def _failed(self, error: BaseException) -> Outcome:
        return Outcome("not_reproduced") if isinstance(error, _Met) else super()._failed(error)

    def _outcome(self, expected: Finding, bad: Tensor, trail: Trail) -> Outcome:
        """Returns the outcome, whose finding is about the operator that made the value, if one did."""
        finding, outcome = replace(expected), Outcome("reproduced")
        self._builder.add_origin(outcome, finding, bad, None)
        origin = finding.origin or Origin()
        if origin.non_finite_parameters:  # an optimizer may have spoiled them in this very cell
            origin.variable = None
        if trail.root and trail.root.in_batch:  # any field with a NaN accounts for a result that is all NaN
            whole = replace(finding, valid=Valid("weight"), tensors=[TensorInfo("", [], "float32")])
            if found := identify(whole, Tensor([float("nan")]), self._namespace, alive=True, contained=True):
                origin = replace(found, **{name: getattr(origin, name) for name in _TRACED})
        elif not trail.first_non_finite and (rows := self._builder.cuts().get(name := origin.variable or "")):
            origin.samples = sorted({n for n in rows if not self._loaded[name][n].isfinite().all()})
            origin.dataset = name
        if (first := origin.first_non_finite) and first.op and trail.first_non_finite:
            seen = trail.first_non_finite
            where = CallSite(first.op, first.op.partition("::")[2].strip("_"), first.site, backward=seen.node)
            check = Check(seen.result, None, "finite", "gradient" if seen.node else "result", "", None, None)
            check = check._replace(message=expected.message)
            finding = evidence_of(check, where, "replayed", expected.runs, expected.device).finding
        finding.origin = origin
        return replace(outcome, finding=finding)

    def _add_samples(self, origin: Origin, result: Tensor, target: StepTarget) -> None:
        """Names the samples in whose rows the first bad values lay, if the step passes with others in their place."""
        epoch, cuts = next(iter(tracking.recent()), None), self._builder.cuts()
        source = epoch.source(self._namespace) if epoch and epoch.batches else None
        indices = epoch.batches[-1] if epoch and source else next(iter(cuts.values()), [])
        if not indices or result.numel() % len(indices):
            return
        is_good = result.isfinite().reshape(len(indices), -1).all(1).tolist()
        bad = [index for index, good in zip(indices, is_good, strict=True) if not good]
        places = [beneath(source.dataset, index) if source else (None, index) for index in bad]
        name = named(places[0][0], self._namespace)[0] if source else next(iter(cuts))
        if len(indices) > 1:
            if (stand_in := next(itertools.compress(indices, is_good), None)) is None:
                return
            self._load()
            for array in [self._loaded[each] for each in cuts if cuts[each] == indices and not source]:
                array.data[bad] = array.data[stand_in].clone()
            others = [stand_in if index in bad else index for index in indices]
            if not self._passes(replace(target, batches=[others]) if source else target):
                return
        origin.came_with = sorted({index for owner, index in places if owner is places[0][0] and type(index) is int})
        origin.dataset = name

    def _passes(self, target: StepTarget) -> bool:
        """Says whether the same try of the step, on the variables as now loaded, has a finite loss and gradients."""
        self._namespace.update({name: value for name, value in self._loaded.items() if name.isidentifier()})
        randomness.apply(target.random_state, redirect.generator)
        run = user_code.step_tries(target, self._namespace)[0 if target.batches else self._tries - 1]
        bad: list[object] = []
        with contextlib.closing(watch := BackwardWatch(lambda *found: bad.append(found))):
            super()._check(functools.partial(run, self._loaded))
        return bool(watch.passes and not bad)


def _begins_at_a_source(trail: Trail) -> bool:
    """Says whether a trail begins at an operator or in stored data, and not in what the stopped step left behind."""
    root = trail.root
    return root is None or root.in_batch or bool(root.variables) or trail.operators[:1] == ("aten::lift_fresh",)
