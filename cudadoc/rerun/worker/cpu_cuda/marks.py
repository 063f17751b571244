"""Which device each storage is supposed to be on, and the tensor methods that ask for that mark or change it.

Views share their storage, and so its mark.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....support import torch_internals

_PLAIN = (Tensor, torch.nn.Parameter)
_real_type = Tensor.type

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


def mark(storage: Any, device: torch.device) -> Any:
    storage._cudadoc_device = device
    return storage


def device_of(tensor: Tensor) -> torch.device | None:
    """Returns the GPU that the tensor is supposed to be on, or None for the CPU."""
    device: torch.device | None = getattr(holder(tensor), "_cudadoc_device", None)
    return device


def gpu_named(device: Any) -> torch.device | None:
    """Returns the GPU that a `device` argument names, if it names one."""
    if type(device) is int:
        return torch.device("cuda", device)
    if not isinstance(device, (str, torch.device)) or (named := torch.device(device)).type != "cuda":
        return None
    return torch.device("cuda", current if named.index is None else named.index)


def moved(tensor: Tensor, device: torch.device | None, copy: bool = False, **options: Any) -> Tensor:
    """Moves a tensor, which makes a copy as on a real GPU. None is the CPU."""
    result = tensor.to("cpu", copy=copy or device != device_of(tensor), **options)
    if device:
        mark(holder(result), device)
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
    device = gpu_named(wanted)
    if device is None and torch.device(wanted).type != "cpu":
        return tensor.to(wanted, dtype)
    copy = kwargs.get("copy") or flags[1:2] == [True]
    return moved(tensor, device, copy, dtype=dtype, memory_format=kwargs.get("memory_format"))


def _cuda(tensor: Tensor, device: Any = None, *_: Any, **options: Any) -> Tensor:
    wanted = gpu_named("cuda" if device is None else device)
    return moved(tensor, wanted, memory_format=options.get("memory_format"))


def _type(tensor: Tensor, dtype: Any = None, *_: Any, **__: Any) -> Any:
    if dtype is None:
        name = _real_type(tensor)
        return name.replace("torch.", "torch.cuda.") if device_of(tensor) else name
    if isinstance(dtype, torch.dtype):
        return _to(tensor, dtype)
    return _to(tensor, *device_and_dtype(dtype))


def device_and_dtype(tensor_type: Any) -> tuple[str, torch.dtype]:
    """Reads a type such as `torch.cuda.LongTensor`, or its name."""
    name = tensor_type if isinstance(tensor_type, str) else f"{tensor_type.__module__}.{tensor_type.__name__}"
    on_cpu = getattr(torch, name.rpartition(".")[2])
    return "cuda" if ".cuda." in name else "cpu", torch.get_default_dtype() if on_cpu is Tensor else on_cpu.dtype


def _device(tensor: Tensor) -> torch.device:
    return device_of(tensor) or tensor.device


HANDLERS: dict[Any, Callable[..., Any]] = {
    Tensor.device.__get__: _device,  # type: ignore[attr-defined]
    Tensor.is_cuda.__get__: lambda tensor: _device(tensor).type == "cuda",  # type: ignore[attr-defined]
    Tensor.is_cpu.__get__: lambda tensor: _device(tensor).type == "cpu",  # type: ignore[attr-defined]
    Tensor.get_device: lambda tensor: device.index if (device := device_of(tensor)) else -1,
    Tensor.to: _to,
    Tensor.type_as: _to,
    Tensor.cuda: _cuda,
    Tensor.cpu: lambda tensor, **options: moved(tensor, None, **options),
    Tensor.type: _type,
    Tensor.pin_memory: lambda tensor, *_, **__: tensor.clone(),
    Tensor.is_pinned: lambda *_, **__: False,
    Tensor.record_stream: lambda *_, **__: None,
}
