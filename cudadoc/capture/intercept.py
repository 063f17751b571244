"""Registers a Python kernel in front of each operator that has a rule.

The BackendSelect key comes just before the device's own kernel, so it sees calls nested in other operators, made by
autograd, made in other threads and made under inference mode. Operators without a rule cost nothing.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload

from ..rules import Check, Rule, covered_operators

BELOW = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)


class Observer(Protocol):
    devices: frozenset[DispatchKey]  # meta, sparse and quantized tensors have other keys, and pass by

    def before(self, operator: str, rule: Rule, checks: list[Check]) -> Callable[[Exception], None] | None:
        """May raise `Stop`. May return a function, to be called if the operator then raises."""


class Stop(BaseException):
    """Carries the exception that an observer wants raised in place of the call. Any other is cudadoc's own fault."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class _Thread(threading.local):
    busy = False  # inside an operator that was already checked: one_hot, not the scatter_ that it calls


class Interceptor:
    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.last_problem: str | None = None
        self._thread = _Thread()
        self._library = torch.library.Library("aten", "IMPL")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                for operator, rule in covered_operators():
                    self._register(operator, rule)
        except BaseException:
            self.remove()
            raise

    def remove(self) -> None:
        self._library._destroy()

    def _register(self, operator: OpOverload, rule: Rule) -> None:
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd"):
            # It is taken apart at the autograd key, or at the device's under inference mode.
            kernel, keys = self._composite_kernel(operator, rule), ["AutogradCPU", "AutogradCUDA", "BackendSelect"]
        else:
            kernel, keys = self._kernel(operator.name(), rule, operator._handle.redispatch_boxed), ["BackendSelect"]
        for key in keys:
            self._library.impl(operator, uncompiled(kernel), key, with_keyset=True)

    def _kernel(self, name: str, rule: Rule, proceed: Callable[..., Any]) -> Callable[..., Any]:
        thread = self._thread

        def checked(keyset: DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            below = keyset & BELOW
            if thread.busy or below.highestPriorityTypeId() not in self.observer.devices:
                return proceed(below, *args, **kwargs)
            thread.busy = True
            on_error = None
            try:
                on_error = self._observe(name, rule, args, kwargs)
                return proceed(below, *args, **kwargs)
            except Exception as error:
                if on_error:
                    on_error(error)
                raise
            finally:
                thread.busy = False

        return checked

    def _composite_kernel(self, operator: OpOverload, rule: Rule) -> Callable[..., Any]:
        def take_apart(_: DispatchKeySet, *args: Any) -> Any:
            __tracebackhide__ = True
            with torch._C.DisableTorchFunction():
                if torch._C._dispatch_tls_is_dispatch_key_included(DispatchKey.PythonDispatcher):  # torch.compile
                    return operator.decompose(*args)
                return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *args)

        def if_plain(tensor: Tensor, *args: Any) -> list[Check]:  # up here, subclasses and transforms are still wrapped
            wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
            plain = not wrapped and not torch._C._dispatch_keys(tensor).has(DispatchKey.Python)
            return rule.checks(tensor, *args) if plain else []

        return self._kernel(operator.name(), rule._replace(checks=if_plain), take_apart)

    def _observe(self, name: str, rule: Rule, args: Any, kwargs: Any) -> Callable[[Exception], None] | None:
        __tracebackhide__ = True
        try:
            # The user's modes and subclasses must neither see cudadoc's own calls nor answer them.
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                checks = rule.checks(*args, **kwargs)
                return self.observer.before(name, rule, checks) if checks else None
        except Stop as stop:
            error = stop.error
        except Exception as problem:  # the operator still runs, and reports a dead context or bad arguments itself
            self.last_problem = f"{name}: {type(problem).__name__}: {str(problem).partition(chr(10))[0]}"
            return None
        try:
            raise error
        finally:
            del error  # a cycle through this frame would keep the arguments on the GPU


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """After a graph break, Dynamo compiles every Python frame that it meets, unless the code is marked."""
    dynamo: Any = torch._C._dynamo.eval_frame
    if hasattr(dynamo, "set_code_exec_strategy"):
        skip = dynamo._FrameAction.SKIP
        dynamo.set_code_exec_strategy(function.__code__, dynamo._FrameExecStrategy(skip, skip))
        return function

    def with_dynamo_off(*args: Any, **kwargs: Any) -> Any:  # before torch 2.7, a mark does not cover callees
        __tracebackhide__ = True
        previous = dynamo.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            dynamo.set_eval_frame(previous)

    dynamo.skip_code(with_dynamo_off.__code__)
    return with_dynamo_off
