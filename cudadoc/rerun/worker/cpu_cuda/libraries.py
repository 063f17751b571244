"""The parts of torch that would reach for the GPU by other ways than a tensor call."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ....support.imports import when_imported
from . import marks


def run_compiled_code_eagerly() -> None:
    """Turns `torch.compile` off. Eager code has operators to check, and needs no compiler."""

    def compile_nothing(model: Any = None, **_: Any) -> Any:
        if model is None:
            return compile_nothing
        if isinstance(model, torch.nn.Module):  # the wrapper matters: it prefixes the names in a state_dict
            return _Compiled(model)
        return model

    vars(torch).update(compile=compile_nothing)
    torch.nn.Module.compile = lambda *_, **__: None  # type: ignore[method-assign]
    for optimizer in vars(torch.optim).values():
        if isinstance(optimizer, type):
            _spare_dynamo(optimizer)


def _spare_dynamo(optimizer: type) -> None:
    """Unwraps the methods that import Dynamo only to tell it to keep out. That takes as long as importing torch."""
    for name, method in list(vars(optimizer).items()):
        if wrapped := getattr(method, "__wrapped__", None):
            code = getattr(method, "__code__", None)
            if code and code.co_name == "_use_grad":
                setattr(optimizer, name, _stepping(wrapped))
            elif code and code.co_filename == torch._disable_dynamo.__code__.co_filename:
                setattr(optimizer, name, wrapped)


def _stepping(step: Any) -> Any:
    @functools.wraps(step)
    def stepping(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        with torch.set_grad_enabled(optimizer.defaults.get("differentiable", False)):
            return step(optimizer, *args, **kwargs)

    return stepping


class _Compiled(torch.nn.Module):
    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self._orig_mod = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._orig_mod(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        module = self._modules["_orig_mod"]
        return module if name == "_orig_mod" else getattr(module, name)


def install() -> None:
    _BaseDataLoaderIter._pin_memory = property(lambda _: False, lambda *_: None)  # type: ignore[assignment]
    torch.nn.RNNBase.flatten_parameters = lambda _: None  # type: ignore[method-assign, assignment]  # for cuDNN
    torch.UntypedStorage.cuda = _storage_on_gpu  # type: ignore[method-assign, assignment]
    torch.serialization.register_package(0, _saved_location, _loaded_storage)
    when_imported("torch.utils.checkpoint", _compare_no_devices)
    _save_without_pinning(torch.autograd.graph.save_on_cpu)


def _save_without_pinning(save_on_cpu: Any) -> None:
    """Makes `save_on_cpu` ignore `pin_memory`. Its hook runs inside a torch call, where nothing is redirected."""
    initialise = save_on_cpu.__init__
    save_on_cpu.__init__ = lambda self, *_, **__: initialise(self)


def _compare_no_devices(checkpoint: Any) -> None:
    """Has gradient checkpointing compare only shapes. It sees tensors inside a torch call, before their marks."""
    checkpoint._allowed_determinism_checks_to_fns["default"] = lambda tensor: {"shape": tensor.shape}


def _storage_on_gpu(storage: Any, device: Any = None, *_: Any, **__: Any) -> Any:
    """Stands in for `storage.cuda()`, which a `map_location` of `torch.load` may call."""
    marks.mark(copy := storage.clone(), marks.gpu_named(device) or torch.device("cuda", marks.current))
    return copy


def _saved_location(storage: Any) -> str | None:
    device = getattr(storage, "_cudadoc_device", None)
    return str(device) if device else None


def _loaded_storage(storage: Any, location: str) -> Any:
    if not location.startswith("cuda"):
        return None
    marks.mark(storage, marks.gpu_named(location) or torch.device("cuda", 0))
    return storage
