"""Queries of the CUDA runtime that release the GIL, which PyTorch's own do not.

A failed kernel prints a line for each of its threads, inside whichever call first notices. ipykernel drains that
text from a pipe in a Python thread, so a call that held the GIL while the pipe filled would hang the kernel for good.
"""

import contextlib
import ctypes
import functools
import sys
from ctypes import c_void_p

import torch

from ..support import torch_internals

if sys.platform == "linux":
    import fcntl

_NOT_READY = 600
_RELAXED = 2  # cudaStreamCaptureModeRelaxed
_PIPE_BYTES = 2**20  # the most that Linux grants without privileges

raw_stream = torch_internals.current_raw_stream or (lambda device: torch.cuda.current_stream(device).cuda_stream)


@functools.cache
def library() -> "ctypes.CDLL | None":
    """Returns the runtime's functions, where PyTorch has made them global. It does not on Windows or ROCm."""
    try:
        process = ctypes.CDLL(None)
    except (OSError, TypeError):
        return None
    if not torch.version.cuda or not hasattr(process, "cudaMemcpyAsync"):
        return None
    process.cudaMemcpyAsync.argtypes = c_void_p, c_void_p, ctypes.c_size_t, ctypes.c_int, c_void_p
    return process


def is_capturing(device: int) -> bool:
    """Says whether the device's current stream is in a graph capture, which a wait spoils and a copy would join."""
    stream = raw_stream(device)
    if not stream:  # the default stream cannot be captured
        return False
    if runtime := library():
        status = ctypes.c_int()
        if not runtime.cudaStreamIsCapturing(c_void_p(stream), ctypes.byref(status)):
            return bool(status.value)
        runtime.cudaGetLastError()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def is_idle(device: int) -> bool:
    """Says whether the device's current stream has finished its work. Raises if the context is dead."""
    with torch.cuda.device(device):
        answer = _query("cudaStreamQuery", raw_stream(device))
        return torch.cuda.current_stream().query() if answer is None else answer


def has_passed(event: torch.cuda.Event) -> bool:
    answer = _query("cudaEventQuery", event.cuda_event)
    return event.query() if answer is None else answer


def enlarge_stderr_pipe() -> None:
    """Enlarges stderr's pipe to hold some thousands of assertion lines, for the calls that still hold the GIL."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # it is no pipe, or the user's pipes have reached their limit
            if fcntl.fcntl(2, fcntl.F_GETPIPE_SZ) < _PIPE_BYTES:
                fcntl.fcntl(2, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


def _query(function: str, handle: int) -> bool | None:
    """Says whether a stream or event is done. None means to ask PyTorch, which may raise an error already printed."""
    runtime = library()
    if runtime is None:
        return None
    mode = ctypes.c_int(_RELAXED)  # or the query would spoil a capture in another thread
    runtime.cudaThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    try:
        code = getattr(runtime, function)(c_void_p(handle))
    finally:
        runtime.cudaThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    if code:
        runtime.cudaGetLastError()  # or the user's next operator would report it
    return {0: True, _NOT_READY: False}.get(code)
