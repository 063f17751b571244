"""`nn.DataParallel` cuts a batch into one piece for each GPU. Some failures come from that cut, so it is made here too.

The pieces then go through the one model in turn.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import scatter_gather

from . import marks

first_device: torch.device | None = None  # its piece goes first. On GPUs they run at once, so any may fail first
running_device: torch.device | None = None  # the one whose piece is in the model


def install() -> None:
    vars(scatter_gather).update(Scatter=_Scatter, Gather=_Gather)
    torch.nn.DataParallel.replicate = lambda _, module, devices: [module] * len(devices)  # type: ignore[assignment]
    torch.nn.DataParallel.parallel_apply = _in_turn  # type: ignore[assignment]


class _Scatter:
    @staticmethod
    def apply(devices: Sequence[Any], _sizes: None, dim: int, tensor: Tensor) -> tuple[Tensor, ...]:
        """All the pieces go to the first device, where the model is."""
        return tensor.to(marks.gpu_named(devices[0])).chunk(len(devices), dim)


class _Gather:
    @staticmethod
    def apply(device: Any, dim: int, *tensors: Tensor) -> Tensor:
        return torch.cat([each if each.dim() else each[None] for each in tensors], dim).to(device)


def _in_turn(
    parallel: torch.nn.DataParallel[Any], modules: Sequence[Any], inputs: Sequence[Any], keywords: Sequence[Any] | None
) -> list[Any]:
    global running_device
    devices = [marks.gpu_named(device) for device in parallel.device_ids]
    results: list[Any] = [None] * len(modules)
    try:
        for number in sorted(range(len(modules)), key=lambda number: devices[number] != first_device):
            running_device, args = devices[number], inputs[number]
            args = args if isinstance(args, (list, tuple)) else [args]
            results[number] = modules[number](*args, **(keywords[number] if keywords else {}))
    finally:
        running_device = None
    return results
