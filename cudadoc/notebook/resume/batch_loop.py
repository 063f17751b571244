"""Finds the loop whose pass a resume skips, and judges what that pass has left behind."""

import ast
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from ...explain.samples import tracking
from ...program.adapters import adapt
from ...program.source import history
from ...program.source.document import Statement
from ...program.source.nodes import called
from ...program.source.usage import blocks_of, nodes_in, reads_and_binds, statements_in, usage
from ...support import torch_internals
from . import lightning
from .held import Refusal
from .places import Place

_LOOPS = (ast.For, ast.While)


class BatchLoop(NamedTuple):
    places: list[Place]  # from the cell down to the frame that has the loop
    statement: Statement
    inside: list[Place]  # the frames that the loop's body had called
    # A library that can skip a step keeps its own counts: this then stands for the call of `inside[step_depth]`.
    skip_step: Callable[[], object] | None = None
    step_depth: int = 0
    prepare: Callable[[], object] | None = None  # undoes what a library did as the stop passed through it

    @property
    def body(self) -> list[ast.stmt]:
        return blocks_of(self.statement.node)[0]

    @property
    def where(self) -> str:
        """Names the loop's line, or for a library's loop the user's line that started it."""
        place = next(each for each in reversed(self.places) if each.is_users)
        return place.where(self.statement.node if place is self.places[-1] else None)


class Gradients(NamedTuple):
    trains: bool  # the loop computes gradients
    are_cleared_first: bool  # a pass starts by clearing them, so none reach it from the pass before
    has_added: bool  # the stopped pass may have added to them


def find(places: list[Place]) -> BatchLoop | None:
    """Returns a library's loop of steps, or else the innermost loop over a loader, or else one of the user's."""
    if step := lightning.find_step(places):
        outer, inside = places[: step.loop + 1], places[step.loop + 1 :]
        outer[-1].require_source()
        return BatchLoop(outer, _loops(outer[-1])[-1], inside, step.skip, step.skipped - len(outer), step.prepare)
    for number, place in enumerate(places):
        owner = adapt(place.locals.get("self"))
        if place.code.co_name in owner.predict_methods:
            raise Refusal("the predictions would lack a batch, and no longer line up with the data")
        if skip := owner.step_skipper(place.code.co_name):
            caller = next((n for n in range(number, 0, -1) if _loops(places[n - 1])), 0)
            if caller and not places[caller - 1].is_users:
                return BatchLoop(places[:caller], _loops(places[caller - 1])[-1], places[caller:], skip)
    for number, place in reversed(list(enumerate(places, 1))):
        if (block := place.loader_loop()) is not None:
            return BatchLoop(places[:number], _statement_of(block, place), places[number:])
    return _without_loader(places)


def _without_loader(places: list[Place]) -> BatchLoop | None:
    """Returns the user's innermost loop, unless that is only a part of the step that an outer one goes on to train."""
    outside = list(itertools.takewhile(lambda place: place.code.co_name not in torch_internals.RUN_A_MODEL, places))
    found = [
        BatchLoop(places[:number], statement, places[number:])
        for number, place in enumerate(outside, 1)
        for statement in (_loops(place) if place.is_users else ())
    ]
    if not found:
        return None
    stepping = [each for each in found if "backward" in _gradient_calls(each.body, _users_functions(each))]
    is_one_step = stepping and not _has_no_gradients(outside) and not gradients_of(stepping[-1]).has_added
    loop = stepping[-1] if is_one_step else found[-1]
    for place in outside[len(loop.places) :] if tracking.recent() else ():
        if place.package not in ("", "torch", "cudadoc") and _loops(place):
            raise Refusal(f"the batches are drawn inside {place.package}, whose loop cannot be rebuilt")
    _require_progress(loop)
    return loop


def _loops(place: Place) -> list[Statement]:
    """Lists the loops in whose body the frame was, outermost first."""
    pairs = zip(place.around, place.around[1:], strict=False)
    return [outer for outer, inner in pairs if isinstance(outer.node, _LOOPS) and inner.node in outer.node.body]


