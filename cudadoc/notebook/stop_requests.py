"""Hears the Stop button while another cell runs. A click would otherwise wait in the queue behind that cell."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from ..support import faults

CONTROL_MESSAGE = "cudadoc_stop_request"


@contextlib.contextmanager
def listening(kernel: Any, is_stop: Callable[[str], bool], on_stop: Callable[[], None]) -> Iterator[None]:
    """Calls `on_stop`, on another thread, as soon as a click on a widget whose id `is_stop` reaches the kernel."""

    def receive(frames: list[Any]) -> Any:
        with faults.may_fail("reading a message"):  # ipykernel reports a bad one itself
            session = kernel.session
            message = session.deserialize(session.feed_identities(frames, copy=False)[1], content=False, copy=False)
            if message["msg_type"] == "comm_msg" and is_stop(session.unpack(message["content"])["comm_id"]):
                on_stop()
        return enqueue(frames)

    with contextlib.ExitStack() as stack:
        with faults.optional("listening for Stop"):
            # ipykernel 6 reads only its control channel during a cell, so the JupyterLab extension also writes there.
            kernel.control_handlers[CONTROL_MESSAGE] = lambda *_: on_stop()
            stack.callback(kernel.control_handlers.pop, CONTROL_MESSAGE, None)
            if getattr(kernel, "shell_channel_thread", None):  # ipykernel 7 queues messages on a thread of its own
                stream, enqueue = kernel.shell_stream, kernel.shell_channel_thread_main
                stream.io_loop.add_callback(stream.on_recv, receive, copy=False)
                stack.callback(stream.io_loop.add_callback, stream.on_recv, enqueue, copy=False)
        yield
