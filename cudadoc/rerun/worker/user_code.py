"""Runs a cell, or the failing step, in the worker. IPython is imported only for a cell that needs it."""

import ast
import asyncio
import builtins
import functools
import importlib
import inspect
import linecache
import marshal
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from ...explain.samples.source import Source
from ...program.adapters import adapt
from ...program.objects.peek import is_a
from ...program.objects.walk import contents
from ...program.source import history
from ...program.source.cell import Cell
from ...snapshot import randomness
from ..job import LOCAL, READER, LoopBody, StepTarget
from .cpu_cuda import redirect

# The other magics install, download, plot or configure the notebook, and are skipped as shell lines are.
_LINE_MAGICS = {"cd", "env", "popd", "prun", "pushd", "pwd", "run", "set_env", "time", "timeit", "xdel"}
_CELL_MAGICS = {"file", "time", "timeit", "writefile"}
_MAX_WALKED = 5000
_GUESSED_BATCHES = 2  # that are tried where the failing one is not known: accelerate and Lightning fetch one ahead
_iterate = DataLoader.__iter__


def install(namespace: dict[str, Any]) -> None:
    """Adds the names that IPython gives to every notebook."""
    namespace.update(get_ipython=_shell, __builtins__=builtins)
    vars(builtins).update(get_ipython=_shell, display=lambda *_, **__: None)


def run_cell(cell: Cell, namespace: dict[str, Any]) -> None:
    """Runs a cell on the random state that it began with."""
    filename = f"<replayed cell {len(history.by_filename)}>"
    history.register(filename, cell)
    source = cell.body if cell.is_python else _shell().transform_cell(cell.text)
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    code = compile(source, filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    if cell.random_state:
        randomness.apply(cell.random_state, redirect.generator)
    result = eval(code, namespace)
    if code.co_flags & inspect.CO_COROUTINE:
        asyncio.run(result)


@functools.cache
def _shell() -> Any:
    """Makes an IPython shell that runs no program, and only the magics that a cell's results can depend on."""
    from IPython.core.interactiveshell import InteractiveShell
    from IPython.utils.text import SList
    from traitlets.config import Config

    class QuietShell(InteractiveShell):
        def getoutput(self, *_: object, **__: object) -> Any:
            return SList()

        def run_line_magic(self, magic_name: str, line: str, _stack_depth: int = 1) -> Any:
            return super().run_line_magic(magic_name, line, _stack_depth + 1) if magic_name in _LINE_MAGICS else None

        def run_cell_magic(self, magic_name: str, line: str, cell: str) -> Any:
            return super().run_cell_magic(magic_name, line, cell) if magic_name in _CELL_MAGICS else None

        system = enable_gui = lambda *_, **__: None

    config, module = Config({"HistoryManager": {"enabled": False}}), sys.modules["__main__"]
    return QuietShell.instance(config=config, user_module=module, user_ns=vars(module))


def step_tries(target: StepTarget, namespace: dict[str, Any]) -> list[Callable[[dict[str, Any]], None]]:
    """Lists ways to run a step on the saved variables: with each batch read again, then with the values it held."""
    step, batches = target.step, target.batches[:_GUESSED_BATCHES]
    if isinstance(step, str):
        return [functools.partial(_call_method, step, indices) for indices in (*batches, None)]
    if step.document:
        history.register(step.filename, step.document)
    first, *later = step.tries
    batches = batches or [[]]
    pairs = [*((first, indices) for indices in batches), *((code, batches[0]) for code in later)]
    return [functools.partial(_run_body, step, code, indices, namespace) for code, indices in pairs]


def _call_method(method: str, indices: list[Any] | None, saved: dict[str, Any]) -> None:
    """Calls a library's step method, on the batch with these indices or else on the one that it had."""
    owner, args, kwargs = (saved[LOCAL + name] for name in ("self", "args", "kwargs"))
    batch = next(_read_again(saved[READER], indices)) if indices else None
    adapt(owner).repeat_step(method, args, kwargs, batch)


def _run_body(step: LoopBody, code: bytes, indices: list[Any], namespace: dict[str, Any], saved: Any) -> None:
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


def _read_again(reader: Source, indices: list[Any]) -> Iterator[Any]:
    """Reads a batch through a real loader, so that the tracer sees the dataset's code and knows the samples."""
    if reader.batched:
        return _iterate(DataLoader(reader.dataset, batch_sampler=[indices], collate_fn=reader.collate))
    return _iterate(DataLoader(reader.dataset, batch_size=None, sampler=indices, collate_fn=reader.collate))
