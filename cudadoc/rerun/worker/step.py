"""Runs the failing step in the worker, in each of the ways that might bring the failure back."""

from __future__ import annotations

import functools
import importlib
import inspect
import marshal
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from ...program.adapters import adapt
from ...program.objects.peek import is_a
from ...program.objects.walk import contents
from ...program.source import history
from ..job import LOCAL, READER, BatchReader, LoopBody, StepTarget

Try = Callable[[dict[str, Any]], None]  # it takes the saved variables, freshly loaded
_MAX_WALKED = 5000
_iterate = DataLoader.__iter__


def tries(target: StepTarget, namespace: dict[str, Any]) -> list[Try]:
    """Lists the ways to run a step: first with each batch read again, and then with the values that it held."""
    step = target.step
    if isinstance(step, str):
        return [functools.partial(_call_method, step, indices) for indices in (*target.batches, None)]
    if step.document:
        history.register(step.filename, step.document)
    first, *later = step.tries
    batches = target.batches or [[]]
    pairs = [*((first, indices) for indices in batches), *((code, batches[0]) for code in later)]
    return [functools.partial(_run, step, code, indices, namespace) for code, indices in pairs]


def _call_method(method: str, indices: list[Any] | None, saved: dict[str, Any]) -> None:
    owner, args, kwargs = (saved[LOCAL + name] for name in ("self", "args", "kwargs"))
    batch = next(_read_again(saved[READER], indices)) if indices else None
    adapt(owner).repeat_step(method, args, kwargs, batch)


def _run(step: LoopBody, code: bytes, indices: list[Any], namespace: dict[str, Any], saved: dict[str, Any]) -> None:
    """Runs the user's statements, with their loader made to give only the batch with these indices."""
    if indices:
        reader = saved[READER]
        saved_loaders = {id(part) for part in contents(saved, namespace, _MAX_WALKED) if is_a(part, DataLoader)}

        def only_the_failing_batch(loader: Any) -> Any:
            remade = id(loader) not in saved_loaders and type(loader.dataset) is type(reader.dataset)
            return _read_again(reader, indices) if remade or loader.dataset is reader.dataset else _iterate(loader)

        DataLoader.__iter__ = only_the_failing_batch  # type: ignore[method-assign, assignment]
        saved = saved | {name: _read_again(reader, indices) for name in step.iterators}
    own = {name.removeprefix(LOCAL): value for name, value in saved.items() if name.startswith(LOCAL)}
    namespace.update({name: saved[name] for name in step.iterators if name.isidentifier()})
    home = vars(importlib.import_module(step.module)) if step.module else namespace
    if step.function is None:
        exec(marshal.loads(code), home)
        return
    defined: dict[str, Any] = {}
    exec(marshal.loads(code), home, defined)
    if inspect.isgenerator(result := defined[step.function](**own)):
        list(result)


def _read_again(reader: BatchReader, indices: list[Any]) -> Iterator[Any]:
    """Reads a batch through a real loader, so that the tracer sees the dataset's code and knows the samples."""
    if reader.batched:
        return _iterate(DataLoader(reader.dataset, batch_sampler=[indices], collate_fn=reader.collate))
    return _iterate(DataLoader(reader.dataset, batch_size=None, sampler=indices, collate_fn=reader.collate))
