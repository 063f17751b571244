"""The conditions under which a snapshot is taken, so that the user's program neither sees it nor disturbs it."""

import contextlib
import gc
import sys
import threading
import traceback
from collections.abc import Iterator

import torch

from ..capture import context
from ..support import torch_internals

# Threads that run nothing else only serve the kernel, or wait.
_HOUSEKEEPING = {"IPython", "asyncio", "concurrent", "cudadoc", "debugpy", "ipykernel", "multiprocessing", "queue"}
_HOUSEKEEPING |= {"selectors", "threading", "time", "tornado", "tqdm", "zmq", "decorator", "traitlets", "contextlib"}
_HOUSEKEEPING |= {"portpicker", "google", "nest_asyncio", "nest_asyncio2", "socket", "socketserver", "runpy"}


@contextlib.contextmanager
def unnoticed(uses_gpu: bool = True) -> Iterator[None]:
    """Sets aside the modes that a cell may have left on, and the collector, which would only walk cudadoc's tables."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch_internals.DisableTorchFunction())
        stack.enter_context(torch_internals.DisableTorchDispatch())
        stack.enter_context(torch.inference_mode(False))
        if uses_gpu:
            stack.enter_context(context.sync_debug_mode_off())
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        yield


def threads_at_work() -> bool:
    """Says whether another thread may change variables at any moment."""
    own = threading.get_ident(), threading.main_thread().ident
    tops = [frame for thread, frame in sys._current_frames().items() if thread not in own]
    packages = {
        str(frame.f_globals.get("__name__")).partition(".")[0] for top in tops for frame, _ in traceback.walk_stack(top)
    }
    return any(package not in _HOUSEKEEPING and "pydev" not in package for package in packages)
