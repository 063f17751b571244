"""`torch.cuda` and `torch.accelerator`, answering as if the notebook's GPUs were there."""

from __future__ import annotations

import collections
import contextlib
import types
from collections.abc import Callable
from typing import Any

import torch

from . import draws, marks

_DO_NOTHING = """_lazy_init empty_cache init ipc_collect reset_accumulated_memory_stats reset_max_memory_allocated
reset_max_memory_cached reset_peak_memory_stats seed seed_all set_per_process_memory_fraction set_stream
set_sync_debug_mode synchronize"""
_GIVE_ZERO = """max_memory_allocated max_memory_cached max_memory_reserved memory_allocated memory_cached
memory_reserved memory_usage utilization"""
_TENSOR_TYPES = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")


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


def install(gpus: list[dict[str, Any]]) -> None:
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
    generator = draws.generator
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


def _set_state(state: torch.Tensor, *_: Any, **__: Any) -> None:
    with contextlib.suppress(RuntimeError):  # one that a real GPU saved does not fit
        draws.generator.set_state(state)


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
