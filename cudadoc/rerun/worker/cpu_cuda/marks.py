"""Which device each storage is supposed to be on. Views share their storage, and so its mark."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ....support import torch_internals

_PLAIN = (Tensor, torch.nn.Parameter)

current = 0  # the index that a bare "cuda" means


def holder(tensor: Tensor) -> Any:
    """Returns what carries the mark: the storage, or the tensor itself if it has none."""
    try:
        if type(tensor) in _PLAIN:
            return tensor.untyped_storage()
        with torch_internals.DisableTorchFunction():  # a subclass may refuse, as a lazy module's parameters do
            return tensor.untyped_storage()
    except RuntimeError:
        wrapped = torch_internals.functorch.is_functorch_wrapped_tensor(tensor)  # by vmap or grad
        return holder(torch_internals.functorch.get_unwrapped(tensor)) if wrapped else tensor


def mark(storage: Any, device: torch.device) -> None:
    storage._cudadoc_device = device


def device_of(tensor: Tensor) -> torch.device | None:
    """Returns the GPU that the tensor is supposed to be on, or None for the CPU."""
    device: torch.device | None = getattr(holder(tensor), "_cudadoc_device", None)
    return device


def is_stand_in(tensor: Tensor) -> bool:
    return hasattr(holder(tensor), "_cudadoc_zeros")


def gpu_named(device: Any) -> torch.device | None:
    """Returns the GPU that a `device` argument names, if it names one."""
    if type(device) is int:
        return torch.device("cuda", device)
    if not isinstance(device, (str, torch.device)) or (named := torch.device(device)).type != "cuda":
        return None
    return torch.device("cuda", current if named.index is None else named.index)
