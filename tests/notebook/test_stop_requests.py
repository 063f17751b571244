"""Listening for the Stop button leaves the kernel as it was."""

from functools import partial
from types import SimpleNamespace

from cudadoc.notebook.stop_requests import CONTROL_MESSAGE, listening


def test_listening_gives_the_queue_of_ipykernel_7_back():
    receivers, scheduled = [], []
    loop = SimpleNamespace(add_callback=lambda *call, **options: scheduled.append(partial(*call, **options)))
    stream = SimpleNamespace(io_loop=loop, on_recv=lambda receiver, copy: receivers.append(receiver))
    kernel = SimpleNamespace(
        control_handlers={}, shell_channel_thread=True, shell_stream=stream, shell_channel_thread_main=print
    )

    def is_listening():
        while scheduled:
            scheduled.pop(0)()
        return receivers[-1] is not kernel.shell_channel_thread_main

    with listening(kernel, bool, print):
        assert is_listening() and CONTROL_MESSAGE in kernel.control_handlers
    assert not is_listening() and not kernel.control_handlers
