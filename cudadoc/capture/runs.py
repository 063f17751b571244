"""Counts calls by operator, table and device, which needs no look at the stack and comes out the same in a replay.

DataParallel runs a thread for each device, so one count for all of them would depend on the order of those threads.
"""

from dataclasses import dataclass

from torch.nn import Parameter

from .rules import Check

_MAX_KEYS = 2**16  # a table whose size changes at every step makes a key each time

# The operator, the highest valid value, the device's number, and an embedding table's address.
RunKey = tuple[str, int | float | None, int, int]


@dataclass(slots=True)
class Cost:
    """What the checks in Python have cost this process."""

    checks: int = 0
    waits: int = 0
    seconds: float = 0  # a wait includes the time that the GPU spent on the user's own work


class Runs:
    def __init__(self) -> None:
        self._counts: dict[RunKey, int] = {}

    def forget(self) -> None:
        self._counts = {}

    def count(self, key: RunKey) -> int | None:
        """Counts a call, and returns how many were counted before it. Returns None once there are too many keys."""
        counts = self._counts
        earlier = counts.get(key, 0)
        if not earlier and len(counts) >= _MAX_KEYS:
            return None
        counts[key] = earlier + 1
        return earlier


def key_of(operator: str, check: Check) -> RunKey:
    """Returns the key under which a call is counted, given its first check."""
    table = check.tensor if check.other is None else check.other
    address = table.data_ptr() if check.kind == "token" and type(table) is Parameter else 0
    return operator, check.high, table.get_device(), address
