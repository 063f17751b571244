"""The errors that a stopped call raises, and what their tracebacks show."""

import itertools
from collections.abc import Callable
from types import TracebackType
from typing import Any

import torch

from ..program.source import frames

_CudaError: Any = getattr(torch, "AcceleratorError", RuntimeError)  # from torch 2.8

# DataParallel and TorchScript rebuild an exception from its text, so these words are what marks a stop.
STOPPED = "cudadoc stopped the call"

on_created: list[Callable[[BaseException], None]] = []  # they run before the error unwinds anything, and must not raise


class _StopError(RuntimeError):
    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        for listener in on_created:
            listener(self)

    def _render_traceback_(self) -> list[str]:
        """Returns the lines that IPython shows, without torch's frames. The error keeps those, for `%debug`.

        IPython 8 and later parse each frame's whole file. For torch's, that would hold the report up by half a second.
        """
        from IPython import get_ipython

        shell: Any = get_ipython()
        # Python 3.10 and torch 2.6 each leave a frame of cudadoc's at the end, where `%debug` would open.
        entries = frames.entries_without_own(self.__traceback__)
        from_user = list(itertools.dropwhile(lambda each: not frames.is_users(each.tb_frame), entries)) or entries
        kept = [each for each in from_user if not _is_torchs(each)]
        lines = list(shell.InteractiveTB.structured_traceback(type(self), self, frames.linked(kept), tb_offset=0))
        shell.InteractiveTB.tb = self.__traceback__ = frames.linked(entries)
        if len(lines) > 1 and (skipped := len(from_user) - len(kept)):
            lines.insert(-1, f"    [... skipping {skipped} {'frame' if skipped == 1 else 'frames'} inside torch]\n")
        return lines


class BadValueError(_StopError, IndexError):
    """The guard stopped a call. PyTorch raises IndexError or RuntimeError for bad values, so this is both."""

    __module__ = "cudadoc"


class NonFiniteError(_StopError, FloatingPointError):
    """`%%cudadebug --nan` stopped a step whose loss or gradients hold a NaN or inf."""

    __module__ = "cudadoc"


class StoppedCallError(_StopError, _CudaError):  # type: ignore[misc]
    """Protection stopped a call that would have killed the GPU.

    It is the error that torch would have raised, so the same handlers catch it. It is no IndexError, which would
    quietly end a `for` loop over a dataset.
    """

    __module__ = "cudadoc"
    error_code = 710  # cudaErrorAssert


def stopped_call(problem: str) -> StoppedCallError:
    return StoppedCallError(f'{problem}. {STOPPED} before it could end in "CUDA error: device-side assert triggered".')


def is_stop(error: BaseException) -> bool:
    return isinstance(error, _StopError)


def drop_own_frames(error: BaseException) -> None:
    """Takes cudadoc's frames out of the traceback of an error that was just caught. Follow it with a bare `raise`.

    IPython shows the last frame even if it is marked hidden, so the user's mistake would seem to be cudadoc's.
    """
    catching: Any = error.__traceback__
    error.__traceback__ = frames.linked(frames.entries_without_own(catching.tb_next))
    catching.tb_next = error.__traceback__  # Python 3.10 raises with this entry all the same


def _is_torchs(entry: TracebackType) -> bool:
    package = str(entry.tb_frame.f_globals.get("__name__")).partition(".")[0]
    return package == "torch" and not frames.is_users(entry.tb_frame)
