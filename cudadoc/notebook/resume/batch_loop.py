"""Finds the loop whose pass a resume skips, and judges what that pass has left behind."""

import ast
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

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
_INSIDE_A_STEP = ("_call_impl", "compile_wrapper")  # a module's forward pass, or a compiled function


class BatchLoop(NamedTuple):
    places: list[Place]  # from the cell down to the frame that has the loop
    statement: Statement
    inside: list[Place]  # the frames that the loop's body had called
    # A library that can skip a step keeps its own counts: this then stands for the call of `inside[step_depth]`.
    skip_step: Callable[[], object] | None = None
    step_depth: int = 0
    prepare: Callable[[], object] | None = None  # undoes what a library did as the stop passed through it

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
    """Returns the innermost loop over a loader, or else the innermost that trains, or else the user's innermost."""
    if step := lightning.find_step(places):
        outer, inside = places[: step.loop + 1], places[step.loop + 1 :]
        outer[-1].require_source()
        return BatchLoop(outer, _loops(outer[-1])[-1], inside, step.skip, step.skipped - len(outer), step.prepare)
    for number, place in enumerate(places[1:], 1):
        skip = adapt(place.locals.get("self")).step_skipper(place.code.co_name)
        if skip and (loops := _loops(places[number - 1])):
            return BatchLoop(places[:number], loops[-1], places[number:], skip)
    for number, place in reversed(list(enumerate(places, 1))):
        if (block := place.loader_loop()) is not None:
            return BatchLoop(places[:number], _statement_of(block, place), places[number:])
    steps = (number for number, place in enumerate(places) if place.code.co_name in _INSIDE_A_STEP)
    outside = places[: next(steps, None)]
    found = [
        BatchLoop(places[:number], statement, places[number:])
        for number, place in enumerate(outside, 1)
        for statement in (_loops(place) if place.is_users else ())
    ]
    if not found:
        return None
    has_gradients = not any(map(_turns_gradients_off, outside))
    loop = ([each for each in found if has_gradients and gradients_of(each).trains] or found)[-1]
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


def _turns_gradients_off(place: Place) -> bool:
    return any(type(block).__name__ in ("no_grad", "inference_mode") for block in place.blocks)


def _require_progress(loop: BatchLoop) -> None:
    """Raises Refusal for a `while` loop that takes its batch by a counter which the stopped pass had yet to move."""
    if not isinstance(node := loop.statement.node, ast.While):
        return
    ran, failing = _before(loop.places[-1], loop.statement), loop.places[-1].statement.node
    wanted = reads_and_binds(failing)[0]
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
    place, body = loop.places[-1], loop.statement.node.body  # type: ignore[attr-defined]
    functions = _users_functions(loop)
    calls = list(_gradient_calls(body, functions, True))
    is_cleared = calls[:1] == ["zero_grad"] and "zero_grad" not in calls[-1]
    users = [each for each in loop.inside if each.is_users]
    ran = [*_before(place, loop.statement), *(node for each in users for node in _before(each, None))]
    in_backward = any(each.code is torch_internals.run_backward.__code__ for each in loop.inside)
    has_added = in_backward or "backward" in _gradient_calls(ran, functions, False)
    is_off = any(map(_turns_gradients_off, loop.places))
    return Gradients(not is_off and ("backward" in calls or not place.is_users), is_cleared, has_added)


def _users_functions(loop: BatchLoop) -> dict[str, Statement]:
    """Returns the user's functions and methods, by their names."""
    sources = [*history.runs, *(place.source for place in (*loop.places, *loop.inside) if place.is_users)]
    return {each.name: each for source in sources for each in source.statements if each.is_function}


def _gradient_calls(block: Iterable[ast.stmt], functions: dict[str, Statement], is_sure: bool) -> Iterator[str]:
    """Yields "backward", "zero_grad" or, for one in a branch, "maybe zero_grad", in the order of the source."""
    for statement in block:
        for name in map(called, nodes_in(statement)):
            if name in ("backward", "manual_backward"):
                yield "backward"
            elif name == "zero_grad":
                yield name if is_sure else f"maybe {name}"
            elif name in functions:
                others = {key: each for key, each in functions.items() if key != name}
                yield from _gradient_calls(functions[name].node.body, others, is_sure)  # type: ignore[attr-defined]
        for inner in blocks_of(statement):
            yield from _gradient_calls(inner, functions, is_sure and isinstance(statement, ast.With))
