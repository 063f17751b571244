"""What a stopped call raises."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from . import tracebacks

if TYPE_CHECKING:
    _CudaError = RuntimeError
else:
    _CudaError = getattr(torch, "AcceleratorError", RuntimeError)  # from torch 2.8

# DataParallel and TorchScript rebuild an exception from its text, so these words are what marks a stop.
STOPPED = "cudadoc stopped the call"

on_created: list[Callable[[BaseException], None]] = []  # they run before the error unwinds anything, and must not raise


class _Stop(Exception):
    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        for listener in on_created:
            listener(self)

    def _render_traceback_(self) -> list[str]:
        """IPython calls this to draw the traceback."""
        return tracebacks.render(self)


class BadValueError(_Stop, IndexError, RuntimeError):
    """The guard stopped a call. PyTorch raises either base class for bad values, and programs catch either."""

    __module__ = "cudadoc"


class StoppedCallError(_Stop, _CudaError):
    """Protection stopped a call that would have killed the GPU.

    It is the error that torch would have raised, so the same handlers catch it. It is no IndexError, which would
    quietly end a `for` loop over a dataset.
    """

    __module__ = "cudadoc"
    error_code = 710  # cudaErrorAssert


def stopped_call(problem: str) -> StoppedCallError:
    return StoppedCallError(f'{problem}. {STOPPED} before it could end in "CUDA error: device-side assert triggered".')


def is_stop(error: BaseException) -> bool:
    return isinstance(error, _Stop)
