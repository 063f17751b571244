"""Chooses how each variable is taken before a cell, and pickles them so that a bad one spoils none of the others."""

from __future__ import annotations

import io
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..program.objects.peek import is_a
from ..support import faults
from .digest import ATOMS, Budget, DigestWalk
from .kinds import kind_of
from .pickler import CONTAINERS, Pickler, TooMuch, bounded_recursion
from .references import Interest, References

# Host data that the cell does not reach is copied only as far as that is quick. The rest is read after a failure.
_EACH_UNREACHED = 5_000  # references
_ALL_UNREACHED = 30_000
_ALWAYS_QUICK = 200
_UNREACHED_SECONDS = 1
_NO_TIME = "more than could be copied in the time allowed"
NOT_COPIED = "GPU tensors that were not copied (too large, or too many)"


@dataclass
class Pickled:
    pickler: Pickler
    references: References
    output: io.BytesIO
    reached: list[str] = field(default_factory=list)  # in the order of the output
    others: list[str] = field(default_factory=list)  # these follow them
    skipped: dict[str, str] = field(default_factory=dict)  # name -> why
    skipped_others: dict[str, str] = field(default_factory=dict)
    with_gpu: set[str] = field(default_factory=set)
    reached_count: int = 0  # no higher key belongs to a reached variable


class _Spoiled(Exception):
    """A variable has spoiled the output. The next try goes without it, or leaves it for later."""


class VariablePickler:
    """Remembers from cell to cell which values were too much, so that they are not tried again."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self.submodules: set[str] = set()
        self.used: set[str] = set()  # the names that cells have reached
        self._too_large: dict[str, int] = {}  # name -> id() of its value
        self._too_slow: dict[str, int] = {}
        self._failed: dict[str, str] = {}

    def pickle(
        self, reached: Collection[str], variables: Mapping[str, Any], others: Collection[str] | None, seconds: float
    ) -> Pickled:
        """Pickles `reached`, with what their functions read and their other names, and then `others`.

        With None for `others`, it is for the replay of one step, which ends before an optimizer reads its state.
        """
        self._failed = {}
        while True:
            references, output = References(), io.BytesIO()
            pickler = Pickler(output.write, self._namespace, references, self.submodules, time.monotonic() + seconds)
            pickler.met = {id(value): False for value in variables.values() if type(value) in CONTAINERS}
            pickler.keeps_optimizer_state = others is not None
            result = Pickled(pickler, references, output)
            try:
                with bounded_recursion():
                    self._add_reached(result, reached, variables)
                    result.reached_count = references.count
                    done = {*result.reached, *result.skipped}
                    self._add_others(result, {name: variables[name] for name in others or () if name not in done})
            except _Spoiled:
                continue
            return result

    def _add_reached(self, result: Pickled, names: Collection[str], variables: Mapping[str, Any]) -> None:
        seen: set[str] = set()
        while names:
            seen.update(names)
            for name in sorted(names, key=lambda name: _order(variables[name])):
                if name in self._failed:
                    result.skipped[name] = self._failed[name]
                else:
                    self._add(result, name, variables[name], Interest.REACHED)
                    result.reached.append(name)
            names = [name for name in sorted(result.pickler.globals_read - seen) if name in variables]
            names = names or [name for name in variables if name not in seen and _is_met(result, variables[name])]

    def _add_others(self, result: Pickled, values: Mapping[str, Any]) -> None:
        deadline, left = time.monotonic() + _UNREACHED_SECONDS, _ALL_UNREACHED
        used = self.used
        for name in sorted(values, key=lambda name: (name not in used, _order(values[name]))):
            value, interest = values[name], Interest.USED if name in used else Interest.IDLE
            reason = self._failed.get(name) or (_NO_TIME if self._too_slow.get(name) == id(value) else None)
            if not reason and type(value) not in ATOMS and _order(value) > 1 and not _is_met(result, value):
                allowed = max(_ALWAYS_QUICK, min(_EACH_UNREACHED, left))
                walked = DigestWalk(budget := Budget(allowed), until_model=True).of(value)
                left -= allowed - int(budget.references)
                if time.monotonic() > deadline and not walked.complete:
                    reason = _NO_TIME
                elif walked.complete or walked.has_model or (walked.gpu and name in used):
                    pass
                elif walked.gpu:
                    reason = NOT_COPIED
                elif kind_of(type(value)).way != "code":
                    result.references.defer(value, name, interest)
            if reason:
                result.skipped_others[name] = reason
            else:
                self._add(result, name, value, interest)
                result.others.append(name)

    def _add(self, result: Pickled, name: str, value: object, interest: Interest) -> None:
        pickler = result.pickler
        is_too_large = self._too_large.get(name) == id(value)
        if is_too_large and not _is_met(result, value):
            result.references.defer(value, name, interest)
        try:
            pickler.add(name, value, interest)
        except TooMuch:
            if pickler.reached_gpu or is_too_large:
                self._failed[name], self._too_slow[name] = _NO_TIME, id(value)
            else:
                self._too_large[name] = id(value)
            raise _Spoiled from None
        except Exception as error:
            faults.note(f"pickling {name}", error)
            is_deep = is_a(error, RecursionError) or is_a(error.__cause__, RecursionError)
            self._failed[name] = (
                "a value that is nested too deeply"
                if is_deep
                else f"something that cannot be saved ({type(error).__name__})"
            )
            raise _Spoiled from None
        if pickler.reached_gpu:
            result.with_gpu.add(name)


def _order(value: object) -> int:
    """Memory is charged to the first variable that reaches it, which should be the one that users think of."""
    return 0 if is_a(value, torch.Tensor, torch.nn.Module) else 1 if is_a(value, torch.optim.Optimizer) else 2


def _is_met(result: Pickled, value: object) -> bool:
    identity, references = id(value), result.references
    return identity in references.keys or identity in references.late or result.pickler.met.get(identity, False)
