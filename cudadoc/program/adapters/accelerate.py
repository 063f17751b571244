"""What cudadoc knows of accelerate."""

from typing import Any

from .protocol import Adapter


class LoaderAdapter(Adapter):
    def bookkeepers(self) -> list[object]:
        return [self.value, self.value.gradient_state]


def refuses_needlessly(module: str, name: str) -> bool:
    """Says whether a class is the mixed-precision wrapper, which refuses to be pickled, yet holds only attributes."""
    return (module, name) == ("accelerate.utils.operations", "ConvertOutputsToFp32")


def shares_state(kind: type, own: dict[str, Any]) -> bool:
    """Says whether an object's `__dict__` is the one that all instances of an accelerate state class share."""
    return own is vars(kind).get("_shared_state")
