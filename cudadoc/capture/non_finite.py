"""Watches each backward pass for a NaN or inf in the loss or the gradients, at the cost of one wait for the GPU."""

import gc
import math
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..program.source import frames
from ..report import Finding, Site, TensorInfo, Valid, plain
from ..report.render.words import number
from ..support import faults, torch_internals
from . import context, errors, runtime
from .evidence.verdict import DTYPE_NAMES, Evidence
from .intercept import uncompiled
from .stops import Stops

_LEAST_SCALE = 2**-10  # a GradScaler that has backed off this far has not met an overflow of its own making


class BackwardWatch:
    """Calls `on_non_finite` at the end of each backward pass that has a bad loss or gradient, until it is closed."""

    def __init__(self, on_non_finite: Callable[[Tensor, str, list[Tensor]], None]) -> None:
        self.passes = 0  # that have ended
        self._on_non_finite = on_non_finite  # takes the bad tensor, "loss" or "gradient", and the pass's leaves
        self._scaled: tuple[Any, Any] | None = None  # the scaler and the loss of the pass that is about to begin
        self._nested: list[Tensor] = []  # the leaves of passes within the running one, as checkpointing makes
        autograd: Any = torch.autograd
        self._originals = run_backward, scale = getattr(autograd, torch_internals.RUNS_BACKWARD), torch.GradScaler.scale

        def checked_backward(roots: Any, *args: Any, accumulate_grad: bool, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            try:
                results = run_backward(roots, *args, accumulate_grad=accumulate_grad, **kwargs)
                self._after_backward(roots, None if accumulate_grad else results)
                return results
            except BaseException as error:
                errors.drop_own_frames(error)
                raise

        def noted_scale(scaler: Any, outputs: Any) -> Any:
            self._scaled = (scaler, outputs) if scaler.is_enabled() else None
            return scale(scaler, outputs)

        self._install(uncompiled(checked_backward), uncompiled(noted_scale))

    def close(self) -> None:
        self._install(*self._originals)
        self._scaled, self._nested = None, []

    def _install(self, run_backward: Any, scale: Any) -> None:
        setattr(torch.autograd, torch_internals.RUNS_BACKWARD, run_backward)
        torch.GradScaler.scale = scale  # type: ignore[method-assign]

    def _after_backward(self, roots: Any, results: Any) -> None:
        """Checks a pass. `results` are those of `autograd.grad`, and None where the gradients went to the leaves."""
        found = None
        try:
            with torch_internals.DisableTorchFunction(), torch_internals.DisableTorchDispatch():
                leaves = list(_leaves_behind(roots)) if results is None else []
                if torch_internals.current_autograd_node():
                    self._nested += leaves
                    return
                leaves, self._nested, self.passes = leaves + self._nested, [], self.passes + 1
                (scaler, unscaled), self._scaled = self._scaled or (None, roots), None
                outputs = _readable([unscaled] if isinstance(unscaled, Tensor) else unscaled)
                losses = [each for each in outputs if each.numel() == 1]  # larger ones may hold a mask's -inf
                if results is None:
                    gradients = [leaf.grad for leaf in leaves]
                else:  # those with a graph go into a later loss
                    gradients = [each for each in _readable(results) if losses and not each.requires_grad]
                if (bad := first_non_finite([*losses, *gradients])) is not None:
                    if any(bad is each for each in losses):
                        found = bad, "loss", leaves
                    elif scaler is None or scaler.get_scale() < _LEAST_SCALE:
                        found = bad, "gradient" if scaler is None else "scaled gradient", leaves
        except Exception as problem:
            context.log_failure_to_check("a backward pass", problem)
        if found:
            self._on_non_finite(*found)


class NonFiniteTrigger:
    """Stops a cell before a NaN or inf reaches the weights.

    A program may replace a bad gradient, or skip its step. So where the user's own code goes on to step an optimizer,
    the stop waits for that step, and lapses if the gradients are finite by then.
    """

    def __init__(self, stops: Stops) -> None:
        self._stops = stops
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._waiting: tuple[Exception, Evidence, int] | None = None  # the stop, with the number of its pass
        self._watch = BackwardWatch(self._on_non_finite)
        self._hook = register_optimizer_step_pre_hook(uncompiled(self._before_step))

    def close(self) -> None:
        self._watch.close()
        self._hook.remove()

    def _on_non_finite(self, bad: Tensor, name: str, leaves: list[Tensor]) -> None:
        __tracebackhide__ = True
        passes = self._watch.passes
        with torch_internals.DisableTorchFunction():
            if self._waiting and name == "gradient" and self._waiting[2] == passes - 1:  # it is being accumulated
                self._waiting = *self._waiting[:2], passes
                return
            finding = finding_of(bad, name, passes - 1)
            error = errors.NonFiniteError(f"{finding.message}. cudadoc stopped it before the update.")
            if name == "gradient" and self._will_step(leaves):
                self._waiting = error, Evidence(finding), passes
                return
        raise self._stopped(error, Evidence(finding), leaves)

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        __tracebackhide__ = True
        if self._waiting:
            parameters = _parameters_of(optimizer)
            with torch_internals.DisableTorchFunction():
                is_bad = first_non_finite(each.grad for each in parameters) is not None
            if is_bad:
                raise self._stopped(*self._waiting[:2], parameters)
            self._waiting = *self._waiting[:2], -1  # another optimizer may yet meet it, but a later pass has its own

    def _stopped(self, error: Exception, evidence: Evidence, leaves: list[Tensor]) -> Exception:
        """Notes the stop, and zeroes the gradients, to which the next run of the cell might otherwise add."""
        with faults.optional("zeroing the gradients"), torch.no_grad():
            for gradient in (leaf.grad for leaf in leaves if leaf.grad is not None):
                gradient.zero_()
        self._waiting = None
        self._stops.found.add(error, evidence)
        return error

    def _will_step(self, leaves: list[Tensor]) -> bool:
        """Says whether the user's running code calls `step`, outside any optimizer, and one holds these leaves."""
        stack = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        if any(frame.f_globals.get("__name__") == Optimizer.__module__ for frame in stack):  # this is a closure
            return False
        if not any(map(_names_step, filter(frames.is_users, stack))):
            return False
        own = set(map(id, leaves))

        def is_held() -> bool:
            return any(id(each) in own for optimizer in self._optimizers for each in _parameters_of(optimizer))

        if not is_held():
            self._optimizers.update(each for each in gc.get_objects() if issubclass(type(each), Optimizer))
        return is_held()


def _names_step(frame: FrameType) -> bool:
    """Says whether a frame's code names `step`, or a function or one of its own methods that does."""
    names, known = frame.f_code.co_names, frame.f_globals | dict(vars(type(frame.f_locals.get("self"))))
    helpers = (each for each in map(known.get, names) if type(each) is FunctionType)
    return "step" in names or any("step" in each.__code__.co_names for each in helpers)


def finding_of(bad: Tensor, name: str, runs: int) -> Finding:
    """Returns the finding for the loss or a gradient of the pass that has just ended, after `runs` earlier ones."""
    value = plain(bad.detach().real.sum().item() if name == "loss" else math.nan if bad.isnan().any() else math.inf)
    what = f"The loss is {number(value)}" if name == "loss" else f"A gradient is {number(value)}"
    frame = frames.user_frame(sys._getframe())
    return Finding(
        "autograd::backward",
        "backward",
        "guarded",
        frames.site_of(frame) if frame else Site("", 0),
        bad_count=int(bad.numel() - bad.isfinite().sum()),
        bad_values=[value],
        tensors=[TensorInfo(name, list(bad.shape), DTYPE_NAMES[bad.dtype])],
        valid=Valid("finite"),
        device=str(bad.device),
        runs=runs,
        message=f"{what} at backward pass {runs + 1:,} of this cell",
    )


def first_non_finite(tensors: Iterable[object]) -> Tensor | None:
    """Returns the first tensor that holds a NaN or inf. If there is none, that takes one fused reduction."""
    readable = _readable(tensors)
    if not readable or (readable[-1].is_cuda and runtime.is_capturing(readable[-1].get_device())):
        return None
    with torch.no_grad(), context.sync_debug_mode_off():
        if math.isfinite(torch.nn.utils.get_total_norm(readable, 2).item()):  # squares that overflow cost a second look
            return None
        return next((each for each in readable if not each.isfinite().all()), None)


def _readable(values: Iterable[Any]) -> list[Tensor]:
    """Keeps the tensors whose values can be read, which leaves out those of transforms and of most subclasses."""
    if torch_internals.functorch.maybe_current_level() is not None:
        return []
    kept = (each for each in values if getattr(each, "__torch_dispatch__", None) is torch_internals.no_torch_dispatch)
    dense = (torch_internals.sparse_values(each) if each.is_sparse else each for each in kept)
    return [each for each in dense if not each.is_meta and not each.is_nested and each.layout == torch.strided]


def _leaves_behind(roots: Iterable[Any]) -> Iterator[Tensor]:
    """Yields the tensors into whose `grad` a backward pass from these roots adds."""
    waiting = [node for root in roots if (node := getattr(root, "grad_fn", None))]
    seen = {None, *waiting}
    while waiting:
        node = waiting.pop()
        if not (edges := node.next_functions) and hasattr(node, "variable"):
            yield node.variable
        for following, _ in edges:
            if following not in seen:
                seen.add(following)
                waiting.append(following)


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in vars(optimizer).get("param_groups", ()) for each in group["params"]]
