"""Checks calls inside `torch.compile`, whose kernels bypass the dispatcher. It never imports Dynamo.

The callable that Dynamo gets from its backend is wrapped, and the wrapper checks what can be known from the graph's
inputs. The compiler sees neither, so its graphs, guards and caches are as without cudadoc.
"""

import functools
import sys
import traceback
from collections.abc import Callable, Sequence
from time import perf_counter
from types import ModuleType
from typing import Any

import torch
from wrapt import when_imported

from ...support import faults, torch_internals
from .. import callers, context, errors, intercept, runtime
from ..evidence.violation import first_violation
from ..modes import Checker
from ..rules import Check
from ..runs import key_of
from .plan import GraphLookup, Plan, Planner

_PART = "the checks in compiled code"
_NEED_DYNAMO = ("torch._higher_order_ops.", "torch.nn.attention.flex_attention", "torch.export")

_checker: Checker | None = None
_wants_eager = False
_wrapper: Any = None  # what now stands in for Dynamo's `call_user_compiler`


def watch(checker: Checker | None, eager: bool = False) -> None:
    """Shows graphs' calls to this checker, or to none. With `eager`, compiled functions run as they were written."""
    global _checker, _wants_eager
    begins_watching = checker is not None and _checker is None  # later calls find `_patch` waiting for the import
    _checker, _wants_eager = checker, eager and checker is not None
    if begins_watching or "torch._dynamo" in sys.modules:
        when_imported("torch._dynamo")(_patch)


def _patch(dynamo: ModuleType) -> None:
    """Brings Dynamo into line with the last call of `watch`. A stance or patch that others set since then stays."""
    global _wrapper
    with faults.optional(_PART):
        stance = dynamo.eval_frame._stance
        if _wants_eager != isinstance(stance, _EagerStance):
            dynamo.eval_frame._stance = _EagerStance(stance) if _wants_eager else stance.earlier
        output_graph = dynamo.output_graph.OutputGraph
        if _checker and not _wrapper:
            output_graph.call_user_compiler = _wrapper = _wrapping_results(output_graph.call_user_compiler)
        elif not _checker and output_graph.call_user_compiler is _wrapper:
            output_graph.call_user_compiler, _wrapper = _wrapper.__wrapped__, None


class _EagerStance:
    """Stands in for the stance that `torch.compiler.set_stance` sets, so that the guard sees each operator.

    `torch.cond`, `flex_attention` and `torch.export` call Dynamo themselves, and are wrong without it: a tensor that
    a branch closes over would get no gradient. They keep the earlier stance.
    """

    def __init__(self, earlier: Any) -> None:
        self.earlier = earlier
        # Not a decorator: on a torch that lacks what `uncompiled` needs, this module must still be importable.
        type(self).stance = property(intercept.uncompiled(_stance_for_caller))  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.earlier, name)


def _stance_for_caller(eager: _EagerStance) -> Any:
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe()))
    return eager.earlier.stance if any(each.startswith(_NEED_DYNAMO) for each in modules) else "force_eager"


def _wrapping_results(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call_user_compiler(output: Any, module: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        plan = None
        with faults.optional(_PART):
            # What is exported or packaged leaves this process. The plan comes first, since backends edit the graph.
            if _checker and not output.export and getattr(output, "package", None) is None:
                plan = Planner(module.graph).plan
        compiled = original(output, module, *args, **kwargs)
        return _checking_first(compiled, plan) if plan else compiled

    return call_user_compiler


def _checking_first(compiled: Callable[..., Any], plan: Plan) -> Callable[..., Any]:
    devices = {lookup.device for lookup in plan.lookups}

    def run(*inputs: Any) -> Any:
        __tracebackhide__ = True
        try:
            checker = _checker  # another thread may unload cudadoc at any moment
            if checker and not devices.isdisjoint(checker.devices):
                _check(plan, inputs, checker)
            return compiled(*inputs)
        except BaseException as error:
            del inputs  # a traceback may keep this frame
            errors.drop_own_frames(error)
            raise

    return run


def _check(plan: Plan, inputs: Sequence[Any], checker: Checker) -> None:
    if torch_internals.functorch.maybe_current_level() is not None:  # under vmap, the inputs only stand for tensors
        return
    if torch.cuda.is_initialized() and runtime.is_capturing(torch.cuda.current_device()):
        return
    with (
        intercept.unobserved(),
        torch_internals.DisableTorchFunction(),
        torch_internals.DisableTorchDispatch(),
        torch.no_grad(),
    ):
        for lookup, checks in _to_judge(plan, inputs, checker):
            callers.call_from(lookup.stack, _judge, checker, lookup, checks)


def _to_judge(plan: Plan, inputs: Sequence[Any], checker: Checker) -> list[tuple[GraphLookup, list[Check]]]:
    """Returns the calls to judge or record one by one, unless one wait shows that all are good.

    A call whose rows may be cut is left out unless a wait shows that the graph would read a bad one.
    """
    try:
        began = perf_counter()
        pairs = zip(plan.lookups, plan.steps(inputs), strict=True) if plan.holds_for(inputs) else ()
        watched = (pair for pair in pairs if pair[0].device in checker.devices)
        calls = [(it, checks, operands) for it, (arguments, operands) in watched if (checks := it.checks(arguments))]
        every = [check for _, checks, _ in calls for check in checks]
        gpus = {each.get_device() for check in every for each in check[:2] if each is not None and each.is_cuda}
        waits = all(map(checker.waits, gpus))
        are_good = waits and _all_pass(every, checker)
        checker.cost.seconds += perf_counter() - began
        if not are_good:
            return [
                (it, checks)
                for it, checks, operands in calls
                if not it.is_read or (waits and not _all_pass(checks, checker) and it.is_read(checks, operands))
            ]
        checker.cost.checks += len(calls)
        for lookup, checks, _ in calls:
            checker.runs.count(key_of(lookup.operator, checks[0]))
    except Exception as problem:
        context.log_failure_to_check("compiled code", problem)
    return []


def _all_pass(checks: list[Check], checker: Checker) -> bool:
    """Says whether all the checks pass, with one transfer for each GPU."""
    devices = {check.tensor.device for check in checks}
    checker.cost.waits += sum(device.type == "cuda" for device in devices)
    return not any(first_violation([check for check in checks if check.tensor.device == each]) for each in devices)


def _judge(checker: Checker, lookup: GraphLookup, checks: list[Check]) -> None:
    error = None
    try:
        checker.before(lookup.operator, lookup.rule, checks)
    except intercept.Stop as stop:
        error = stop.error
    except Exception as problem:
        context.log_failure_to_check("compiled code", problem)
    if error is not None:
        raise error
