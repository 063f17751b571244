"""Runs a cell's source in the worker. IPython is imported only for a cell that needs it."""

from __future__ import annotations

import ast
import asyncio
import builtins
import functools
import inspect
import linecache
import sys
from typing import Any

from ...program.source import history
from ...program.source.cell import Cell
from ...snapshot import randomness
from .cpu_cuda import draws

# The other magics install, download, plot or configure the notebook, and are skipped as shell lines are.
_LINE_MAGICS = {"cd", "env", "popd", "prun", "pushd", "pwd", "run", "set_env", "time", "timeit", "xdel"}
_CELL_MAGICS = {"file", "time", "timeit", "writefile"}


def install(namespace: dict[str, Any]) -> None:
    """Adds the names that IPython gives to every notebook."""
    namespace.update(get_ipython=_shell, __builtins__=builtins)
    vars(builtins).update(get_ipython=_shell, display=lambda *_, **__: None)


def run(cell: Cell, namespace: dict[str, Any]) -> None:
    """Runs a cell on the random state that it began with."""
    filename = f"<replayed cell {len(history.by_filename)}>"
    history.register(filename, cell)
    source = cell.body if cell.is_python else _shell().transform_cell(cell.text)
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    code = compile(source, filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    if cell.random_state:
        randomness.apply(cell.random_state, draws.generator)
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
