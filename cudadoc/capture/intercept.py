"""Registers a Python kernel in front of each operator that has a rule.

The BackendSelect key comes just before the device's own kernel, so it sees calls nested in other operators, made by
autograd, made in other threads and made under inference mode. Operators without a rule cost nothing.

The kernels are registered once and stay for good, since the dispatcher frees a removed kernel even while another
thread is in it. With no interceptor, they pass every call on.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..support import faults, interrupts, torch_internals, warning_filter
from ..support.torch_internals import DisableTorchFunction, DispatchKey, DispatchKeySet, OpOverload
from . import context
from .errors import drop_own_frames
from .rules import Check, Rule, covered_operators

_VMAP = "FuncTorchVmapMode"  # the dispatch key that comes just before the batching rules
OnError = Callable[[Exception], None] | None
_FOR_COMPOSITES = (
    torch_internals.is_dispatch_key_included,
    torch_internals.dispatch_keys_of,
    torch_internals.functorch,
    torch_internals.is_functional_tensor,
)


class Observer(Protocol):
    devices: frozenset[str]  # of "cuda" and "cpu". Meta, sparse and quantized tensors count as neither, and pass by

    def before(self, operator: str, rule: Rule, checks: list[Check]) -> OnError:
        """Sees a call before it runs, and may raise `Stop`. May return a function to call if the operator raises."""


class InterceptedCall(NamedTuple):
    operator: OpOverload
    rule: Rule
    proceed: Callable[..., Any]  # takes the keyset, then the arguments
    keyset: DispatchKeySet
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Stop(BaseException):
    """Carries the exception that an observer wants raised in place of the call. Any other exception is a fault."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class _Thread(threading.local):
    # The fields of the InterceptedCall that is being checked or run. The calls that it makes in turn pass by: one_hot
    # is checked, and not the scatter_ inside it. An empty tuple lets all calls pass by.
    call: tuple[Any, ...] | None = None
    batched: InterceptedCall | None = None  # under `vmap`, before a batching rule has made other calls of it


_thread = _Thread()
_interceptor: "Interceptor | None" = None


def current_call() -> InterceptedCall | None:
    """Returns the call that an observer's `before` is being shown."""
    return InterceptedCall(*_thread.call) if _thread.call else None


def is_checking() -> bool:
    """Says whether this thread is within a checked call, or the checks ahead of a compiled graph."""
    return _thread.call is not None


def current_batched_call() -> InterceptedCall | None:
    """Returns the call under `vmap` that the current call was made for."""
    return _thread.batched


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Lets this thread's calls pass unchecked."""
    outer, _thread.call = _thread.call, ()
    try:
        yield
    finally:
        _thread.call = outer


class Interceptor:
    """Shows calls to an observer, until it is removed or a newer one takes its place."""

    def __init__(self, observer: Observer) -> None:
        global _interceptor
        self.observer = observer
        self.last_problem: str | None = None  # why a call went unchecked
        with interrupts.deferred():
            _register_kernels()
        _interceptor = self

    def remove(self) -> None:
        global _interceptor
        if _interceptor is self:
            _interceptor = None

    def went_unchecked(self, name: str, problem: Exception) -> None:
        context.log_failure_to_check(name, problem)
        if not context.is_fatal(problem):
            self.last_problem = f"{name}: {faults.summary(problem)}"


@functools.cache
def _register_kernels() -> torch.library.Library:
    """Registers every kernel, once. Returns the library, so that the cache keeps it alive."""
    library = torch.library.Library("aten", "IMPL")
    with warning_filter.ignoring():
        for operator, rule in covered_operators():
            for key, kernel in _kernels_of(operator, rule):
                library.impl(operator, uncompiled(kernel), key, with_keyset=True)
    return library


def _kernels_of(operator: OpOverload, rule: Rule) -> Iterator[tuple[str, Callable[..., Any]]]:
    """Yields the operator's kernels, each with its dispatch key."""
    redispatch = torch_internals.redispatcher_of(operator)
    if not torch_internals.has_kernel_for_key(operator.name(), "CompositeImplicitAutograd"):
        yield "BackendSelect", _kernel(operator, rule, redispatch)
    elif all(_FOR_COMPOSITES):  # otherwise the calls inside it are checked instead
        # It is taken apart at the autograd key, or at the device's under inference mode.
        for key in ("AutogradCPU", "AutogradCUDA", "BackendSelect"):
            yield key, _composite_kernel(operator, rule)
    if not torch_internals.has_kernel_for_key(operator.name(), _VMAP):
        below = torch_internals.dispatch_keys_after(getattr(DispatchKey, _VMAP))
        yield _VMAP, _vmap_kernel(operator, rule, redispatch, below)
    elif hasattr(torch.library, "get_kernel"):  # a random draw has its batching rule at this very key
        batching_rule = torch.library.get_kernel(operator, _VMAP).call_boxed
        yield _VMAP, _vmap_kernel(operator, rule, batching_rule, None)


