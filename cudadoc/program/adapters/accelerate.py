"""What cudadoc knows of accelerate."""

from __future__ import annotations

from typing import Any


def refuses_needlessly(module: str, name: str) -> bool:
    """This wrapper is in each model under mixed precision. It refuses to be pickled, yet holds only attributes."""
    return (module, name) == ("accelerate.utils.operations", "ConvertOutputsToFp32")


def shares_state(kind: type, own: dict[str, Any]) -> bool:
    """All instances of its state classes have one `__dict__`."""
    return own is vars(kind).get("_shared_state")
