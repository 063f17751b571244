"""One pass of a loop that a stop broke off, and what its source says of its inputs and its gradients."""

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ...program.source import history
from ...program.source.document import Statement
from ...program.source.nodes import called
from ...program.source.usage import LOOPS, blocks_of, nodes_in, reads_and_binds, statements_in, usage
from ...support import torch_internals
from .places import Place


class Gradients(NamedTuple):
    trains: bool  # the loop computes gradients
    are_cleared_first: bool  # a pass starts by clearing them, so none reach it from the pass before
    has_added: bool  # the stopped pass may have added to them


class _Call(NamedTuple):
    is_backward: bool  # or else it is `zero_grad`
    within: tuple[ast.stmt, ...]  # the loops and branches around it


@dataclass
class StoppedPass:
    places: list[Place]  # from the cell down to the frame that has the loop
    loop: Statement
    inside: list[Place]  # the frames that the loop's body had called
    # A library that can skip a step keeps its own counts: this then stands for the call of `inside[step_depth]`.
    skip_step: Callable[[], object] | None = None
    step_depth: int = 0
    prepare: Callable[[], object] | None = None  # undoes what a library did as the stop passed through it

    @property
    def where(self) -> str:
        """Names the loop's line, or for a library's loop the user's line that started it."""
        place = next(each for each in reversed(self.places) if each.is_users)
        return place.where(self.loop.node if place is self.places[-1] else None)

    @property
    def has_backward(self) -> bool:
        return any(each.is_backward for each in self._calls)

    @property
    def has_own_backward(self) -> bool:
        """Says whether a pass calls `backward` other than in a loop of its own."""
        return any(it.is_backward and not any(isinstance(each, LOOPS) for each in it.within) for it in self._calls)

    @property
    def gradients(self) -> Gradients:
        """Reads the order of `zero_grad` and `backward` from the loop's body, and from the user's functions in it."""
        calls = self._calls
        is_cleared = calls[:1] == [_Call(False, ())] and calls[-1].is_backward
        ran = [*self._ran, *(node for place in self.inside if place.is_users for node in _before(place, None))]
        in_backward = any(place.code is torch_internals.run_backward.__code__ for place in self.inside)
        has_added = in_backward or any(each.is_backward for each in _gradient_calls(ran, self._functions))
        if not self.places[-1].is_users:
            return Gradients(not has_no_gradients(self.places + self.inside), is_cleared, has_added)
        return Gradients(self.has_backward and not has_no_gradients(self.places), is_cleared, has_added)

    @property
    def takes_next(self) -> bool:
        """Says whether the pass has taken an item from an iterator by hand."""
        return any(called(node) == "next" for each in (self.loop.node, *self._ran) for node in nodes_in(each))

    @property
    def chooses_inputs(self) -> bool:
        """Says whether the loop's own variable, or a statement outside its inner loops, leads to the failing line."""
        inner = {each for node in self._ran if isinstance(node, LOOPS) for each in statements_in([node])}
        own = [node for node in self._ran if node not in inner and _computes(node)]
        return bool(usage(own).may_bind & self._inputs or reads_and_binds(self.loop.node)[1] & self._inputs)

    @property
    def stuck_input(self) -> str | None:
        """Names what picks the batch, if the pass moves it only after the failing line and draws nothing else."""
        failing = self.places[-1].statement.node
        carried = (usage(blocks_of(self.loop.node)[0]).may_bind - usage([*self._ran, failing]).may_bind) & self._inputs
        if not carried or reads_and_binds(self.loop.node)[1] & self._inputs:
            return None
        derived = set(carried)
        for node in self._ran:
            reads, binds = reads_and_binds(node)
            if reads & derived:
                derived |= binds
            elif binds & self._inputs and _computes(node):
                return None
        return min(carried)

    @cached_property
    def _ran(self) -> list[ast.stmt]:
        return _before(self.places[-1], self.loop)

    @cached_property
    def _inputs(self) -> set[str]:
        """Returns the names that the failing line depends on, within the pass."""
        failing = self.places[-1].statement.node
        on_its_line = (each for each in (*self._ran, failing) if each.lineno == failing.lineno)
        wanted = {name for each in on_its_line for name in reads_and_binds(each)[0]}
        for statement in reversed(self._ran):
            reads, binds = reads_and_binds(statement)
            wanted |= reads if binds & wanted else set()
        return wanted

    @cached_property
    def _functions(self) -> dict[str, Any]:
        """Returns the user's functions and methods, by their names."""
        sources = [*history.runs, *(place.source for place in (*self.places, *self.inside) if place.is_users)]
        return {each.name: each.node for source in sources for each in source.statements if each.is_function}

    @cached_property
    def _calls(self) -> list[_Call]:
        return list(_gradient_calls(blocks_of(self.loop.node)[0], self._functions))


def has_no_gradients(places: list[Place]) -> bool:
    """Says whether one of the frames was in a block such as `with torch.no_grad()`."""
    return any(
        type(block) is torch.no_grad
        or (type(block) is torch.inference_mode and block.mode)
        or (type(block) is torch.set_grad_enabled and not block.mode)
        for place in places
        for block in place.blocks
    )


def _computes(statement: ast.stmt) -> bool:
    return any(isinstance(node, (ast.Call, ast.Subscript)) for node in nodes_in(statement))


def _before(place: Place, loop: Statement | None) -> list[ast.stmt]:
    """Lists the statements of a loop's pass, or of the frame, that may have run before the frame's running one."""
    found: list[ast.stmt] = []
    for each in place.around[place.around.index(loop) + 1 :] if loop else place.around:
        found += statements_in(each.block[: each.block.index(each.node) + isinstance(each.node, LOOPS)])
    return found


def _gradient_calls(block: list[ast.stmt], functions: dict[str, Any], *within: ast.stmt) -> Iterator[_Call]:
    """Yields each `backward` and `zero_grad` in the order of the source, also those in the functions that it calls."""
    for statement in block:
        for name in map(called, nodes_in(statement)):
            if name in ("backward", "manual_backward", "zero_grad"):
                yield _Call(name != "zero_grad", within)
            elif name in functions:
                others = {key: each for key, each in functions.items() if key != name}
                yield from _gradient_calls(functions[name].body, others, *within)
        around = within if isinstance(statement, ast.With) else (*within, statement)
        for inner in blocks_of(statement):
            yield from _gradient_calls(inner, functions, *around)
