"""Replaces built-in functions, including in the modules that have already taken a reference to them."""

import functools
import os
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

Function = Callable[..., Any]
Replacements = list[tuple[Any, Any]]  # each original function or class, with what takes its place

# The functions of `os`, and `open`, as they are before any is replaced. They see the disk, not the overlay.
real: Any = SimpleNamespace(**vars(os), open_file=open)


class _Builtin(staticmethod):  # type: ignore[type-arg]
    """A function that, like a built-in one, is pickled by name and does not become a method when a class holds it."""

    def __reduce__(self) -> str:
        return self.__qualname__


def like_builtin(original: Function, replacement: Function) -> Function:
    """Returns the replacement under the original's name. It is wrapped, because a method cannot be renamed."""
    return _Builtin(functools.wraps(original)(functools.partial(replacement)))


def replace_everywhere(replacements: Replacements) -> None:
    """Swaps each original for its replacement in all modules, their classes, and their functions' defaults.

    This is slow once large libraries are imported, so all replacements are made in one call.
    """
    swaps = {id(old): new if isinstance(old, type) else like_builtin(old, new) for old, new in replacements}
    seen: set[int] = set()

    def visit(owner: ModuleType | type) -> None:
        for name, value in list(vars(owner).items()):
            if (kind := type(value)) is staticmethod or kind is classmethod:
                kind = type(value := value.__func__)
            if id(value) in swaps:
                setattr(owner, name, swaps[id(value)])
            elif kind is FunctionType:
                if (defaults := value.__defaults__) and not swaps.keys().isdisjoint(map(id, defaults)):
                    value.__defaults__ = tuple(swaps.get(id(default), default) for default in defaults)
            elif type(owner) is ModuleType and issubclass(kind, type) and id(value) not in seen:
                seen.add(id(value))
                visit(value)

    for module in list(sys.modules.values()):
        if type(module) is ModuleType:
            visit(module)
    for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        supported.update([swaps[id(function)] for function in supported if id(function) in swaps])


def stand_in_class(original: type, **members: Any) -> type:
    """Returns a subclass for which `isinstance` and `issubclass` also accept what the original class makes."""

    class Meta(type(original)):  # type: ignore[misc]
        def __subclasscheck__(cls, subclass: type) -> bool:
            return issubclass(subclass, original) if cls is stand_in else bool(super().__subclasscheck__(subclass))

        def __instancecheck__(cls, instance: object) -> bool:
            return issubclass(type(instance), cls)

    members |= {"__module__": original.__module__, "__doc__": original.__doc__}
    try:
        stand_in: type = Meta(original.__name__, (original,), members)
    except TypeError:  # the class is final, so `members` must hold a `__new__` that returns one of its instances
        stand_in = Meta(original.__name__, (), members)
    return stand_in
