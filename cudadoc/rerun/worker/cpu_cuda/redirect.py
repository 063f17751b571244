"""Sees every torch call, sends those meant for the GPU to the CPU, and marks their results."""

import functools
import re
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext, _device_constructors

from . import marks, precision

_NO_TENSOR_RESULT = """__bool__ __float__ __hash__ __index__ __int__ __len__ __set__ _parse_to _set_grad_enabled dim
dtype grad_fn is_complex is_contiguous is_floating_point is_leaf is_meta is_nested is_sparse item layout ndim numel
requires_grad shape size stride tolist _record_function_enter_new _record_function_exit._RecordFunction"""
_UNCHANGED = frozenset(_NO_TENSOR_RESULT.split())
_MAY_SHARE = ("as_tensor", "asarray")
_GIVE_LENGTHS = ("_pack_padded_sequence", "_pad_packed_sequence")
_DRAWING = re.compile(
    "rand|dropout|normal_?$|uniform|bernoulli|multinomial|poisson$|exponential_|geometric_|cauchy_|_standard_gamma"
    "|dirichlet|binomial|rrelu|gumbel|attention|lstm|gru|rnn_|fractional"
)


class _CallState(threading.local):
    device: torch.device | None = None  # of the torch function that this thread is inside


_call = _CallState()
_handlers: dict[Any, Callable[..., Any]] = {}
generator = torch.Generator()  # for the GPU's draws. Taken from the CPU's, they would change the next shuffle
drew = False  # from that generator
ran_backward = False


class Redirect(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handler = _handlers.get(func) or _handlers.setdefault(func, _handler_for(func))
        return handler(*args, **kwargs) if kwargs else handler(*args)


def device_of_call(tensors: Iterable[Tensor]) -> torch.device | None:
    """Returns the GPU that the running operator is meant for. Tensors made inside a torch function have no mark."""
    return _call.device or next(filter(None, map(marks.device_of, tensors)), None)


def _handler_for(function: Any) -> Callable[..., Any]:
    """Returns what to call in place of a torch function."""
    name = getattr(function, "__name__", "")
    if name == "__get__":
        name = getattr(function.__self__, "__name__", "")
    if name in _UNCHANGED or (name.startswith("_foreach_") and name.endswith("_")):  # those make no new storage
        return function  # type: ignore[no-any-return]
    if function in marks.HANDLERS:
        return marks.HANDLERS[function]
    if name in _GIVE_LENGTHS:
        return functools.partial(_with_lengths, function)
    on_gpu = function
    if policy := precision.POLICIES.get(name.strip("_") if name.startswith("__") else name):
        on_gpu = functools.partial(policy, name.strip("_"), on_gpu)
    if _DRAWING.search(name):
        on_gpu = functools.partial(_with_gpu_generator, on_gpu)
    return functools.partial(_redirect, function, on_gpu, name in _MAY_SHARE)


def _redirect(function: Any, on_gpu: Any, may_share: bool, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `on_gpu` and marks its results if the call is meant for a GPU, and otherwise calls `function`."""
    on_host: list[Any] = []
    device = _inputs(args, on_host)
    if kwargs:
        device = _inputs(kwargs.values(), on_host) or device
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        if (wanted := kwargs.get("device")) is not None:
            wanted = marks.gpu_named(wanted)
            kwargs["device"] = "cpu" if wanted else kwargs["device"]
            if may_share and wanted != device:
                return marks.moved(function(*args, **kwargs), wanted, copy=True)
            device = wanted
    if device is None:
        return function(*args, **kwargs)
    outer, _call.device = _call.device, device
    try:
        result = on_gpu(*args, **kwargs)
    except RuntimeError as error:
        result = precision.without_cpu_kernel(error, function, *args, **kwargs)
    finally:
        _call.device = outer
    _mark(result, device, on_host)
    return result


def _with_gpu_generator(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a torch function with `generator` in place of the CPU's."""
    global drew
    default = torch.default_generator
    cpu, before = default.get_state(), generator.get_state()
    default.set_state(before)
    try:
        return function(*args, **kwargs)
    finally:
        generator.set_state(after := default.get_state())
        default.set_state(cpu)
        drew = drew or not torch.equal(before, after)


def _with_lengths(function: Any, sequences: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """Packs or pads sequences. Their lengths are on the CPU, wherever the sequences are."""
    result, lengths = function(sequences, *args, **kwargs)
    if device := marks.device_of(sequences):
        marks.mark(marks.holder(result), device)
    return result, lengths


def _inputs(values: Iterable[Any], on_host: list[Any]) -> torch.device | None:
    """Returns the GPU among these arguments. The storages of the others are added to `on_host`."""
    device = None
    for value in values:
        if isinstance(value, Tensor):
            holder = marks.holder(value)
            if found := getattr(holder, "_cudadoc_device", None):
                device = device or found
            else:
                on_host.append(holder)
        elif type(value) in (list, tuple) and value and (len(value) < 16 or isinstance(value[0], Tensor)):
            device = _inputs(value, on_host) or device
    return device


def _mark(result: Any, device: torch.device, on_host: list[Any]) -> None:
    if isinstance(result, Tensor):
        holder = marks.holder(result)
        if not (on_host and any(holder is each for each in on_host)) and not result.is_meta:
            marks.mark(holder, device)
    elif isinstance(result, (list, tuple)):
        for part in result:
            _mark(part, device, on_host)


def install() -> None:
    """Redirects this thread, and where a mode is not in force: backward, threads, a default device, TorchScript."""
    run_backward = torch.autograd._engine_run_backward  # type: ignore[attr-defined]
    bootstrap = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def redirected_backward(*args: Any, **kwargs: Any) -> Any:
        global ran_backward
        ran_backward = True
        with Redirect():
            return run_backward(*args, **kwargs)

    def redirected_thread(thread: threading.Thread) -> None:
        with Redirect():
            bootstrap(thread)

    def with_default_device(context: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _device_constructors() and kwargs.get("device") is None:
            return Redirect().__torch_function__(func, types, args, {**kwargs, "device": context.device})
        return func(*args, **kwargs)

    torch.autograd._engine_run_backward = redirected_backward  # type: ignore[attr-defined]
    threading.Thread._bootstrap_inner = redirected_thread  # type: ignore[attr-defined]
    DeviceContext.__torch_function__ = with_default_device  # type: ignore[method-assign, assignment]
    for name in ("ScriptFunction", "ScriptMethod"):
        if scripted := getattr(torch._C, name, None):  # TorchScript is being removed from torch
            scripted.__call__ = functools.partialmethod(_scripted, scripted.__call__)
    Redirect().__enter__()


def _scripted(function: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
    bound = functools.partial(call, function)
    return _redirect(bound, bound, False, *args, **kwargs)
