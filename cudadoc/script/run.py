"""`cudadoc run` runs a script as `python` would, and reports a GPU failure."""

from __future__ import annotations

import argparse
import os
import sys
import threading
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

from ..support.imports import when_imported
from . import program, store, supervisor
from .context_manager import concluding
from .store import Process

if TYPE_CHECKING:
    from ..capture.watcher import Watcher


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
    process = Process.this(arguments.report_dir, arguments.target)
    supervisor.start(process)
    watcher, main, pid = ProcessWatcher(process, arguments.guard), program.new_main(), os.getpid()
    raised: BaseException | None = None
    try:
        program.execute(main, arguments.target, arguments.is_module, arguments.arguments)
    except BaseException as error:
        raised = error
    passed = program.is_success(raised)
    try:
        if passed and os.getpid() == pid:
            threading._shutdown()  # type: ignore[attr-defined]  # Python's own next step: the threads may yet fail
        elif raised is not None and not isinstance(raised, SystemExit):
            program.print_uncaught(raised)
    finally:
        failed = watcher.conclude(raised, vars(main))
    if raised is not None and not passed:
        raise raised
    return int(failed)


class ProcessWatcher:
    """Watches a process, and the workers that multiprocessing starts, from the moment that each imports torch.

    Importing torch any sooner would be too early for the variables that a script sets, such as OMP_NUM_THREADS.
    """

    current: ClassVar[ProcessWatcher | None] = None

    def __init__(self, process: Process, guard: bool) -> None:
        ProcessWatcher.current = self
        self._process, self.guard = process, guard
        self._watcher: Watcher | None = None
        when_imported("torch", self._start)
        when_imported("multiprocessing.spawn", self._follow_spawns)
        self._conclude_in_workers()

    def __reduce__(self) -> tuple[Any, ...]:
        """Makes the process that unpickles this object start to watch itself."""
        return ProcessWatcher, (self._process, self.guard)

    def conclude(self, raised: BaseException | None, variables: dict[str, object]) -> bool:
        """Reports a GPU failure, and returns whether there was one."""
        if self._watcher is None:
            return False
        from . import inspection

        return inspection.conclude(self._watcher, self._process, raised, variables) is not None

    def _start(self, torch: ModuleType) -> None:
        with store.telling_of_faults("starting", "is not watching"):
            from . import inspection

            self._watcher = inspection.start(self._process, self.guard)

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
