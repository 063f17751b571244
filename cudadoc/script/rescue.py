"""Saves the models, optimizers, schedules and scalers of a script that a stop has ended, as `rescued.pt`."""

import collections
import contextlib
import functools
import itertools
import os
import re
import threading
import traceback
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from ..capture import errors
from ..capture.intercept import uncompiled
from ..program.objects import walk
from ..program.objects.peek import attribute, inherits, is_a, item, lineage, package_of
from ..program.source import frames
from ..report.render.blocks import name_list
from ..report.render.words import SHOWN_ITEMS, counted, listed
from ..support import faults, home, memory, torch_internals

_DEPTH, _MOST_PARTS, _MOST_OBJECTS = 5, 200, 50_000  # Lightning keeps a schedule five steps below its Trainer
_LOADABLE = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size)
_LEFT_OUT = object()

_steps: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
_told: weakref.WeakKeyDictionary[BaseException, list[str]] = weakref.WeakKeyDictionary()
_saving = threading.local()


@functools.cache
def prepare() -> None:
    """Starts to count each optimizer's steps. It also lets `_write` mark tensors as the CPU's with no copy of them."""

    def count(optimizer: Optimizer, *_: object) -> None:
        _steps[optimizer] = _steps.get(optimizer, 0) + 1

    register_optimizer_step_post_hook(uncompiled(count))
    torch.serialization.register_package(-710, lambda _: getattr(_saving, "location", None), lambda *_: None)


def is_prepared() -> bool:
    return bool(prepare.cache_info().currsize)


def save_once(raised: BaseException, places: Iterable[Path]) -> list[str]:
    """Works like `_save`, but gives the same answer again when the stop has left one `watch` block after another."""
    stop = next(filter(errors.is_stop, faults.chain(raised)), None)
    if stop is None:  # DataParallel has made another error of its text
        return _save(raised, places)
    return _told.get(stop) or _told.setdefault(stop, _save(raised, places))


def _save(raised: BaseException, places: Iterable[Path]) -> list[str]:
    """Saves what the frames hold at the first of the places that has room, and returns what to tell the user."""
    found, states, left_out = _find(raised), {}, list[str]()
    for name, value in found.items():
        state = _LEFT_OUT
        with faults.may_fail("a state dict"):
            state = _loadable(value if is_a(value, Tensor) else value.state_dict(), name, left_out)
        if state is _LEFT_OUT:
            left_out.append(name)
        elif not is_a(value, nn.Module) or state:  # a loss has no weights
            states[name] = state
    notes = [f"Left out, since it could not be saved as plain data: {_names(left_out)}."] if left_out else []
    if not states:
        return ["Nothing was rescued: the script's variables held no model or optimizer.", *notes]
    problems = []
    for place in places:
        try:
            path = _write(states, place)
        except (OSError, RuntimeError) as error:  # torch raises its own error over the system's
            reason = next((each.strerror for each in faults.chain(error) if isinstance(each, OSError)), None)
            problems.append(f"The weights could not be saved in {place.parent}: {reason or faults.summary(error)}.")
        else:
            size = memory.amount(path.stat().st_size)
            return [*problems, f"Rescued {_names(list(states))} in {path} ({size}).", _progress(found), *notes]
    return [*problems, "Nothing was rescued, and no part of a file was left."]


def _variables(raised: BaseException) -> Iterator[tuple[str, str, Any, int]]:
    """Yields the scope, name, value and depth of the user's variables, from the stop outwards.

    Those of a running model come last, at depth 1, since they are mostly its own layers. Then comes a library's
    object that the user's code called, since no variable holds that of `Trainer(...).train()`.
    """
    stack = [frame for error in faults.chain(raised) for frame, _ in traceback.walk_tb(error.__traceback__)]
    outside = list(itertools.takewhile(lambda frame: frame.f_code.co_name not in torch_internals.RUN_A_MODEL, stack))
    outside = [*reversed(outside), *(frame for frame, _ in traceback.walk_stack(stack[0]))]
    for depth, group in enumerate([outside, stack]):
        users = list(filter(frames.is_users, group))
        scopes = [(frame.f_code.co_name, frame.f_locals) for frame in users if frame.f_locals is not frame.f_globals]
        for scope, names in scopes + [(frame.f_globals.get("__name__", ""), frame.f_globals) for frame in users]:
            for name, value in list(names.items()):
                if depth or not (name == "self" and is_a(value, nn.Module)):
                    yield scope, name, value, depth
    for caller, called in itertools.pairwise(stack):
        if frames.is_users(caller) and (owner := called.f_locals.get("self")) is not None and not _has_state(owner):
            yield "", type(owner).__name__, owner, 0


