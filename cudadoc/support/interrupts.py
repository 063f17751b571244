"""Holds Ctrl-C back during steps that must not be cut in two, such as a fork or storing a report."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType


class Deferral:
    """Notes interrupts, and lets them reach only the work that is given to `attempt`."""

    def __init__(self) -> None:
        self.interrupted = False
        self._is_open = False

    def attempt(self, work: Callable[[], object]) -> bool:
        """Runs work that an interrupt may end, and returns whether it reached its end."""
        try:
            self._is_open = True
            work()
            self._is_open = False
        except KeyboardInterrupt:
            self.interrupted = True
            return False
        finally:
            self._is_open = False
        return True

    def raise_if_interrupted(self) -> None:
        """Raises KeyboardInterrupt if one arrived. Around a cell that uses `await`, delivering it has no effect."""
        if self.interrupted:
            raise KeyboardInterrupt

    def receive(self, number: int, frame: FrameType | None) -> None:
        self.interrupted = True
        if self._is_open:
            raise KeyboardInterrupt


@contextlib.contextmanager
def deferred() -> Iterator[Deferral]:
    """Delivers an interrupt that arrives during the block only once the block has ended."""
    deferral, handler = Deferral(), signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield deferral  # Python raises no KeyboardInterrupt here
        return
    signal.signal(signal.SIGINT, deferral.receive)
    try:
        yield deferral
    finally:
        signal.signal(signal.SIGINT, handler)
        if deferral.interrupted:
            handler(signal.SIGINT, None)
