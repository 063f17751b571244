"""Tells a dead CUDA context from an ordinary error."""

import contextlib
import re
from collections.abc import Iterator

import torch

from ..support import faults, torch_internals
from . import runtime
from .errors import STOPPED

# The errors after which CUDA refuses all work. Other CUDA errors carry a hint with the words "device-side assertions".
_FATAL = re.compile(
    "device-side assert triggered|illegal memory access|unspecified launch failure|misaligned address"
    "|illegal instruction|launch timed out|uncorrectable ECC|hardware stack error|invalid program counter"
)


def is_fatal(error: BaseException) -> bool:
    """Says whether CUDA refuses all work after this error."""
    if not isinstance(error, RuntimeError):
        return False
    text = str(error)
    return STOPPED not in text and bool(_FATAL.search(text))


def log_failure_to_check(what: str, problem: Exception) -> None:
    """Logs why a call went unchecked. A dead or full GPU is no fault of cudadoc's, and the call reports that itself."""
    is_expected = is_fatal(problem) or isinstance(problem, torch.OutOfMemoryError)
    (faults.note if is_expected else faults.record)(f"checking {what}", problem)


def used_devices() -> list[int]:
    """Lists the devices that this process has touched. Asking any other would create a context on it."""
    if not torch.cuda.is_initialized():
        return []
    is_used = torch_internals.has_cuda_context
    if not is_used:
        return [torch.cuda.current_device()]
    return [device for device in range(torch.cuda.device_count()) if is_used(device)]


def has_other_ranks() -> bool:
    """Says whether this process shares a process group with others."""
    group = torch.distributed.group.WORLD if torch.distributed.is_available() else None
    return group is not None and group.size() > 1


def failure() -> Exception | None:
    """Waits for the GPU, and returns the error that has killed the context, if any has."""
    for attempts_left in (1, 0):  # a harmless error that some earlier call left behind is reported only once
        try:
            devices = used_devices()
            if any(map(runtime.is_capturing, devices)):  # waiting would spoil the capture
                return None
            for device in devices:
                torch.cuda.synchronize(device)
            return None
        except RuntimeError as error:
            if is_fatal(error) or (not attempts_left and "capture" not in str(error) and "memory" not in str(error)):
                return error.with_traceback(None)
    return None


@contextlib.contextmanager
def sync_debug_mode_off() -> Iterator[None]:
    """Hides cudadoc's waits from sync debug mode: they are not the ones that the user is looking for."""
    with contextlib.ExitStack() as stack:
        if torch.cuda.is_initialized() and (mode := torch.cuda.get_sync_debug_mode()):
            stack.callback(torch.cuda.set_sync_debug_mode, mode)
            torch.cuda.set_sync_debug_mode(0)
        yield
