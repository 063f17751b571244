"""Runs a cell's source in the worker. IPython is imported only for a cell that needs it."""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import itertools
import linecache
from typing import Any

from ...program.source import history
from ...program.source.cell import Cell

# The other magics install, download, plot or configure the notebook, and are skipped as shell lines are.
_LINE_MAGICS = {"cd", "env", "popd", "prun", "pushd", "pwd", "run", "set_env", "time", "timeit", "xdel"}
_CELL_MAGICS = {"file", "time", "timeit", "writefile"}


class Cells:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._numbers = itertools.count()
        namespace.update(get_ipython=self._shell, __builtins__=builtins)
        vars(builtins).update(get_ipython=self._shell, display=lambda *_, **__: None)

    def run(self, cell: Cell) -> None:
        filename = f"<replayed cell {next(self._numbers)}>"
        history.register(filename, cell)
        source = cell.body if cell.is_python else self._shell().transform_cell(cell.text)
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
        code = compile(source, filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        result = eval(code, self._namespace)
        if code.co_flags & inspect.CO_COROUTINE:
            self._loop.run_until_complete(result)

    @functools.cached_property
    def _loop(self) -> Any:
        import asyncio

        return asyncio.new_event_loop()

    def _shell(self) -> Any:
        return self._made_shell

    @functools.cached_property
    def _made_shell(self) -> Any:
        import sys

        from IPython.core.interactiveshell import InteractiveShell
        from IPython.utils.text import SList
        from traitlets.config import Config

        class QuietShell(InteractiveShell):
            def system(self, *_: object, **__: object) -> None:
                pass

            def getoutput(self, *_: object, **__: object) -> Any:
                return SList()

            def run_line_magic(self, magic_name: str, line: str, _stack_depth: int = 1) -> Any:
                wanted = magic_name in _LINE_MAGICS
                return super().run_line_magic(magic_name, line, _stack_depth + 1) if wanted else None

            def run_cell_magic(self, magic_name: str, line: str, cell: str) -> Any:
                return super().run_cell_magic(magic_name, line, cell) if magic_name in _CELL_MAGICS else None

            def enable_gui(self, gui: object = None) -> None:
                pass

        config = Config({"HistoryManager": {"enabled": False}})
        return QuietShell.instance(config=config, user_module=sys.modules["__main__"], user_ns=self._namespace)