def _find(raised: BaseException) -> dict[str, Any]:
    """Maps names to what has a state, or is trained outside any model. The nearest to the stop keeps a shared name."""
    found: dict[str, Any] = {}
    waiting, seen, named = collections.deque(_variables(raised)), set[int](), set[tuple[str, int]]()
    trained = {id(each) for optimizer in list(_steps) for group in optimizer.param_groups for each in group["params"]}
    while waiting:
        scope, name, value, depth = waiting.popleft()
        is_new = id(value := _unwrapped(value)) not in seen
        if (is_new or not depth) and (name, id(value)) not in named and (id(value) in trained or _has_state(value)):
            named.add((name, id(value)))
            name = re.sub(r"\._\w+(?=\.)", "", name)  # a library's private steps on the way
            found[next(it for it in (name, f"{scope}.{name}", f"{name}.{len(found)}") if it not in found)] = value
            seen.update(map(id, nn.Module.modules(value) if is_a(value, nn.Module) else [value]))
        if is_new and depth < _DEPTH and len(seen) < _MOST_OBJECTS and not is_a(value, Optimizer, Tensor):
            seen.add(id(value))
            waiting += [(scope, name + step, part, depth + 1) for step, part in walk.children(value, _MOST_PARTS)]
    in_models = {id(each) for model in found.values() if is_a(model, nn.Module) for each in nn.Module.parameters(model)}
    return {name: value for name, value in found.items() if id(value) not in in_models}


def _unwrapped(value: Any) -> Any:
    """Returns the model in a compiled or parallel wrapper, whose keys have no prefix, or the optimizer in another."""
    if inherits(value, "torch", "OptimizedModule", "DataParallel", "DistributedDataParallel"):
        return _unwrapped(next(value.children()))
    return (is_a(value, Optimizer) and _steered(value)) or value


def _steered(value: object) -> Optimizer | None:
    """Returns the optimizer that a schedule or a wrapper holds."""
    held = (attribute(value, name) for name in ("optimizer", "_optimizer", "optimizers"))
    return next((it for each in held for it in (each, item(each, 0)) if is_a(it, Optimizer)), None)


def _has_state(value: object) -> bool:
    """Says whether it is a model, an optimizer, a scaler or a schedule. A library's schedule may have no base."""
    if is_a(value, nn.Module, Optimizer, torch.amp.GradScaler):
        return True
    return any("state_dict" in members for _, _, members in lineage(type(value))) and _steered(value) is not None


def _loadable(value: Any, path: str, left_out: list[str]) -> Any:
    """Returns the value in types that `torch.load` opens with its defaults. Lists the parts that have no such form."""
    if is_a(value, Tensor):
        has_values = not value.is_meta and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
        return (
            (value.detach() if type(value) is Tensor else value.detach().as_subclass(Tensor))
            if has_values
            else _LEFT_OUT
        )
    if type(value) in _LOADABLE:
        return value
    if package_of(type(value)) == "numpy" and hasattr(value, "tolist"):
        return _loadable(value.tolist(), path, left_out)
    if not is_a(value, dict, list, tuple, set, range):
        return _LEFT_OUT
    pairs = {}
    for key, part in value.items() if is_a(value, dict) else enumerate(value):
        plain = _loadable(key, path, left_out), _loadable(part, inner := f"{path}[{key!r}]", left_out)
        if any(each is _LEFT_OUT for each in plain):
            left_out.append(inner)
        else:
            pairs[plain[0]] = plain[1]
    if not is_a(value, dict):
        return (type(value) if type(value) in (tuple, set) else list)(map(pairs.get, range(len(value))))
    result = type(value)(pairs) if type(value) in (collections.Counter, collections.OrderedDict) else pairs
    if type(result) is collections.OrderedDict:  # a module keeps its layers' versions in an attribute
        vars(result).update(_loadable(vars(value), path, left_out))
    return result


def _write(states: dict[str, Any], path: Path) -> Path:
    """Writes the file whole or not at all. It gets the plain name, unless an earlier run's file has that."""
    path.parent.mkdir(mode=0o700 if path.is_relative_to(home.root()) else 0o777, parents=True, exist_ok=True)
    try:
        _saving.location = "cpu"
        with home.replacing(path) as file:
            torch.save(states, file)
    finally:
        _saving.location = None
    with contextlib.suppress(OSError):  # it exists, or this file system has no links
        os.link(path, plain := path.with_name("rescued.pt"))
        path.unlink()
        return plain
    return path


def _progress(found: dict[str, Any]) -> str:
    """Says how many steps each optimizer was seen to take."""
    names = {value: name for name, value in found.items() if is_a(value, Optimizer) and value in _steps}
    if steps := [f"{counted(_steps[optimizer], 'step')} of `{name}`" for optimizer, name in names.items()]:
        is_scaled = any(is_a(each, torch.amp.GradScaler) and each.is_enabled() for each in found.values())
        is_fused = any(attribute(each, "_step_supports_amp_scaling") for each in names)  # a scaler always calls it
        skipped = " Any that the GradScaler skipped are among them." if is_scaled and is_fused else ""
        return f"That is the state after {listed(steps)}, counted since protection began.{skipped}"
    return "No optimizer there was seen to take a step."


def _names(names: list[str]) -> str:
    return "".join(name_list([f"`{name}`" for name in names], plain=True, most=SHOWN_ITEMS))
