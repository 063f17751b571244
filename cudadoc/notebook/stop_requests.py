"""Hears the Stop button while another cell runs. A click would otherwise wait in the queue behind that cell."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from ..support import faults

CONTROL_MESSAGE = "cudadoc_stop_request"


@contextlib.contextmanager
def listening(kernel: Any, is_stop: Callable[[str], bool], on_stop: Callable[[], None]) -> Iterator[None]:
    """Calls `on_stop`, on another thread, as soon as a click on a widget whose id `is_stop` reaches the kernel."""
    with contextlib.ExitStack() as stack:
        with faults.optional("listening for Stop"):
            # ipykernel 6 reads only its control channel during a cell, so the JupyterLab extension also writes there.
            kernel.control_handlers[CONTROL_MESSAGE] = lambda *_: on_stop()
            stack.callback(kernel.control_handlers.pop, CONTROL_MESSAGE, None)
            if getattr(kernel, "shell_channel_thread", None):
                stack.enter_context(_watching_the_queue(kernel, is_stop, on_stop))
        yield


@contextlib.contextmanager
def _watching_the_queue(kernel: Any, is_stop: Callable[[str], bool], on_stop: Callable[[], None]) -> Iterator[None]:
    """Looks at each message as ipykernel 7 queues it, which a thread of its own does."""
    stream, session, enqueue = kernel.shell_stream, kernel.session, kernel.shell_channel_thread_main

    def receive(frames: list[Any]) -> Any:
        with faults.may_fail("reading a message"):  # ipykernel reports a bad one itself
            message = session.deserialize(session.feed_identities(frames, copy=False)[1], content=False, copy=False)
            if message["msg_type"] == "comm_msg" and is_stop(session.unpack(message["content"])["comm_id"]):
                on_stop()
        return enqueue(frames)

    stream.io_loop.add_callback(stream.on_recv, receive, copy=False)
    try:
        yield
    finally:
        stream.io_loop.add_callback(stream.on_recv, enqueue, copy=False)
