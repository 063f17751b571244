"""Runs a script, folder, zip file or module in this process, as `python` would."""

from __future__ import annotations

import builtins
import importlib.machinery
import os
import pkgutil
import runpy
import sys
from types import ModuleType, TracebackType
from typing import Any

from ..program.source import frames

_run_module_as_main: Any = runpy._run_module_as_main  # type: ignore[attr-defined]  # what `python -m` itself calls
_replaced: list[ModuleType] = []  # cudadoc's own `__main__`, whose frames are still running


def new_main() -> ModuleType:
    main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __loader__=importlib.machinery.BuiltinImporter)
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    _replaced.append(sys.modules["__main__"])
    sys.modules["__main__"] = main
    return main


def execute(main: ModuleType, target: str, is_module: bool, arguments: list[str]) -> None:
    sys.orig_argv = [*_interpreter(), *(["-m"] if is_module else []), target, *arguments]
    sys.argv = ["-m" if is_module else target, *arguments]
    adds_folder = not (sys.flags.isolated or getattr(sys.flags, "safe_path", False))
    if adds_folder:
        del sys.path[0]  # it was added for cudadoc's own start
    path = os.path.join(os.getcwd(), target)
    if is_module:
        if adds_folder:
            sys.path.insert(0, os.getcwd())
        _run_module_as_main(target)
    elif pkgutil.get_importer(path):
        sys.path.insert(0, path)
        _run_module_as_main("__main__", alter_argv=False)
    else:
        if adds_folder:
            sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
        _run_file(main, path)


def _interpreter() -> list[str]:
    """Returns the words that started Python, with its own options."""
    words = sys.orig_argv[: max(len(sys.orig_argv) - len(sys.argv), 1)]
    return words[:-1] if words[-1:] == ["-m"] else words


def _run_file(main: ModuleType, path: str) -> None:
    try:
        with open(path, "rb") as file:
            compiled = pkgutil.read_code(file) if path.endswith(".pyc") else None
            source = file.read()
    except OSError as error:
        print(f"cudadoc: can't open file {path!r}: [Errno {error.errno}] {error.strerror}", file=sys.stderr)
        raise SystemExit(2) from None
    loader = importlib.machinery.SourcelessFileLoader if compiled else importlib.machinery.SourceFileLoader
    vars(main).update(__file__=path, __cached__=None, __loader__=loader("__main__", path))
    exec(compiled or compile(source, path, "exec", dont_inherit=True), vars(main))


def is_success(raised: BaseException | None) -> bool:
    return raised is None or (isinstance(raised, SystemExit) and raised.code in (0, None))


def print_uncaught(error: BaseException) -> None:
    """Prints the traceback without cudadoc's frames. Raising the error again will then only set the exit status."""
    kept, entry = [], error.__traceback__
    while entry:
        if not frames.is_own(entry.tb_frame.f_code):
            kept.append(entry)
        entry = entry.tb_next
    traceback = None
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = traceback
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, traceback
    hook, sys.excepthook = sys.excepthook, lambda *_: None
    try:
        hook(type(error), error, traceback)
    except Exception as broken:
        sys.__excepthook__(type(broken), broken, broken.__traceback__)
