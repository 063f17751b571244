"""Runs a callback when a module is imported, so that a library can be patched without importing it."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[ModuleType], object]]] = {}


def when_imported(name: str, callback: Callable[[ModuleType], object]) -> None:
    """Calls `callback(module)` once: now if `name` is imported, else before its importer gets to see it."""
    if (module := sys.modules.get(name)) is not None:
        callback(module)
        return
    _waiting.setdefault(name, []).append(callback)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


class _HookFinder:
    """Lets the other finders find a module that a callback waits for, and wraps its loader."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                spec.loader = _HookLoader(spec)  # type: ignore[assignment]
                return spec
        return None


class _HookLoader:
    """Stands in for a module's loader until the module has run, and then calls the callbacks."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> Any:
        return self._loader.create_module(spec) if self._loader else None  # namespace packages have no loader

    def exec_module(self, module: ModuleType) -> None:
        name = self._spec.name
        self._spec.loader = module.__loader__ = self._loader
        if self._loader:
            self._loader.exec_module(module)
        for callback in _waiting.pop(name, ()):
            callback(sys.modules.get(name, module))  # lazy packages replace themselves in sys.modules


_FINDER = _HookFinder()
