"""Finds the loop whose pass a resume skips."""

import itertools

from ...explain.samples import tracking
from ...program.adapters import adapt
from ...support import torch_internals
from . import lightning
from .held import Refusal
from .places import Place
from .stopped_pass import StoppedPass, has_no_gradients


def find(places: list[Place]) -> StoppedPass | None:
    """Returns a library's loop of steps, or else the innermost loop over a loader, or else one of the user's."""
    if stopped := lightning.find_step(places):
        return stopped
    for number, place in enumerate(places):
        owner = adapt(place.locals.get("self"))
        if place.code.co_name in owner.predict_methods:
            raise Refusal("the predictions would lack a batch, and no longer line up with the data")
        if skip := owner.step_skipper(place.code.co_name):
            caller = next((n for n in range(number, 0, -1) if places[n - 1].loops), 0)
            if caller and not places[caller - 1].is_users:
                return StoppedPass(places[:caller], places[caller - 1].loops[-1], places[caller:], skip)
    for number, place in reversed(list(enumerate(places, 1))):
        if loop := place.loader_loop():
            return StoppedPass(places[:number], loop, places[number:])
    return _without_loader(places)


def _without_loader(places: list[Place]) -> StoppedPass | None:
    """Returns the user's innermost loop, unless that is only a part of the step that an outer one goes on to train."""
    outside = list(itertools.takewhile(lambda place: place.code.co_name not in torch_internals.RUN_A_MODEL, places))
    found = [
        StoppedPass(places[:number], statement, places[number:])
        for number, place in enumerate(outside, 1)
        for statement in (place.loops if place.is_users else ())
    ]
    if not found:
        return None
    stepping = [each for each in found if each.has_own_backward]
    is_one_step = stepping and not has_no_gradients(outside) and not stepping[-1].gradients.has_added
    loop = stepping[-1] if is_one_step else found[-1]
    for outer in found[:-1] if not (is_one_step or loop.has_own_backward or loop.takes_next) else ():
        if outer.chooses_inputs and not outer.has_backward:
            raise Refusal(f"it is not known whether a batch is a pass of the loop at {outer.where} or of one within it")
    for place in outside[len(loop.places) :] if tracking.recent() else ():
        if place.package not in ("", "torch", "cudadoc") and place.loops:
            raise Refusal(f"the batches are drawn inside {place.package}, whose loop cannot be rebuilt")
    if name := loop.stuck_input:
        raise Refusal(f"the loop at {loop.where} sets `{name}` only after the failing line, so the batch would recur")
    return loop
