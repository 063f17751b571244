"""Replaces the parts of torch that reach for the GPU by other ways than a tensor call, such as `torch.cuda`.

`nn.DataParallel` still cuts a batch into a piece for each GPU, since some failures come from that cut. The pieces then
go through the one model in turn.
"""

import collections
import contextlib
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import scatter_gather
from torch.utils.data.dataloader import _BaseDataLoaderIter
from wrapt import when_imported

from . import marks
from .redirect import generator

_DO_NOTHING = """_lazy_init empty_cache init ipc_collect reset_accumulated_memory_stats reset_max_memory_allocated
reset_max_memory_cached reset_peak_memory_stats seed seed_all set_per_process_memory_fraction set_stream
set_sync_debug_mode synchronize"""
_GIVE_ZERO = """max_memory_allocated max_memory_cached max_memory_reserved memory_allocated memory_cached
memory_reserved memory_usage utilization"""
_TENSOR_TYPES = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")

first_device: torch.device | None = None  # its piece goes first. On GPUs they run at once, so any may fail first
running_device: torch.device | None = None  # the one whose piece is in the model


def _constant(value: object) -> Callable[..., Any]:
    return lambda *_, **__: value


class _Idle(contextlib.nullcontext[Any]):
    """A stream, an event or a device context. Everything has already finished."""

    cuda_stream = 0
    record = synchronize = wait = wait_event = wait_stream = _constant(None)
    query, is_capturing, elapsed_time = _constant(True), _constant(False), _constant(1.0)

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__(self)
        self.device = marks.gpu_named("cuda")

    def record_event(self, event: Any = None) -> Any:
        return event or _Idle()


def answer_for(gpus: list[dict[str, Any]]) -> None:
    """Makes `torch.cuda` and `torch.accelerator` answer as if these GPUs were there."""
    first = types.SimpleNamespace(**gpus[0])
    constants = {
        **dict.fromkeys(_DO_NOTHING.split()),
        **dict.fromkeys(_GIVE_ZERO.split(), 0),
        **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), True),
        **dict.fromkeys(("mem_get_info", "get_memory_info"), (first.total_memory, first.total_memory)),
        "is_current_stream_capturing": False,
        "device_count": len(gpus),
        "get_device_name": first.name,
        "get_device_capability": (first.major, first.minor),
        "get_device_properties": first,
        "memory_stats": collections.defaultdict(int),
        "memory_summary": "",
        "current_accelerator": torch.device("cuda"),
    }
    replacements = {
        **{name: _constant(value) for name, value in constants.items()},
        **dict.fromkeys(("Stream", "Event", "stream", "device", "device_of", "device_index"), _Idle),
        **dict.fromkeys(("current_stream", "default_stream"), _Idle),
        **dict.fromkeys(("current_device", "current_device_index", "current_device_idx"), lambda: marks.current),
        **dict.fromkeys(("set_device", "set_device_index", "set_device_idx"), _set_device),
        **dict.fromkeys(("manual_seed", "manual_seed_all"), lambda seed: generator.manual_seed(int(seed))),
        "initial_seed": generator.initial_seed,
        "get_rng_state": lambda *_, **__: generator.get_state(),
        "get_rng_state_all": lambda: [generator.get_state()],
        "set_rng_state": _set_state,
        "set_rng_state_all": lambda states: _set_state(states[0]),
        "default_generators": (generator,) * len(gpus),
        "_initialized": True,
        **{f"{name}Tensor": _tensor_type(f"{name}Tensor") for name in _TENSOR_TYPES},
    }
    for module in (torch.cuda, torch.cuda.random, torch.cuda.memory, torch.accelerator):
        vars(module).update({name: value for name, value in replacements.items() if hasattr(module, name)})
    vars(torch.cuda.nvtx).update(dict.fromkeys(("range_push", "range_pop", "mark"), _constant(0)))
    # A cell may insist on an attention kernel that only a GPU has, so the plain one stays enabled.
    vars(torch._C).update(dict.fromkeys(("_cuda_clearCublasWorkspaces", "_set_sdp_use_math"), _constant(None)))
    real = torch.Generator  # which serves for any device
    any_device = _fake_class("torch.Generator", lambda device=None: real(), lambda value: isinstance(value, real))
    vars(torch).update(Generator=any_device, set_default_tensor_type=_set_default_tensor_type)


