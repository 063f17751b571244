"""`cudadoc run` runs a script as `python` would, and reports a GPU failure."""

from __future__ import annotations

import argparse
import builtins
import importlib.machinery
import os
import pkgutil
import runpy
import sys
import threading
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

from wrapt import when_imported

from ..program.source import frames
from . import crash_recovery, store
from .context_manager import concluding
from .store import Process, is_success

if TYPE_CHECKING:
    from ..capture.watcher import Watcher

_run_module_as_main: Any = runpy._run_module_as_main  # type: ignore[attr-defined]  # what `python -m` itself calls


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """Parses the words before the script's name. The rest are kept from argparse, which would take out a `--`."""
    own = 0
    while own < len(words) and words[own].startswith("-") and words[own] != "--":
        own += 2 if words[own] == "--report-dir" else 1
    arguments = parser.parse_args(words[:own])
    command = words[own + 1 :] if words[own : own + 1] == ["--"] else words[own:]
    if not command:
        parser.error("name a script, or a module after -m")
    if command[0] in ("python", "python3") and not os.path.exists(command[0]):
        parser.error(f"leave out `{command[0]}`: the script runs in the Python that cudadoc is installed in")
    arguments.target, *arguments.arguments = command
    return arguments


def run(arguments: argparse.Namespace) -> int:
    process = Process.this(arguments.report_dir, arguments.guard, arguments.protect, arguments.target)
    crash_recovery.fork_supervisor(process)
    watcher, main, pid = ProcessWatcher(process), ModuleType("__main__"), os.getpid()
    vars(main).update(__builtins__=builtins, __loader__=importlib.machinery.BuiltinImporter)
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    _own, sys.modules["__main__"] = sys.modules["__main__"], main  # cudadoc's own is kept, as its frames still run
    raised: BaseException | None = None
    try:
        _execute(main, arguments.target, arguments.is_module, arguments.arguments)
    except BaseException as error:
        raised = error
    passed = is_success(raised)
    try:
        if passed and os.getpid() == pid:
            threading._shutdown()  # type: ignore[attr-defined]  # Python's own next step: the threads may yet fail
        elif raised is not None and not isinstance(raised, SystemExit):
            _print_uncaught(raised)
    finally:
        failed = watcher.conclude(raised, vars(main))
    if raised is not None and not passed:
        raise raised
    return int(failed)


def _execute(main: ModuleType, target: str, is_module: bool, arguments: list[str]) -> None:
    """Runs a script, folder, zip file or module in this process, as `python` would."""
    sys.argv = ["-m" if is_module else target, *arguments]
    adds_folder = not (sys.flags.isolated or getattr(sys.flags, "safe_path", False))
    path = os.path.join(os.getcwd(), target)
    if adds_folder:  # in place of the one that was added for cudadoc's own start
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(path))
    if is_module:
        _run_module_as_main(target)
    elif pkgutil.get_importer(path):
        sys.path[: int(adds_folder)] = [path]
        _run_module_as_main("__main__", alter_argv=False)
    else:
        _run_file(main, path)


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


def _print_uncaught(error: BaseException) -> None:
    """Prints the traceback without cudadoc's frames. Raising the error again will then only set the exit status."""
    error.__traceback__ = traceback = frames.linked(frames.entries_without_own(error.__traceback__))
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, traceback
    hook, sys.excepthook = sys.excepthook, lambda *_: None
    try:
        hook(type(error), error, traceback)
    except Exception as broken:
        sys.__excepthook__(type(broken), broken, broken.__traceback__)


class ProcessWatcher:
    """Watches a process, and the workers that multiprocessing starts, from the moment that each imports torch.

    Importing torch any sooner would be too early for the variables that a script sets, such as OMP_NUM_THREADS.
    """

    current: ClassVar[ProcessWatcher | None] = None

    def __init__(self, process: Process) -> None:
        ProcessWatcher.current = self
        self._process, self.guard = process, process.guard
        self._watcher: Watcher | None = None
        when_imported("torch")(self._start)
        when_imported("multiprocessing.spawn")(self._follow_spawns)
        self._conclude_in_workers()

    def __reduce__(self) -> tuple[Any, ...]:
        """Makes the process that unpickles this object start to watch itself."""
        return ProcessWatcher, (self._process,)

    def conclude(self, raised: BaseException | None, variables: dict[str, object]) -> bool:
        """Reports a GPU failure, and returns whether there was one."""
        if self._watcher is None:
            return False
        from . import inspection

        return inspection.conclude(self._watcher, self._process, raised, variables) is not None

    def _start(self, torch: ModuleType) -> None:
        with store.telling_of_faults("is not watching"):
            from . import inspection

            self._watcher = inspection.start(self._process)

    def _follow_spawns(self, spawn: ModuleType) -> None:
        original = spawn.get_preparation_data  # a new interpreter unpickles this before anything of the script's
        vars(spawn)["get_preparation_data"] = lambda name: original(name) | {"cudadoc": self}

    def _conclude_in_workers(self) -> None:
        """Has each worker report while its exception holds the model: freeing a DistributedDataParallel would abort."""
        original = BaseProcess._bootstrap  # type: ignore[attr-defined]

        def bootstrap(worker: BaseProcess, *args: Any, **kwargs: Any) -> Any:
            vars(worker)["run"] = concluding(self._conclude_worker)(worker.run)
            return original(worker, *args, **kwargs)

        BaseProcess._bootstrap = bootstrap  # type: ignore[attr-defined]

    def _conclude_worker(self, raised: BaseException | None) -> SystemExit | None:
        if not (self._watcher and sys.modules["torch"].cuda.is_initialized()):  # a DataLoader's worker, for one
            return None
        failed = self.conclude(raised, vars(sys.modules["__main__"]))
        self._watcher.close(exiting=True)  # a forked worker runs no atexit function
        return SystemExit(1) if failed else None


def status() -> str:
    """Answers `cudadoc.status()` outside a notebook, without importing torch."""
    if "cudadoc.capture.watcher" in sys.modules:
        from ..capture import context
        from ..capture.watcher import Watcher

        if watcher := Watcher.active():
            return "lost" if context.failure() else "guarding" if watcher.guard else "watching"
    if waiting := ProcessWatcher.current:
        return "guarding" if waiting.guard else "watching"
    return "off"
