"""`cudadoc.watch()` watches a block of a script. Saved state names it by this module, which must keep its path."""

import contextlib
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator

from ..program.source import frames
from . import crash_recovery
from .store import Process, is_success

_reporting: list[int] = []  # the pid of each open block that reports. A fork inherits the list, but not that duty


@contextlib.contextmanager
def watch(
    guard: bool = False, report_dir: str | os.PathLike[str] | None = None, protect: bool = False
) -> Iterator[None]:
    """Runs a block under the recorder, protection or the guard. If the GPU fails, prints a report and saves it.

    The block's exception goes on unchanged. If the failure was swallowed inside the block, or not yet noticed, leaving
    the block raises it. With `protect`, a stop that ends the block also saves `rescued.pt`. Also works as a decorator.
    """
    from . import inspection

    process, caller = Process.this(report_dir, guard, protect), frames.user_frame(sys._getframe())
    with contextlib.ExitStack() as stack:
        watcher = inspection.Watcher.active()
        # A notebook's extension, `cudadoc run` or an outer block will report, unless this is one of its workers.
        covered = watcher is not None and (process.pid in _reporting or multiprocessing.parent_process() is None)
        if watcher:
            process.key = watcher.key
            stack.callback(watcher.switch, watcher.record, watcher.guard, watcher.protect)
            inspection.switch_on(watcher, process)
        else:
            stack.callback(inspection.stop, watcher := inspection.start(process))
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

        with concluding(conclude):
            yield


@contextlib.contextmanager
def concluding(conclude: Callable[[BaseException | None], BaseException | None]) -> Iterator[None]:
    """Calls `conclude` after a block or a function, and raises the error that it returns, unless the block failed."""
    try:
        yield
    except BaseException as raised:
        if (failure := conclude(raised)) and is_success(raised):
            raise failure from None
        raise
    if failure := conclude(None):
        raise failure
