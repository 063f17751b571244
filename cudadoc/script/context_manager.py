"""`with cudadoc.watch():`."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING

from ..program.source import frames
from . import crash_recovery, store
from .job import Process
from .program import is_success

if TYPE_CHECKING:
    from ..capture.watcher import Watcher

_reporting: list[int] = []  # the pid of each open block that reports. A fork inherits the list, but not that duty


@contextlib.contextmanager
def watch(guard: bool = False, report_dir: str | os.PathLike[str] | None = None) -> Iterator[None]:
    """Runs a block with the recorder on, or the guard. If the GPU fails, prints a report and saves it.

    The block's exception goes on unchanged. If the failure was swallowed inside the block, or not yet noticed, leaving
    the block raises it. Also works as a decorator.
    """
    from ..capture.watcher import Watcher
    from ..explain.samples import tracking
    from . import inspection

    process = Process.this(report_dir)
    caller = frames.user_frame(sys._getframe())
    with contextlib.ExitStack() as stack:
        watcher = Watcher.active()
        # A notebook's extension, `cudadoc run` or an outer block will report, unless this is one of its workers.
        covered = watcher is not None and (process.pid in _reporting or multiprocessing.parent_process() is None)
        if watcher:
            process.key = watcher.key
            stack.enter_context(_borrowed(watcher, guard))
        else:
            watcher = own = Watcher(process.key, guard=guard)
            stack.callback(lambda: own.close(exiting=inspection.in_a_job()))  # otherwise it waits for the GPU
            tracking.install(own)
            stack.callback(tracking.remove)
            if watcher.recording and not guard:
                stack.enter_context(crash_recovery.helper_standing_by(process))
            warn_of_limitations(watcher)
        if not covered:
            _reporting.append(process.pid)
            stack.callback(_reporting.remove, process.pid)

        def conclude(raised: BaseException | None) -> Exception | None:
            if covered and report_dir is None:
                return None
            failure = inspection.conclude(watcher, process, raised, _variables(caller), quiet=covered)
            return None if covered else failure

        try:
            yield
        except BaseException as raised:
            if (failure := conclude(raised)) and is_success(raised):
                raise failure from None
            raise
        if failure := conclude(None):
            raise failure


def warn_of_limitations(watcher: Watcher) -> None:
    for limitation in watcher.limitations:
        store.write(f"cudadoc: {limitation}", sys.stderr)


@contextlib.contextmanager
def _borrowed(watcher: Watcher, guard: bool) -> Iterator[None]:
    before = watcher.record, watcher.guard
    watcher.switch(record=True, guard=guard or watcher.guard)
    try:
        yield
    finally:
        watcher.switch(*before)


def _variables(frame: FrameType | None) -> dict[str, object]:
    return {**frame.f_globals, **frame.f_locals} if frame else {}
