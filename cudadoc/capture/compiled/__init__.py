"""Checks calls inside `torch.compile`, whose kernels bypass the dispatcher. It never imports Dynamo.

The callable that Dynamo gets from its backend is wrapped, and the wrapper checks what can be known from the graph's
inputs. The compiler sees neither, so its graphs, guards and caches are as without cudadoc.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from ...report import Site
from ...support import faults, torch_internals
from ...support.imports import when_imported
from .. import context, intercept, runtime
from ..evidence.violation import first_violation
from ..rules import Check
from ..runs import key_of
from . import eager, stacks
from .plan import GraphLookup, Plan
from .stacks import site_in_graph

__all__ = ["site_in_graph", "unchecked_sites", "watch"]


if TYPE_CHECKING:
    from ..watcher import Watcher

_watcher: Watcher | None = None
_wants_eager = False
_awaits_dynamo = False
_patch: tuple[Any, Callable[..., Any], Callable[..., Any]] | None = None  # the class, its own method, and ours
_plans: weakref.WeakSet[Plan] = weakref.WeakSet()


def watch(watcher: Watcher | None, eager: bool = False) -> None:
    """None undoes everything. With `eager`, compiled functions run as they were written."""
    global _watcher, _wants_eager, _awaits_dynamo
    _watcher, _wants_eager = watcher, eager and watcher is not None
    if not _awaits_dynamo and (watcher or "torch._dynamo" in sys.modules):
        _awaits_dynamo = True
        when_imported("torch._dynamo", _apply)


def unchecked_sites(bound: int) -> list[Site]:
    """The user's lines in compiled graphs that index something of this size, and could not be checked ahead."""
    sites = [stacks.users_site(stack) for plan in list(_plans) for stack in plan.unchecked_with(bound)]
    return list({(site.where, site.code): site for site in sites if site}.values())


def _apply(dynamo: ModuleType) -> None:
    global _awaits_dynamo, _patch
    _awaits_dynamo = False
    with faults.optional("the checks in compiled code"):
        eager.force(dynamo, _wants_eager)
        if _watcher and not _patch:
            output_graph = dynamo.output_graph.OutputGraph
            original = output_graph.call_user_compiler
            output_graph.call_user_compiler = _wrapping_results(original)
            _patch = output_graph, original, output_graph.call_user_compiler
        elif _patch and not _watcher and _patch[0].call_user_compiler is _patch[2]:
            _patch[0].call_user_compiler, _patch = _patch[1], None


def _wrapping_results(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call_user_compiler(output: Any, module: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        plan = None
        with faults.optional("the checks in compiled code"):
            # What is exported or packaged leaves this process. The plan comes first, since backends edit the graph.
            if _watcher and not output.export and getattr(output, "package", None) is None:
                plan = Plan(module.graph)
        compiled = original(output, module, *args, **kwargs)
        if plan is None or not plan.devices:
            return compiled
        _plans.add(plan)
        return _checking_first(compiled, plan)

    return call_user_compiler


def _checking_first(compiled: Callable[..., Any], plan: Plan) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        __tracebackhide__ = True
        try:
            watcher = _watcher  # another thread may unload cudadoc at any moment
            if watcher and not plan.devices.isdisjoint(watcher.devices):
                _check(plan, inputs, watcher)
            return compiled(*inputs)
        except BaseException as error:
            del inputs  # a traceback may keep this frame
            here: Any = error.__traceback__
            intercept.drop_own_frames(error)
            here.tb_next = error.__traceback__  # Python 3.10 raises with this entry all the same
            del here
            raise

    return run


def _check(plan: Plan, inputs: Sequence[Any], watcher: Watcher) -> None:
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
        for lookup, checks in _to_judge(plan, inputs, watcher):
            stacks.call_from(lookup.stack, _judge, watcher, lookup, checks)


def _to_judge(plan: Plan, inputs: Sequence[Any], watcher: Watcher) -> Iterator[tuple[GraphLookup, list[Check]]]:
    """Where the watcher waits, the calls whose bad values the graph would read. Elsewhere, those that it may record."""
    try:
        began = perf_counter()
        if (run := plan.run(inputs)) is None:
            return
        watched = [same for same in plan.lookups if same[0].device in watcher.devices]
        calls = [(same, checks) for same in watched if (checks := same[0].checks(run))]
        every = [check for _, checks in calls for check in checks]
        gpus = {each.get_device() for check in every for each in check[:2] if each is not None and each.is_cuda}
        waits = all(map(watcher.mode.waits, gpus))
        all_good = waits and _all_pass(every, watcher)
        watcher.cost.seconds += perf_counter() - began
        for same, checks in calls:
            if all_good or (waits and _all_pass(checks, watcher)):
                watcher.cost.checks += 1
                watcher.runs.count(key_of(same[0].operator, checks[0]))
            elif lookup := next((each for each in same if plan.reach.reads(each.name, run, checks, waits)), None):
                yield lookup, checks if lookup is same[0] else lookup.checks(run)
            else:
                plan.passed_over.update(each.name for each in same)
    except Exception as problem:
        _note(problem)


def _all_pass(checks: list[Check], watcher: Watcher) -> bool:
    """It takes one transfer for each GPU."""
    devices = {check.tensor.device for check in checks}
    watcher.cost.waits += sum(device.type == "cuda" for device in devices)
    return not any(first_violation([check for check in checks if check.tensor.device == each]) for each in devices)


def _judge(watcher: Watcher, lookup: GraphLookup, checks: list[Check]) -> None:
    error = None
    try:
        watcher.before(lookup.operator, lookup.rule, checks)
    except intercept.Stop as stop:
        error = stop.error
    except Exception as problem:
        _note(problem)
    if error is not None:
        raise error


def _note(problem: Exception) -> None:
    """The graph still runs, and reports a dead or full GPU itself."""
    is_expected = context.is_fatal(problem) or isinstance(problem, torch.OutOfMemoryError)
    (faults.note if is_expected else faults.record)("the checks in compiled code", problem)