def _kernel(
    operator: OpOverload, rule: Rule, proceed: Callable[..., Any], unseen: Callable[[], Any] = DisableTorchFunction
) -> Callable[..., Any]:
    """Returns a kernel that shows the call's checks to the observer, under `unseen`, and then calls `proceed`."""
    name, thread, checks_of = operator.name(), _thread, rule.checks
    keys = torch_internals.dispatch_keys_after(DispatchKey.BackendSelect)
    # A keyset -> the keyset to go on with, and its device. Working that out each time would cost 3 µs.
    routes: dict[object, tuple[DispatchKeySet, str]] = {}
    number_of = getattr(DispatchKeySet, "raw_repr", repr)

    def route(keyset: DispatchKeySet) -> tuple[DispatchKeySet, str]:
        below = keyset & keys
        return routes.setdefault(number_of(keyset), (below, device_type_of(below)))

    def checked(keyset: DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        below, device = routes.get(number_of(keyset)) or route(keyset)
        interceptor, outer, on_error, stop, problem, checks = _interceptor, thread.call, None, None, None, None
        try:
            if outer is not None or interceptor is None or device not in interceptor.observer.devices:
                return proceed(below, *args, **kwargs)
            thread.call = operator, rule, proceed, below, args, kwargs
            try:
                with unseen():  # the user's modes and subclasses must not see cudadoc's own calls
                    if checks := checks_of(*args, **kwargs):
                        on_error = interceptor.observer.before(name, rule, checks)
            except Stop as stopped:
                stop = stopped.error
            except Exception as error:  # the operator still runs, and reports a dead context or bad call itself
                problem = error
            if stop is not None:
                raise stop
            result = proceed(below, *args, **kwargs)
            if problem is not None:
                interceptor.went_unchecked(name, problem)
            return result
        except BaseException as error:
            del args, kwargs, checks, stop  # a traceback may keep this frame, which must keep nothing on the GPU
            drop_own_frames(error)
            if problem is not None:
                faults.note(f"checking a call of {name} that PyTorch refused", problem)
            if on_error and isinstance(error, Exception):
                on_error(error)
            raise
        finally:
            thread.call, problem = outer, None

    return checked


def device_type_of(keyset: DispatchKeySet) -> str:
    return str(keyset.highestPriorityTypeId().name).lower()


def _composite_kernel(operator: OpOverload, rule: Rule) -> Callable[..., Any]:
    """Returns a kernel that checks an operator before PyTorch takes it apart into others."""
    is_transformed, keys_of = torch_internals.functorch.is_functorch_wrapped_tensor, torch_internals.dispatch_keys_of
    is_functional, is_included = torch_internals.is_functional_tensor, torch_internals.is_dispatch_key_included
    call_kernel = torch_internals.kernel_caller_of(operator)

    def take_apart(_: DispatchKeySet, *args: Any) -> Any:
        __tracebackhide__ = True
        with DisableTorchFunction():
            if is_included(DispatchKey.PythonDispatcher):  # torch.compile
                return operator.decompose(*args)
            return call_kernel(DispatchKey.CompositeImplicitAutograd, *args)

    def if_plain(tensor: Tensor, *args: Any) -> list[Check]:  # up here, subclasses and transforms are still wrapped
        if is_transformed(tensor) or is_functional(tensor) or keys_of(tensor).has(DispatchKey.Python):
            return []
        return rule.checks(tensor, *args)

    return _kernel(operator, rule._replace(checks=if_plain), take_apart, _without_any_mode)


def _vmap_kernel(
    operator: OpOverload, rule: Rule, proceed: Callable[..., Any], below: "DispatchKeySet | None"
) -> Callable[..., Any]:
    """Returns a kernel that notes the call as the user made it. Those that a batching rule makes are checked later."""

    def note_batched_call(keyset: DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        outer = _thread.batched
        try:
            _thread.batched = outer or InterceptedCall(operator, rule, proceed, keyset, args, kwargs)
            return proceed(keyset if below is None else keyset & below, *args, **kwargs)
        except BaseException as error:
            del args, kwargs
            drop_own_frames(error)
            raise
        finally:
            _thread.batched, outer = outer, None

    return note_batched_call


@contextlib.contextmanager
def _without_any_mode() -> Iterator[None]:
    """Hides calls from dispatch modes too, which have had their turn by BackendSelect but not by the autograd keys."""
    with DisableTorchFunction(), torch_internals.DisableTorchDispatch():
        yield


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps Dynamo from compiling the function. After a graph break, it compiles every unmarked frame that it meets."""
    dynamo: Any = torch_internals.dynamo_frames
    if hasattr(dynamo, "set_code_exec_strategy"):
        skip = torch_internals.frame_action.SKIP
        dynamo.set_code_exec_strategy(function.__code__, torch_internals.frame_strategy(skip, skip))
        return function

    def with_dynamo_off(*args: Any, **kwargs: Any) -> Any:  # before torch 2.7, a mark does not cover callees
        __tracebackhide__ = True
        previous = dynamo.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            del args, kwargs  # a traceback keeps this frame
            dynamo.set_eval_frame(previous)

    dynamo.skip_code(with_dynamo_off.__code__)
    return with_dynamo_off
