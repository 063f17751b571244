"""Says where a stopped Lightning run goes on: at the call to which a step that returns None would have answered."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from ...program.adapters import lightning
from ...program.objects import peek
from .held import Refusal
from .places import Place
from .stopped_pass import StoppedPass

_STEPS = ("training_step", "validation_step", "test_step")
_HANDLER = "_call_and_handle_interrupt"  # whose `except` tears the run down


def find_step(places: list[Place]) -> StoppedPass | None:
    """Returns the pass whose step is skipped. None if the stop came outside a Trainer. Raises Refusal."""
    own = {number: place for number, place in enumerate(places) if place.package in lightning.PACKAGES}
    if not any(place.code.co_name == _HANDLER for place in own.values()):
        return None
    calls = {n: it.code.co_name for n, it in own.items() if lightning.is_a(it.locals.get("self"), "Strategy")}
    runs = [place.lightning_run for place in own.values() if place.lightning_run]
    if len(runs) != 1 or not set(calls.values()) & set(_STEPS):
        raise Refusal("Lightning can skip a batch only in the training, validation or test step of a single run")
    if reason := runs[0].obstacle():
        raise Refusal(reason)
    skipped = min(number for number, name in calls.items() if name in (*_STEPS, "optimizer_step"))
    loop = max(n for n, it in own.items() if n < skipped and _is_loop(it, "_TrainingEpochLoop", "_EvaluationLoop"))
    skip = _optimizer_step(places[skipped:]) if calls[skipped] == "optimizer_step" else lambda: None
    outer, inside = places[: loop + 1], places[loop + 1 :]
    outer[-1].require_source()
    return StoppedPass(outer, outer[-1].loops[-1], inside, skip, skipped - len(outer), runs[0].undo_teardown)


def is_undone(place: Place) -> bool:
    """Says whether `StoppedPass.prepare` undoes what the `except` and `finally` blocks of this frame have done."""
    is_handler = place.package in lightning.PACKAGES and place.code.co_name == _HANDLER
    return is_handler or _is_loop(place, "_FitLoop", "_TrainingEpochLoop", "_EvaluationLoop")


def reopener(manager: Any, place: Place) -> Callable[[], object] | None:
    """Returns what gives the manager to enter in place of one of Lightning's. None for any other."""
    name = getattr(peek.attribute(manager, "gen"), "__name__", None)
    if place.package in lightning.PACKAGES and name in ("profile", "_block_parallel_sync_behavior"):
        return contextlib.nullcontext
    if place.lightning_run and peek.is_a(manager, torch.autograd.set_detect_anomaly):
        return functools.partial(torch.autograd.set_detect_anomaly, place.locals["self"]._detect_anomaly)
    return place.lightning_run.isolate_again if place.lightning_run else None


def _is_loop(place: Place, *kinds: str) -> bool:
    return not place.is_users and place.code.co_name == "run" and lightning.is_a(place.locals.get("self"), *kinds)


def _optimizer_step(places: list[Place]) -> Callable[[], object]:
    """Returns the optimizer's step again, whose closure calls the training step, with None for that step's result."""
    names = "self", "optimizer", "closure", "model", "kwargs"
    strategy, optimizer, closure, model, options = (places[0].locals[name] for name in names)
    has_begun = any(peek.attribute(each.locals.get("self"), "_result") is not None for each in places[1:])
    if has_begun or peek.is_a(optimizer, torch.optim.LBFGS) or peek.attribute(optimizer, "_optimizer_step_pre_hooks"):
        raise Refusal("the optimizer's step had begun, and cannot be taken again without the batch")

    def step() -> object:
        strategy.training_step, model._current_fx_name = lambda *_, **__: None, "optimizer_step"
        try:
            return strategy.optimizer_step(optimizer, closure, model, **options)
        finally:
            del strategy.training_step

    return step
