"""The tensor methods that ask about a device, or move between devices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import marks

_real_type = Tensor.type


def moved(tensor: Tensor, device: torch.device | None, copy: bool = False, **options: Any) -> Tensor:
    """Moves a tensor, which makes a copy as on a real GPU. None is the CPU."""
    result = tensor.to("cpu", copy=copy or device != marks.device_of(tensor), **options)
    if device:
        marks.mark(marks.holder(result), device)
    return result


def _to(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    wanted, dtype, flags = kwargs.get("device"), kwargs.get("dtype"), []
    for argument in (*args, *(kwargs[name] for name in ("tensor", "other") if name in kwargs)):
        if isinstance(argument, Tensor):
            wanted, dtype = _device(argument), argument.dtype
        elif isinstance(argument, bool):
            flags.append(argument)
        elif isinstance(argument, (str, int, torch.device)):
            wanted = argument
        elif argument is not None:
            dtype = argument
    wanted = _device(tensor) if wanted is None else wanted
    device = marks.gpu_named(wanted)
    if device is None and torch.device(wanted).type != "cpu":
        return tensor.to(wanted, dtype)
    copy = kwargs.get("copy") or flags[1:2] == [True]
    return moved(tensor, device, copy, dtype=dtype, memory_format=kwargs.get("memory_format"))


def _cuda(tensor: Tensor, device: Any = None, *_: Any, **options: Any) -> Tensor:
    wanted = marks.gpu_named("cuda" if device is None else device)
    return moved(tensor, wanted, memory_format=options.get("memory_format"))


def _type(tensor: Tensor, dtype: Any = None, *_: Any, **__: Any) -> Any:
    if dtype is None:
        name = _real_type(tensor)
        return name.replace("torch.", "torch.cuda.") if marks.device_of(tensor) else name
    if isinstance(dtype, torch.dtype):
        return _to(tensor, dtype)
    return _to(tensor, *device_and_dtype(dtype))


def device_and_dtype(tensor_type: Any) -> tuple[str, torch.dtype]:
    """Reads a type such as `torch.cuda.LongTensor`, or its name."""
    name = tensor_type if isinstance(tensor_type, str) else f"{tensor_type.__module__}.{tensor_type.__name__}"
    on_cpu = getattr(torch, name.rpartition(".")[2])
    return "cuda" if ".cuda." in name else "cpu", torch.get_default_dtype() if on_cpu is Tensor else on_cpu.dtype


def _device(tensor: Tensor) -> torch.device:
    return marks.device_of(tensor) or tensor.device


HANDLERS: dict[Any, Callable[..., Any]] = {
    Tensor.device.__get__: _device,  # type: ignore[attr-defined]
    Tensor.is_cuda.__get__: lambda tensor: _device(tensor).type == "cuda",  # type: ignore[attr-defined]
    Tensor.is_cpu.__get__: lambda tensor: _device(tensor).type == "cpu",  # type: ignore[attr-defined]
    Tensor.get_device: lambda tensor: device.index if (device := marks.device_of(tensor)) else -1,
    Tensor.to: _to,
    Tensor.type_as: _to,
    Tensor.cuda: _cuda,
    Tensor.cpu: lambda tensor, **options: moved(tensor, None, **options),
    Tensor.type: _type,
    Tensor.pin_memory: lambda tensor, *_, **__: tensor.clone(),
    Tensor.is_pinned: lambda *_, **__: False,
    Tensor.record_stream: lambda *_, **__: None,
}