def _set_device(device: Any) -> None:
    if named := marks.gpu_named(device):
        marks.current = max(0, named.index)


def _set_state(state: Tensor, *_: Any, **__: Any) -> None:
    with contextlib.suppress(RuntimeError):  # one that a real GPU saved does not fit
        generator.set_state(state)


def _tensor_type(name: str) -> type:
    """Returns the stand-in for torch.cuda.LongTensor or one of its kin."""
    on_cpu = getattr(torch, name)
    return _fake_class(
        f"torch.cuda.{name}",
        lambda *args, device=None: on_cpu(*args).cuda(device),
        lambda value: isinstance(value, on_cpu) and value.is_cuda,
        dtype=on_cpu.dtype,
        is_cuda=True,
    )


def _fake_class(path: str, make: Callable[..., Any], is_instance: Callable[[Any], bool], **attributes: Any) -> type:
    """Returns a class whose instances are really those of another."""
    module, _, name = path.rpartition(".")
    meta = type("FakeClass", (type,), {"__call__": staticmethod(make), "__instancecheck__": staticmethod(is_instance)})
    return meta(name, (), {"__module__": module, **attributes})  # type: ignore[no-any-return]


def _set_default_tensor_type(tensor_type: Any) -> None:
    device, dtype = marks.device_and_dtype(tensor_type)
    torch.set_default_dtype(dtype)
    torch.set_default_device(device)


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


def keep_off_the_gpu() -> None:
    """Replaces pinning, cuDNN's weights, the devices of saved tensors, and DataParallel."""
    _BaseDataLoaderIter._pin_memory = property(lambda _: False, lambda *_: None)  # type: ignore[assignment]
    torch.nn.RNNBase.flatten_parameters = lambda _: None  # type: ignore[method-assign, assignment]  # for cuDNN
    torch.UntypedStorage.cuda = _storage_on_gpu  # type: ignore[method-assign, assignment]
    torch.serialization.register_package(0, _saved_location, _loaded_storage)
    when_imported("torch.utils.checkpoint")(_compare_no_devices)
    vars(scatter_gather).update(Scatter=_Scatter, Gather=_Gather)
    torch.nn.DataParallel.replicate = lambda _, module, devices: [module] * len(devices)  # type: ignore[assignment]
    torch.nn.DataParallel.parallel_apply = _in_turn  # type: ignore[assignment]
    # Its hook runs inside a torch call, where nothing is redirected, so it has to ignore `pin_memory`.
    save_on_cpu: Any = torch.autograd.graph.save_on_cpu
    initialise = save_on_cpu.__init__
    save_on_cpu.__init__ = lambda self, *_, **__: initialise(self)


def _compare_no_devices(checkpoint: Any) -> None:
    """Has gradient checkpointing compare only shapes. It sees tensors inside a torch call, before their marks."""
    checkpoint._allowed_determinism_checks_to_fns["default"] = lambda tensor: {"shape": tensor.shape}


def _storage_on_gpu(storage: Any, device: Any = None, *_: Any, **__: Any) -> Any:
    """Stands in for `storage.cuda()`, which a `map_location` of `torch.load` may call."""
    return marks.mark(storage.clone(), marks.gpu_named(device) or torch.device("cuda", marks.current))


def _saved_location(storage: Any) -> str | None:
    device = getattr(storage, "_cudadoc_device", None)
    return str(device) if device else None


def _loaded_storage(storage: Any, location: str) -> Any:
    device = marks.gpu_named(location) if location.startswith("cuda") else None
    return marks.mark(storage, device) if device else None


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
