"""Finds the user's modules again where they were, though the next kernel has another folder and another sys.path."""

import contextlib
import importlib
import os
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import spec_from_file_location
from typing import Any

from ..program.objects.peek import attributes
from ..support import faults

_INSTALLED = re.compile("(site|dist)-packages")


def locations() -> dict[str, list[str]]:
    """Returns the file of each top-level module that is no part of Python's installation, or a package's folders."""
    found = {}
    for name, module in list(sys.modules.items()):
        if type(name) is str and "." not in name and name != "__main__" and name not in sys.stdlib_module_names:
            own = attributes(module)
            paths = [own["__file__"]] if own.get("__file__") else attributes(own.get("__path__")).get("_path", [])
            if paths := [path for path in paths if type(path) is str and not _INSTALLED.search(path)]:
                found[name] = [os.path.abspath(path) for path in paths]
    return found


def with_submodules(name: str, submodules: Iterable[str]) -> types.ModuleType:
    """Imports a module, with those of the `submodules` that are its own and can still be imported."""
    for submodule in submodules:
        if submodule.startswith(name):
            with faults.may_fail(f"importing {submodule}"):
                importlib.import_module(submodule)
    return importlib.import_module(name)


@contextlib.contextmanager
def found_at(saved: Mapping[str, list[str]]) -> Iterator[None]:
    """Has imports look in the `saved` locations first, without changing sys.path."""

    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not (places := saved.get(name)):
            return None
        if os.path.isfile(places[0]):
            return spec_from_file_location(name, places[0])
        folders = [os.path.dirname(place.removesuffix(os.sep + "__init__.py")) for place in places]
        return PathFinder.find_spec(name, folders)  # a package without a file, or one in a zip archive

    finder: Any = types.SimpleNamespace(find_spec=find_spec)
    try:
        sys.meta_path.insert(0, finder)
        yield
    finally:
        sys.meta_path[:] = [each for each in sys.meta_path if each is not finder]


@contextlib.contextmanager
def working_in(folder: str | None) -> Iterator[None]:
    """Changes the working folder for a moment, since a module may read a file by a relative path as it is imported."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # it is gone
            if folder and folder != (own := os.getcwd()):
                stack.callback(os.chdir, own)
                os.chdir(folder)
        yield
