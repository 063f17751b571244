"""Queues a copy from the GPU to the ring."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

import torch
from torch import Tensor

from ..support import torch_internals
from . import runtime

_DEVICE_TO_HOST = 2


def sender(ring: Tensor) -> Callable[[Tensor, int, int, int, int], None]:
    """A function of a tensor, how many bytes to copy from its start, where to, and its device and raw stream.

    It makes the same call as `Tensor.copy_`, in a third of the time, where PyTorch has made the CUDA runtime's
    functions global. It does not on Windows or ROCm.
    """

    def through_torch(part: Tensor, size: int, offset: int, device: int, stream: int) -> None:
        with torch.inference_mode():
            flat = part.as_strided((size // part.itemsize,), (1,))
            ring[offset : offset + size].view(part.dtype).copy_(flat, non_blocking=True)

    cuda = runtime.library()
    if cuda is None:
        return through_torch
    copy, base, current_device = (
        cuda.cudaMemcpyAsync,
        ring.data_ptr(),
        torch_internals.current_device or torch.cuda.current_device,
    )
    copy.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p]

    def directly(part: Tensor, size: int, offset: int, device: int, stream: int) -> None:
        if device == current_device():  # the default stream is the current device's
            if not copy(base + offset, part.data_ptr(), size, _DEVICE_TO_HOST, stream):
                return
            cuda.cudaGetLastError()  # or the user's next operator would report it
        through_torch(part, size, offset, device, stream)

    return directly
