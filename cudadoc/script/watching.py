"""Watches a block of a script, for `cudadoc.watch()`, or the whole script and its workers, for `cudadoc run`."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

from ..program.source import frames
from ..support.imports import when_imported
from . import crash_recovery, store
from .program import is_success
from .store import Process

if TYPE_CHECKING:
    from ..capture.watcher import Watcher

_reporting: list[int] = []  # the pid of each open block that reports. A fork inherits the list, but not that duty


@contextlib.contextmanager
def watch(guard: bool = False, report_dir: str | os.PathLike[str] | None = None) -> Iterator[None]:
    """Runs a block with the recorder on, or the guard. If the GPU fails, prints a report and saves it.

    The block's exception goes on unchanged. If the failure was swallowed inside the block, or not yet noticed, leaving
    the block raises it. Also works as a decorator.
    """
    from . import inspection

    process, caller = Process.this(report_dir), frames.user_frame(sys._getframe())
    with contextlib.ExitStack() as stack:
        watcher = inspection.Watcher.active()
        # A notebook's extension, `cudadoc run` or an outer block will report, unless this is one of its workers.
        covered = watcher is not None and (process.pid in _reporting or multiprocessing.parent_process() is None)
        if watcher:
            process.key = watcher.key
            stack.callback(watcher.switch, watcher.record, watcher.guard)
            watcher.switch(record=True, guard=guard or watcher.guard)
        else:
            stack.callback(inspection.stop, watcher := inspection.start(process, guard))
            if watcher.recording and not guard:
                stack.enter_context(crash_recovery.helper_standing_by(process))
        if not covered:
            _reporting.append(process.pid)
            stack.callback(_reporting.remove, process.pid)

        def conclude(raised: BaseException | None) -> Exception | None:
            if covered and report_dir is None:
                return None
            variables = {**caller.f_globals, **caller.f_locals} if caller else {}
            failure = inspection.conclude(watcher, process, raised, variables, quiet=covered)
            return None if covered else failure

        with _concluding(conclude):
            yield


@contextlib.contextmanager
def _concluding(conclude: Callable[[BaseException | None], BaseException | None]) -> Iterator[None]:
    """Calls `conclude` after a block or a function, and raises the error that it returns, unless the block failed."""
    try:
        yield
    except BaseException as raised:
        if (failure := conclude(raised)) and is_success(raised):
            raise failure from None
        raise
    if failure := conclude(None):
        raise failure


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
            vars(worker)["run"] = _concluding(self._conclude_worker)(worker.run)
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
