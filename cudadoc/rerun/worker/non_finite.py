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
from ...capture.non_finite import BackwardWatch, finding_of
from ...capture.rules import Check
from ...explain.samples import tracking
from ...explain.samples.fields import fields
from ...explain.samples.identify import identify
from ...explain.samples.source import beneath, named
from ...report import Finding, Origin, TensorInfo, Valid
from ...snapshot import randomness
from ...support import faults, torch_internals
from ..job import GUESSED_BATCHES, LOCAL, READER, Outcome, StepTarget
from . import user_code
from .attempt import Attempt
from .checker import ReplayChecker
from .cpu_cuda import redirect
from .tracing.builder import OriginBuilder
from .tracing.tracer import Trail, history_of

_TRACED = ("trail", "first_non_finite", "operators", "non_finite_parameters")


class _Met(BaseException):
    """Ends the user's code at the backward pass that was looked for."""


class NonFiniteAttempt(Attempt):
    def _replay_step(self, target: StepTarget, builder: OriginBuilder, checker: ReplayChecker) -> Outcome:
        """Replays the batch that a library's step was given. A Trainer fetches many ahead, to accumulate them."""
        held = [each for each in fields(self._loaded.get(LOCAL + "args")).values() if each.dim()]

        def is_held(indices: list[Any]) -> bool:
            reader = self._loaded[READER]
            field = max(fields(reader.batch(list(map(reader.read, indices)))).values(), key=Tensor.numel)
            return any(torch.equal(field.double().nan_to_num(), each.double().nan_to_num()) for each in held)

        batches = target.batches[:GUESSED_BATCHES]
        with faults.may_fail("reading the latest batches"), torch_internals.DisableTorchFunction():
            batches = list(itertools.islice(filter(is_held, target.batches if held else []), 1)) or batches
        return super()._replay_step(replace(target, batches=batches), builder, checker)

    def _check(self, code: Callable[[], None], checker: ReplayChecker) -> Outcome:
        """Runs the failing step or cell. It returns only if that did not make the NaN or inf again."""
        expected, is_step = self._job.expected, isinstance(self._job.target, StepTarget)
        assert expected and expected.runs is not None
        met: list[tuple[Outcome, Trail]] = []

        def on_non_finite(bad: Tensor, name: str, _: object) -> None:
            if is_step or watch.passes - 1 == expected.runs:
                with torch_internals.DisableTorchFunction(), torch_internals.DisableTorchDispatch():
                    trail, found = history_of(bad).non_finite, finding_of(bad, name, expected.runs or 0)
                    if _is_explained(trail) and _is_of_loss(found) == _is_of_loss(expected):
                        met.append((self._outcome(expected, bad, trail), trail))
                raise _Met

        tracking.release()
        with contextlib.closing(watch := BackwardWatch(on_non_finite)):
            outcome = super()._check(code, checker)
        if met:
            outcome, trail = met[0]
            if outcome.finding and (origin := outcome.finding.origin) and not origin.samples:
                self._add_samples(origin, trail)
            self._finish(outcome)
        return outcome

    def _failed(self, error: BaseException) -> Outcome:
        return Outcome("not_reproduced") if isinstance(error, _Met) else super()._failed(error)

    def _outcome(self, expected: Finding, bad: Tensor, trail: Trail) -> Outcome:
        """Returns the outcome, whose finding is about the operator that made the value, if one did."""
        finding = replace(expected)
        holders, goes_on = self._builder.add_origin(finding, bad, None)
        origin = finding.origin or Origin()
        if trail.root and trail.root.in_batch:  # any field with a NaN accounts for a result that is all NaN
            whole = replace(finding, valid=Valid("weight"), tensors=[TensorInfo("", [], "float32")])
            if found := identify(whole, Tensor([float("nan")]), self._namespace, alive=True, contained=True):
                origin = replace(found, **{name: getattr(origin, name) for name in _TRACED})
        if (first := origin.first_non_finite) and first.op and trail.first_non_finite:
            seen = trail.first_non_finite
            where = CallSite(first.op, first.op.partition("::")[2].strip("_"), first.site, backward=seen.node)
            check = Check(seen.result, None, "finite", "gradient" if seen.node else "result", "", None, None)
            check = check._replace(message=expected.message)
            finding = evidence_of(check, where, "replayed", expected.runs, expected.device).finding
        finding.origin = origin
        return Outcome("reproduced", finding=finding, holders=holders, trail_goes_on=goes_on)

    def _add_samples(self, origin: Origin, trail: Trail) -> None:
        """Names the samples in whose rows the first bad values lay, if the step passes with others in their place."""
        seen, epoch, target = trail.first_non_finite, next(iter(tracking.recent()), None), self._job.target
        source = epoch and epoch.batches and epoch.source(self._namespace)
        if not (seen and epoch and source and isinstance(target, StepTarget)):
            return
        indices = epoch.batches[-1]
        if seen.result.numel() % len(indices):
            return
        is_good = seen.result.isfinite().reshape(len(indices), -1).all(1).tolist()
        stand_in = next((index for index, good in zip(indices, is_good, strict=True) if good), None)
        others = [index if good else stand_in for index, good in zip(indices, is_good, strict=True)]
        places = [beneath(source.dataset, index) for index, good in zip(indices, is_good, strict=True) if not good]
        dataset, name = places[0][0], named(places[0][0], self._namespace)[0]
        if len(indices) == 1 or (stand_in is not None and self._passes(replace(target, batches=[others]))):
            origin.came_with = sorted({index for owner, index in places if owner is dataset and type(index) is int})
            origin.dataset = name

    def _passes(self, target: StepTarget) -> bool:
        """Says whether the step, on the variables as they were saved, has a finite loss and gradients."""
        bad: list[Any] = []
        self._load()
        self._namespace.update({name: value for name, value in self._loaded.items() if name.isidentifier()})
        randomness.apply(target.random_state, redirect.generator)
        with contextlib.closing(watch := BackwardWatch(lambda *found: bad.append(found))):
            assert self._checker
            super()._check(
                functools.partial(user_code.step_tries(target, self._namespace)[0], self._loaded), self._checker
            )
        return bool(watch.passes and not bad)


def _is_explained(trail: Trail) -> bool:
    """Says whether a trail begins at an operator or in stored data, and not in what the stopped step left behind."""
    root = trail.root
    return root is None or root.in_batch or bool(root.variables) or trail.operators[:1] == ("aten::lift_fresh",)


def _is_of_loss(finding: Finding) -> bool:
    return "loss" in (finding.message or "")