def _statement_of(block: int, place: Place) -> Statement:
    """Returns the `for` statement of one of a frame's open blocks."""
    loops, openers = _loops(place), []
    for each in place.around[:-1]:
        is_open_for = isinstance(each.node, ast.For) and each in loops
        openers += [each] * (len(each.node.items) if isinstance(each.node, ast.With) else is_open_for)
    if block >= len(openers) or (place.in_function and place.code.co_name.startswith("<")):
        raise Refusal(
            f"at {place.where()}, the batches are drawn in a comprehension, or the stop came as one was drawn"
        )
    return openers[block]


def _has_no_gradients(places: list[Place]) -> bool:
    """Says whether one of the frames was in a block such as `with torch.no_grad()`."""
    return any(
        type(block) is torch.no_grad
        or (type(block) is torch.inference_mode and block.mode)
        or (type(block) is torch.set_grad_enabled and not block.mode)
        for place in places
        for block in place.blocks
    )


def _require_progress(loop: BatchLoop) -> None:
    """Raises Refusal for a `while` loop that takes its batch by a counter which the stopped pass had yet to move."""
    if not isinstance(node := loop.statement.node, ast.While):
        return
    ran, failing = _before(loop.places[-1], loop.statement), loop.places[-1].statement.node
    wanted = {name for it in (*ran, failing) if it.lineno == failing.lineno for name in reads_and_binds(it)[0]}
    for statement in reversed(ran):
        reads, binds = reads_and_binds(statement)
        wanted |= reads if binds & wanted else set()
    counters = (reads_and_binds(node)[0] & usage(node.body).may_bind) - usage(ran).may_bind
    if stuck := sorted(counters & wanted):
        raise Refusal(
            f"the loop at {loop.where} moves `{stuck[0]}` only after the failing line, so the batch would come again"
        )


def _before(place: Place, loop: Statement | None) -> list[ast.stmt]:
    """Lists the statements of a loop's pass, or of the frame, that may have run before the frame's running one."""
    around = place.around[place.around.index(loop) + 1 :] if loop else place.around
    found: list[ast.stmt] = []
    for each in around:
        holder = each.parent.node if each.parent else each.document.tree
        block = next(it for it in (getattr(holder, "body", []), *blocks_of(holder)) if each.node in it)  # type: ignore[arg-type]
        found += statements_in(block[: block.index(each.node) + isinstance(each.node, _LOOPS)])
    return found


def gradients_of(loop: BatchLoop) -> Gradients:
    """Reads the order of `zero_grad` and `backward` from the loop's body, and from the user's functions in it."""
    place, functions = loop.places[-1], _users_functions(loop)
    calls = list(_gradient_calls(loop.body, functions))
    is_cleared = calls[:1] == ["zero_grad"] and "zero_grad" not in calls[-1]
    users = [each for each in loop.inside if each.is_users]
    ran = [*_before(place, loop.statement), *(node for each in users for node in _before(each, None))]
    in_backward = any(each.code is torch_internals.run_backward.__code__ for each in loop.inside)
    has_added = in_backward or "backward" in " ".join(_gradient_calls(ran, functions))
    if place.is_users:
        return Gradients("backward" in " ".join(calls) and not _has_no_gradients(loop.places), is_cleared, has_added)
    return Gradients(not _has_no_gradients(loop.places + loop.inside), is_cleared, has_added)


def _users_functions(loop: BatchLoop) -> dict[str, Statement]:
    """Returns the user's functions and methods, by their names."""
    sources = [*history.runs, *(place.source for place in (*loop.places, *loop.inside) if place.is_users)]
    return {each.name: each for source in sources for each in source.statements if each.is_function}


def _gradient_calls(block: list[ast.stmt], functions: dict[str, Statement], within: str = "") -> Iterator[str]:
    """Yields each "backward" and "zero_grad" in the order of the source.

    "repeated " comes before one in a loop, and "maybe " before a `zero_grad` in a branch.
    """
    for statement in block:
        for name in map(called, nodes_in(statement)):
            if name in ("backward", "manual_backward"):
                yield "repeated backward" if "repeated" in within else "backward"
            elif name == "zero_grad":
                yield within + name
            elif name in functions:
                others = {key: each for key, each in functions.items() if key != name}
                yield from _gradient_calls(functions[name].node.body, others, within)  # type: ignore[attr-defined]
        kind = "repeated " if isinstance(statement, _LOOPS) else "" if isinstance(statement, ast.With) else "maybe "
        for inner in blocks_of(statement):
            yield from _gradient_calls(inner, functions, within + kind)
