"""Runs the user's code in a short-lived fork, where it sees this process's objects and can change none of them.

The child gives up what it shares with its parent, and is then contained as a replay is. It cannot use the GPU.
"""

import contextlib
import gc
import logging
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Generator, Iterable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar

from ..support import children, faults, interrupts, memory, warning_filter
from . import Sandbox, dismiss, handles, install, is_enforced

T = TypeVar("T")
ChildWork = Callable[[Sandbox], Iterable[T]]

AVAILABLE = sys.platform == "linux"
_TICK_SECONDS = 0.05


@dataclass
class Terms:
    """What a child may do, and for how long."""

    deadline: float  # by time.monotonic()
    stop: threading.Event = field(default_factory=threading.Event)
    allow: Collection[str] = ()
    keep: Collection[int] = ()  # descriptors that stay as they are
    copied_bytes: int = memory.MB  # the most that is copied of the files that are open for update
    objection: Callable[[int], str | None] = lambda child: None  # asked often; a sentence ends the child


class CutShort(Exception):
    """The work did not reach its end."""

    def __init__(self, state: Literal["cancelled", "timed_out", "failed"], detail: str | None = None) -> None:
        super().__init__(state, detail)
        self.state, self.detail = state, detail


def can_contain() -> bool:
    """Says whether the user's code can run in a fork that the system contains."""
    return AVAILABLE and is_enforced()


def results(work: Callable[[], Iterable[T]], seconds: float) -> list[T]:
    """Lists what `work` yielded within the time, or before it crashed."""
    found: list[T] = []
    try:
        with contextlib.closing(stream(lambda _: work(), Terms(time.monotonic() + seconds))) as values:
            found.extend(values)
    except CutShort as ending:
        faults.note("a forked child", ending)
    return found


def stream(work: ChildWork[T], terms: Terms) -> Generator[T, None, None]:
    """Yields what `work` yields in a child, or raises CutShort. An exception that escapes `work` counts as a fault.

    However it ends, the child and its scratch folder are gone. The child also ends with the thread that began this.
    """
    cleanup = contextlib.ExitStack()
    try:
        try:
            with interrupts.deferred():
                child, receiver = _start(work, terms, cleanup)
            yield from _values(child, receiver, terms)
        finally:
            with interrupts.deferred():
                cleanup.close()
    finally:
        with interrupts.deferred():
            cleanup.close()  # again, since an interrupt may have come just before the first was deferred


def fork() -> int:
    """Forks without warnings about threads. The child never gets an interrupt, which would make it a second kernel."""
    parent, tokenizers_warn = os.getpid(), "TOKENIZERS_PARALLELISM" not in os.environ
    try:
        # An interrupt inside the handlers of a fork would leave their locks held, such as logging's.
        with interrupts.deferred(), contextlib.ExitStack() as in_parent:
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            in_parent.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            in_parent.enter_context(warning_filter.ignoring(DeprecationWarning))
            if tokenizers_warn:
                os.environ["TOKENIZERS_PARALLELISM"] = "false"
                in_parent.callback(os.environ.pop, "TOKENIZERS_PARALLELISM", None)
            if not (child := os.fork()):
                in_parent.pop_all()
            return child
    except KeyboardInterrupt:
        if os.getpid() != parent:  # it came before the fork, so both processes have it
            os._exit(0)
        raise


def _start(work: ChildWork[T], terms: Terms, cleanup: contextlib.ExitStack) -> tuple[int, Connection]:
    """Starts a child that leads a process group of its own. Returns its pid, and the pipe on which it answers."""
    scratch = Path(tempfile.mkdtemp(prefix="cudadoc-fork"))
    cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
    receiver, sender = Pipe(duplex=False)
    cleanup.enter_context(receiver)
    with sender:
        parent, threads = os.getpid(), set(sys._current_frames())
        try:
            child = fork()
        except OSError as error:
            raise CutShort("failed", f"The kernel could not be forked: {error.strerror}.") from None
        if not child:
            _be_child(work, terms, sender, scratch, parent, threads)
    cleanup.callback(_kill, child)
    return child, receiver


def _values(child: int, receiver: Connection, terms: Terms) -> Generator[Any, None, None]:
    """Yields what the child sends until its work ends. Raises CutShort if it dies or breaks the terms."""
    while True:
        if terms.stop.is_set():
            raise CutShort("cancelled")
        if time.monotonic() > terms.deadline:
            raise CutShort("timed_out")
        if objection := terms.objection(child):
            raise CutShort("failed", objection)
        ending = _ending(child)  # before the pipe is read, so that all that the child sent is read first
        try:
            message = receiver.poll(_TICK_SECONDS) and receiver.recv_bytes()
        except (EOFError, OSError):  # the child is ending
            message = b""
            time.sleep(_TICK_SECONDS)
        kind, value = pickle.loads(message) if message else ("nothing", "")
        if kind == "value":
            yield value
        elif kind == "fault":
            faults.add(value)
        elif kind == "end":
            return
        elif ending:
            raise CutShort("failed", ending)


def _ending(child: int) -> str | None:
    """Says how the child has ended, if it has. It is not reaped, so that no other process can get its pid."""
    try:
        ended = os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:  # the program reaps children itself
        return "Its process ended early."
    if ended is None:
        return None
    return f"Its process {children.how_it_ended(ended.si_status * (1 if ended.si_code == os.CLD_EXITED else -1))}."


def _kill(child: int) -> None:
    dismiss(child)
    for kill in (os.kill, os.killpg):  # it may not have made its group yet
        with contextlib.suppress(ProcessLookupError):
            kill(child, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):
        os.waitpid(child, 0)


def _be_child(
    work: ChildWork[T], terms: Terms, sender: Connection, scratch: Path, parent: int, threads: set[int]
) -> NoReturn:
    def send(kind: str, value: object = None) -> None:
        sender.send_bytes(pickle.dumps((kind, value)))

    try:
        faults.forward = lambda fault: send("fault", fault)
        with faults.optional("a forked child"):
            children.detach_fork()
            children.make_expendable()
            children.end_with(parent)
            handles.detach([sender.fileno(), *terms.keep], scratch, terms.copied_bytes)
            sys.stdout = sys.stderr = open(os.devnull, "w", errors="replace")  # noqa: SIM115
            logging.disable()  # handlers hold the notebook's own streams
            sandbox = install(scratch, terms.allow)
            children.end_after(max(0, terms.deadline - time.monotonic()) + 2)
            handles.take_over_connections(threads)
            handles.take_over_environments(parent, scratch)
            gc.freeze()  # the parent's garbage must not be finalised here, nor its pages copied by a collection
            gc.enable()
            if torch := sys.modules.get("torch"):
                torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
            for value in work(sandbox):
                send("value", value)
            send("end")
    finally:
        os._exit(1)
