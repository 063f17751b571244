"""A replay that ends must not take the Stop button from the one that follows it."""

from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

from cudadoc.notebook.stop_requests import CONTROL_MESSAGE, listening


def test_the_next_listener_outlasts_the_end_of_the_last():
    kernel, stopped = SimpleNamespace(control_handlers={}), []
    with ExitStack() as first:
        first.enter_context(listening(kernel, bool, lambda: stopped.append("first")))
        with listening(kernel, bool, lambda: stopped.append("second")):
            first.close()
            kernel.control_handlers[CONTROL_MESSAGE]()
    assert (stopped, kernel.control_handlers) == (["second"], {})


def test_the_next_listener_keeps_the_queue_of_ipykernel_7():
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

    with ExitStack() as first:
        first.enter_context(listening(kernel, bool, print))
        with listening(kernel, bool, print):
            first.close()
            assert is_listening()
    assert not is_listening()
