"""What cudadoc knows of accelerate."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..objects import peek


def refuses_needlessly(module: str, name: str) -> bool:
    """Says whether a class is the mixed-precision wrapper, which refuses to be pickled, yet holds only attributes."""
    return (module, name) == ("accelerate.utils.operations", "ConvertOutputsToFp32")


def shares_state(kind: type, own: dict[str, Any]) -> bool:
    """Says whether an object's `__dict__` is the one that all instances of an accelerate state class share."""
    return own is vars(kind).get("_shared_state")


def loader_positions(objects: list[Any]) -> list[Callable[[], object]]:
    """Returns what puts back the counts and flags of accelerate's loaders, which another pass over one changes."""
    loaders = (peek.attributes(each) for each in objects if peek.inherits(each, "accelerate", "DataLoaderAdapter"))
    return [partial(own.update, {key: it for key, it in own.items() if type(it) in (bool, int)}) for own in loaders]
