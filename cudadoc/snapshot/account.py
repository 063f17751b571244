"""What `%cudadoc restore` says: a few lines, with the losses first."""

from __future__ import annotations

import os
import textwrap
import time
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..program.objects.peek import is_a
from ..report.render.safe import one_line
from .digest import ATOMS
from .loading import Loader
from .plan import RestorePlan

_MAX_NAMES = 12
_MAX_REASONS = 6


def moment(index: dict[str, Any]) -> str:
    """Words which notebook and cell a state is from, and its age."""
    seconds = max(0, time.time() - index["time"])
    units = (("day", 86400), ("hour", 3600), ("minute", 60), ("second", 1))
    unit, length = next((each for each in units if seconds >= 2 * each[1]), units[-1])
    count = int(seconds / length)
    age = f"{count} {unit} ago" if count == 1 else f"{count} {unit}s ago"
    cell = "the failing cell" if index.get("is failing cell", True) else "an earlier cell"
    cell += "" if index["cell"] is None else f", In [{index['cell']}]"
    code = f" ({textwrap.shorten(one_line(index['code'], 200), 50, placeholder=' ...')})" if index.get("code") else ""
    title = os.path.basename(index.get("notebook", {}).get("path") or "")
    return f"{f'of {one_line(title, 80)} ' if title else ''}from before {cell}{code}, which began {age}"


def nothing_saved(earlier: bool, other: dict[str, Any] | None) -> str:
    if earlier:
        return "cudadoc: no earlier state is saved for this notebook."
    told = "cudadoc: no state is saved for this notebook. It is saved when a bad call is stopped or kills the GPU."
    if other:
        told += f"\nA kernel in this folder saved variables {moment(other)}. For those: %cudadoc restore --earlier"
    return told


def of_restore(
    loader: Loader,
    plan: RestorePlan,
    salvaged: Mapping[str, tuple[str, Any]],
    stranded: list[str],
    namespace: Mapping[str, object],
    older: list[dict[str, Any]],
) -> Iterator[str]:
    index = loader.index
    yield f"cudadoc: these are the variables {moment(index)}."
    yield from _losses(plan, salvaged)
    made = [name for name in index.get("created", ()) if name not in namespace]
    yield "  Any training done inside the failing cell is lost" + (
        f", and so is what it made: {_listed(made)}." if made else "."
    )
    yield from _differences(loader, plan)
    if stranded:
        command = f"%cudadoc restore --overwrite {' '.join(stranded)}"
        yield f"  Still tied to the model that was replaced: {_listed(stranded)}. Make it anew, or: {command}"
    if kept := [name for name in plan.kept if _differs(plan.values[name], namespace[name])]:
        yield f"  Left as you have them: {_listed(kept)}. To replace them: %cudadoc restore --overwrite"
    others = index["streams"]["others"]
    imported = {*others.get("imports", ()), *others.get("imported constants", ())}
    data = [name for name, value in plan.restored.items() if not _is_code(value) and name not in imported]
    data.sort(key=lambda name: not plan.contents[name].weights and not plan.contents[name].trained)
    code = len(plan.restored) - len(data)
    also = f"; also {code:,} imports and definitions" if code > 1 else "; also 1 import or definition" if code else ""
    yield f"  Restored: {_listed(data, 2 * _MAX_NAMES) or 'none'}{also}."
    yield from _ways_on(index, older, namespace)


def _losses(plan: RestorePlan, salvaged: Mapping[str, tuple[str, Any]]) -> Iterator[str]:
    reasons: dict[str, list[str]] = {}
    for name in sorted(plan.held_back, key=lambda name: (not plan.contents[name].tensors, name.startswith("_"))):
        reasons.setdefault(plan.held_back[name], []).append(name)
    for reason in list(reasons)[:_MAX_REASONS]:
        yield f"  Not restored: {_listed(reasons.pop(reason))}, which {one_line(reason, 250)}."
    if rest := [name for names in reasons.values() for name in names]:
        yield f"  Not restored: {_listed(rest)}. For the reason: %cudadoc restore {rest[0]}"
    if plan.unknown:
        yield f"  Not restored: {_listed(plan.unknown)}: no such variable was saved."
    for new, (name, state) in salvaged.items():
        if is_a(plan.values[name], torch.optim.Optimizer):
            yield f"  {new} has the state of {name}. Build {name} again, then: {name}.load_state_dict({new})"
        elif is_a(plan.values[name], torch.nn.Module):
            then = f"{name}.load_state_dict({new}, strict=False)"
            yield f"  {new} has the {len(state):,} tensors of {name} that were saved. Build {name} again, then: {then}"
        else:
            yield f"  {new} has {len(state):,} tensors of the model in {name}, for load_state_dict(..., strict=False)"


def _differences(loader: Loader, plan: RestorePlan) -> Iterator[str]:
    """Says where a restored variable is not quite as it was, or as the user would expect."""
    found = {name: plan.contents[name] for name in plan.restored}

    def holding(tensors: Iterable[Tensor]) -> list[str]:
        identities = set(map(id, tensors))
        return [name for name, held in found.items() if not identities.isdisjoint(held.tensors)]

    if late := [name for name, held in found.items() if held.late]:
        what = "As they were" if "same" in loader.index else "With large host data from"  # format 1 mixes the moments
        yield f"  {what} when the cell failed, not when it began: {_listed(late)}."
    if names := [name for name, held in found.items() if held.live]:
        yield f"  Tied to what you restored earlier, as it is now: {_listed(names)}."
    if names := holding(loader.without_gradient):
        yield f"  Not restored: the .grad of the weights in {_listed(names)}."
    if names := holding(loader.detached):
        yield f"  Without their autograd graphs: {_listed(names)}."
    if names := [name for name, held in found.items() if held.inert]:
        yield f"  With trackers or widgets that now do nothing: {_listed(names)}."
    if loader.moved_to_cpu:
        yield "  This kernel has no GPU, so the tensors are on the CPU."


def _ways_on(index: dict[str, Any], older: list[dict[str, Any]], namespace: Collection[str]) -> Iterator[str]:
    if os.path.isdir(folder := index.get("folder", "")) and not os.path.samefile(folder, os.curdir):
        yield f"The working folder was another one, and relative paths may need it: {one_line(folder, 300)}"
    on_gpu = (variable for each in older for _, device, variable, _ in each["storages"].values() if device != "cpu")
    if names := [name for name in dict.fromkeys(on_gpu) if name not in namespace]:
        yield f"An earlier state has {_listed(names, 6)}. For those: %cudadoc restore --earlier"
    if index.get("unprotected", True):
        yield "To lose nothing next time, keep CudaDoc.protect on, or start the cell with %%cudadebug."


def _listed(names: Collection[str], most: int = _MAX_NAMES) -> str:
    shown = ", ".join(one_line(name, 200) for name in list(names)[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def _is_code(value: object) -> bool:
    return is_a(value, type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)


def _differs(saved: object, present: object) -> bool:
    is_equal = type(saved) in ATOMS and type(saved) is type(present) and saved == present
    return not is_equal and saved is not present
