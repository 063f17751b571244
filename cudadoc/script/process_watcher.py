"""Watches a whole process from the moment it imports torch, and likewise the workers that multiprocessing starts."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

from ..support import faults
from ..support.imports import when_imported
from . import store
from .context_manager import warn_of_limitations
from .job import Process
from .program import is_success

if TYPE_CHECKING:
    from ..capture.watcher import Watcher


class ProcessWatcher:
    """Importing torch any sooner would be too early for the variables that a script sets, such as OMP_NUM_THREADS."""

    current: ClassVar[ProcessWatcher | None] = None

    def __init__(self, process: Process, guard: bool) -> None:
        ProcessWatcher.current = self
        self._process, self.guard = process, guard
        self._watcher: Watcher | None = None
        when_imported("torch", self._start)
        when_imported("multiprocessing.spawn", self._follow_spawns)
        self._conclude_in_workers()

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickling it starts watching the process that does so."""
        return ProcessWatcher, (self._process, self.guard)

    def conclude(self, raised: BaseException | None, variables: Mapping[str, object]) -> bool:
        """Reports a GPU failure, and returns whether there was one."""
        if self._watcher is None:
            return False
        from .inspection import conclude

        return conclude(self._watcher, self._process, raised, variables) is not None

    def _start(self, torch: ModuleType) -> None:
        try:
            from ..capture.watcher import Watcher
            from ..explain.samples import tracking
            from . import inspection  # noqa: F401  # now, as the script may yet change sys.path

            self._watcher = Watcher(self._process.key, guard=self.guard)
            tracking.install(self._watcher)
            warn_of_limitations(self._watcher)
        except Exception as problem:
            faults.record("starting", problem)
            store.write(f"cudadoc is not watching: {type(problem).__name__}: {problem}", sys.stderr)

    def _follow_spawns(self, spawn: ModuleType) -> None:
        original = spawn.get_preparation_data  # a new interpreter unpickles this before anything of the script's
        vars(spawn)["get_preparation_data"] = lambda name: original(name) | {"cudadoc": self}

    def _conclude_in_workers(self) -> None:
        original = BaseProcess._bootstrap  # type: ignore[attr-defined]

        def bootstrap(worker: BaseProcess, *args: Any, **kwargs: Any) -> Any:
            vars(worker)["run"] = functools.partial(self._run_worker, worker.run)
            return original(worker, *args, **kwargs)

        BaseProcess._bootstrap = bootstrap  # type: ignore[attr-defined]

    def _run_worker(self, run: Callable[[], None]) -> None:
        """Reports while the exception still holds the model: freeing a DistributedDataParallel would abort."""
        try:
            run()
        except BaseException as raised:
            if self._conclude_worker(raised) and is_success(raised):
                raise SystemExit(1) from None
            raise
        if self._conclude_worker(None):
            raise SystemExit(1)

    def _conclude_worker(self, raised: BaseException | None) -> bool:
        if not (self._watcher and sys.modules["torch"].cuda.is_initialized()):  # a DataLoader's worker, for one
            return False
        failed = self.conclude(raised, vars(sys.modules["__main__"]))
        self._watcher.close(exiting=True)  # a forked worker runs no atexit function
        return failed
