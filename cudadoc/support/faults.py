"""The one channel for cudadoc's own faults. None may stop the user's code, and none may go unrecorded.

A fault is kept as text, since a traceback's frames would keep GPU tensors alive.
"""

import builtins
import collections
import contextlib
import logging
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

_MAX_TEXT = 3000
_GROUPS: Any = getattr(builtins, "BaseExceptionGroup", ())  # from Python 3.11
_logger = logging.getLogger("cudadoc")
_logger.addHandler(logging.NullHandler())
_recent: collections.deque[str] = collections.deque(maxlen=5)
forward: Callable[[str], None] | None = None  # in the replay's process, hands each fault to the kernel


@contextlib.contextmanager
def optional(part: str) -> Iterator[None]:
    """Runs work that the rest can do without. An exception in it is recorded as a fault of cudadoc's."""
    try:
        yield
    except Exception as error:
        record(part, error)


@contextlib.contextmanager
def may_fail(part: str) -> Iterator[None]:
    """Runs a call into the user's or a library's code. An exception there is no fault, and is only logged at DEBUG."""
    try:
        yield
    except Exception as error:
        note(part, error)


def record(part: str, error: BaseException) -> None:
    """Records a fault. `part` names the work that failed, such as "the picture"."""
    add(_describe(part, error))


def note(part: str, error: BaseException) -> None:
    """Logs an exception that is no fault of cudadoc's."""
    if _logger.isEnabledFor(logging.DEBUG):
        _logger.debug("%s", _describe(part, error))


def add(fault: str) -> None:
    """Records a fault that is text already, as those from the replay's process are."""
    if forward:
        forward(fault)
        return
    if fault in _recent:  # one in a training loop comes at every step
        _recent.remove(fault)
    else:
        _logger.error("cudadoc met a fault of its own in %s", fault)
    _recent.append(fault)
    if os.environ.get("CUDADOC_DEBUG") == "1":
        path = os.environ.get("CUDADOC_DEBUG_LOG")  # through which a fault in any process fails a test
        log = open(path, "a", encoding="utf-8", errors="backslashreplace") if path else None  # noqa: SIM115
        with log or contextlib.nullcontext():
            print(f"cudadoc met a fault of its own in {fault}", file=log or sys.stderr)


def recent() -> list[str]:
    """Returns the last few faults, oldest first. Each is a line that sums it up, then its traceback."""
    return list(_recent)


def chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yields an exception, then those that it groups, was raised from, was raised while handling, or holds."""
    seen: set[int] = set()
    pending: list[Any] = [error]
    while pending:
        if issubclass(type(each := pending.pop(0)), BaseException) and id(each) not in seen:
            seen.add(id(each))
            yield each
            grouped = each.exceptions if isinstance(each, _GROUPS) else ()
            pending += [*grouped, each.__cause__, each.__context__, *each.args, *vars(each).values()]


def weak(error: BaseException) -> Callable[[], BaseException | None]:
    """Refers to an error weakly. A built-in one allows no such reference, and is found while it is the last shown."""
    if type(error).__weakrefoffset__:
        return weakref.ref(error)
    identity = id(error), repr(error)
    return lambda: last if (id(last := getattr(sys, "last_value", None)), repr(last)) == identity else None


def summary(error: BaseException) -> str:
    """Returns an error's type and the first line of its text, without a full stop."""
    text = str(error).strip().partition("\n")[0][:300]
    return f"{type(error).__name__}: {text}".rstrip(":. ")


def _describe(part: str, error: BaseException) -> str:
    heading = traceback.format_exception_only(error)[0].partition("\n")[0][:300]  # it survives a broken __str__
    return f"{part}: {heading}\n{''.join(traceback.format_exception(error))[-_MAX_TEXT:]}".rstrip()
