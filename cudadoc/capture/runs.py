"""Counts calls by operator, table and device, which needs no look at the stack and comes out the same in a replay.

DataParallel runs a thread for each device, so one count for all of them would depend on the order of those threads.
"""

from __future__ import annotations

from collections.abc import Callable

from torch.nn import Parameter

from .rules import Check

_MAX_KEYS = 2**16  # a table whose size changes at every step makes a key each time

# The operator, the highest valid value, the device's number, and an embedding table's address.
Key = tuple[str, int | float | None, int, int]


class Runs:
    def __init__(self) -> None:
        self.elsewhere: Callable[[Key], int] | None = None  # calls that Python never saw
        self._counts: dict[Key, int] = {}

    def forget(self) -> None:
        self._counts = {}

    def count(self, key: Key) -> int | None:
        """Counts a call, and returns how many were counted before it."""
        counts = self._counts
        earlier = counts.get(key, 0)
        if not earlier and len(counts) >= _MAX_KEYS:
            return None
        counts[key] = earlier + 1
        return earlier

    def with_unseen(self, counted: int | None, operator: str, check: Check) -> int | None:
        """What `count` returned, plus the calls that passed before they reached Python."""
        if counted is None or self.elsewhere is None:
            return counted
        return counted + self.elsewhere(key_of(operator, check))


def key_of(operator: str, check: Check) -> Key:
    """A call is counted by its first check."""
    table = check.tensor if check.other is None else check.other
    address = table.data_ptr() if check.kind == "token" and type(table) is Parameter else 0
    return operator, check.high, table.get_device(), address
