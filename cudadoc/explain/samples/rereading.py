"""Tells a dataset that changes as it is read from one that augments at random, by reading a sample twice.

The second read starts from the random state of the first, so what differs then was changed by reading. It runs the
user's code and sets their generators, so it is only for a fork or the replay's process.
"""

import itertools
import sys
import time
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from ...program.objects.generators import global_generators, is_generator, setter
from ...program.objects.peek import attributes, is_a
from ...program.objects.walk import children
from ...program.source import frames
from ...support import faults
from .fields import fields
from .source import Source, spread

_UNREPEATABLE = ("urandom", "getrandom", "seed", "time", "time_ns", "now")  # functions in C that no state rewinds
_MAX_SEARCHES = 4  # for generators, since one may decide whether another is used
_MAX_CHILDREN = 64
_CHECK_SECONDS, _MAX_CHECKED = 0.5, 32  # for reading samples twice after a failure
_ROUNDING = 2**-10  # of float16
_DRIFTING_READS = 10  # chance puts so many in order once in 1.8 million times

_Fields = dict[str, Tensor]
RandomState = list[Callable[[], object]]  # each sets one generator back


class SampleRead(NamedTuple):
    index: Any
    sample: Any
    random_state: RandomState  # from before it was read


class Rereader:
    """Reads a source's samples so that each read can be repeated."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.gave_a_batch = False  # set by whoever has read and collated one
        self._is_unrepeatable = False
        self._generators = {id(generator): generator for generator in global_generators()}

    def read(self, index: Any) -> SampleRead:
        state = self._random_state()
        return SampleRead(index, self.source.read(index), state)

    def changes_in_some(self, first_reads: list[SampleRead]) -> dict[str, int]:
        """Returns the `changes` of these reads, and then of other samples, for as long as a moment allows."""
        deadline = time.monotonic() + _CHECK_SECONDS
        changed: dict[str, int] = {}
        others: list[int] = []  # from all over it, since a change that happens once shows only in a sample not yet read
        with faults.may_fail("a dataset's length"):
            others += itertools.islice(spread(len(self.source.dataset)), _MAX_CHECKED)
        for each in (*first_reads[:_MAX_CHECKED], *others):
            with faults.may_fail("looking into a sample"):  # it may be on the GPU, or the loop may have used it up
                changed |= self.changes(each if isinstance(each, SampleRead) else self.read(each))
            if time.monotonic() > deadline:
                break
        return changed

    def changes(self, read: SampleRead) -> dict[str, int]:
        """Returns the paths whose values the next read changes, with their sizes, in the sample or a batch of it."""
        present = self._random_state()
        try:
            first, state = _cloned(read.sample), read.random_state
            for _ in range(_MAX_SEARCHES):
                second = self._again(read.index, state)
                changed = differing(first, second[0])
                if self.source.has_own_collator:  # it may change the stored sample, or itself
                    third = self._again(read.index, state)
                    changed |= differing(second[0], third[0]) | differing(second[1], third[1])
                if changed and not self._is_unrepeatable and len(state) == len(self._generators):
                    self._find_randomness(read.index, state)
                if changed and self._is_unrepeatable:
                    return self._drifting(read.index, changed)
                if not changed or len(state) == len(self._generators):  # all of them were rewound
                    return changed
                state = self._random_state()
                first = self._again(read.index, state)[0]
            return {}
        finally:
            _rewind(present)

    def _again(self, index: Any, state: RandomState) -> tuple[_Fields, _Fields]:
        """Reads and collates as the loader does, with no copy between the two. What raises gives no values."""
        _rewind(state)
        alone: _Fields = {}
        with faults.may_fail("reading a sample again"):
            alone = _cloned(sample := self.source.read(index))
            return alone, _cloned(self.source.collated(sample if self.source.is_stream else [sample]))
        return alone, {}

    def _drifting(self, index: Any, changed: dict[str, int]) -> dict[str, int]:
        """Keeps the changed paths whose sum moves the same way at every read, where chance cannot be rewound."""
        sums: dict[str, list[float]] = {path: [] for path in changed}
        for _ in range(_DRIFTING_READS):
            alone, collated = self._again(index, [])
            values = collated | alone
            if not values:
                return changed
            sums = {path: [*seen, float(values[path].double().sum())] for path, seen in sums.items() if path in values}
            sums = {path: seen for path, seen in sums.items() if sorted(set(seen)) in (seen, seen[::-1])}
            if not sums:
                break
        return {path: changed[path] for path in sums}

    def _random_state(self) -> RandomState:
        return list(map(setter, self._generators.values()))

    def _find_randomness(self, index: Any, state: RandomState) -> None:
        """Watches a read for generators that the code can reach, and for seeds taken from the system or the clock."""
        previous = sys.getprofile()
        seen: dict[int, object] = {}

        def on_event(frame: FrameType, event: str, called: Any) -> None:
            if event == "c_call" and not frames.is_own(frame.f_code):
                self._is_unrepeatable |= getattr(called, "__name__", None) in _UNREPEATABLE
            elif event == "call" and not frames.is_own(frame.f_code):
                for value in _reached_by(frame):
                    if id(value) not in seen:
                        seen[id(value)] = value
                        self._generators |= {id(each): each for each in _generators_near(value)}

        sys.setprofile(on_event)
        try:
            self._again(index, state)
        finally:
            sys.setprofile(previous)


def _reached_by(frame: FrameType) -> list[Any]:
    """Lists a call's arguments, and the globals and the attributes of modules and classes that its code names."""
    names, arguments = frame.f_code.co_names, list(frame.f_locals.values())
    found = [frame.f_globals[name] for name in names if name in frame.f_globals]
    owners = [owner for owner in found if is_a(owner, ModuleType, type)]
    owners += [base for argument in arguments[:1] for base in type(argument).__mro__]
    return arguments + found + [vars(owner)[name] for owner in owners for name in names if name in vars(owner)]


def _generators_near(value: Any) -> list[Any]:
    """Lists the CPU's generators among a value and what it holds, up to two steps away."""
    parts = [*attributes(value).values()] if not is_a(value, ModuleType, type) else []
    near = [value, *parts, *(part for holder in (value, *parts) for _, part in children(holder, _MAX_CHILDREN))]
    return [each for each in near if is_generator(each) and str(getattr(each, "device", "cpu")) == "cpu"]


def _rewind(state: RandomState) -> None:
    for set_back in state:
        set_back()


def _cloned(value: Any) -> _Fields:
    return {path: field.clone() for path, field in fields(value).items()}


def differing(first: _Fields, second: _Fields) -> dict[str, int]:
    """Returns the paths of `first` that have other values in `second`, with their sizes."""
    return {path: field.numel() for path, field in first.items() if not _is_same(field, second.get(path))}


def _is_same(first: Tensor, second: Tensor | None) -> bool:
    """Compares two fields loosely, since a cache may keep a sample in another type, or with fewer digits."""
    if second is None or first.numel() != second.numel():
        return False
    one, other = first.double().flatten(), second.double().flatten()
    is_near = one.isclose(other, _ROUNDING, 0, equal_nan=True) & ((one - other).abs().nan_to_num() < 0.5)
    return bool(is_near.all())
