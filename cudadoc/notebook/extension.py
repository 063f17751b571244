"""`%load_ext cudadoc` and `%unload_ext cudadoc`. This part of the extension needs no torch, and starts the rest."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..support import faults
from ..support.imports import when_imported
from . import commands
from .magics import Magics
from .options import CudaDoc

if TYPE_CHECKING:
    from .session import Session
    from .shell_output import ShellOutput

loaded: Extension | None = None


class Extension:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self.session: Session | None = None
        self._shell_output: ShellOutput | None = None
        self._hidden = False  # a front end's own request is running, such as VS Code's for a completion
        self._guarding = False
        self._options = CudaDoc(parent=shell)
        self._magics = Magics(shell, self)
        shell.configurables.append(self._options)
        shell.events.register("pre_run_cell", self._before_cell)
        shell.events.register("post_run_cell", self._after_cell)

    def start(self) -> Session:
        """Imports torch."""
        import torch  # noqa: F401  # first, since its import may itself start the session

        from .session import Session

        if self.session is None:
            self.session = Session(self._shell, self._options)
            self.session.look_back(in_a_cell=_cells_running() > 0)
        return self.session

    def close(self) -> None:
        self._shell.events.unregister("pre_run_cell", self._before_cell)
        self._shell.events.unregister("post_run_cell", self._after_cell)
        self._shell.configurables.remove(self._options)
        self._magics.remove()
        if self._shell_output:
            self._shell_output.close()
        if self.session:
            self.session.close()

    @property
    def status(self) -> str:
        if self.session and self.session.lost:
            return "lost"
        return "guarding" if self._options.guard else "watching"

    def last_program_failure(self) -> str | None:
        """What to say of the newest device-side assert in the output of a shell line."""
        return self._shell_output.describe() if self._shell_output else None

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """A cell that is run meanwhile is the user's, although it stays out of IPython's history."""
        before, self._guarding = self._guarding, True
        try:
            with self.start().guarding():
                yield
        finally:
            self._guarding = before

    def watch_programs(self, cell: str) -> None:
        with faults.optional("watching a shell line"):
            if self._shell_output is None and commands.runs_program(cell):
                from .shell_output import ShellOutput  # it brings the log reader, which few notebooks need

                self._shell_output = ShellOutput(self._shell)
            if self._shell_output:
                self._shell_output.begin(cell)

    def _before_cell(self, info: Any) -> None:
        if _cells_running() > 1:  # %%capture, for one, runs its body as a cell
            return
        self._hidden = not (info.store_history or self._guarding or "%%cudadebug" in info.raw_cell)
        if not self._hidden:
            self.watch_programs(info.raw_cell)
            if self.session:
                self.session.before_cell(info)

    def _after_cell(self, result: Any = None) -> None:
        if _cells_running():
            return
        hidden, self._hidden = self._hidden, False
        if self._shell_output:
            with faults.optional("explaining a shell line's output"):
                self._shell_output.end()
        if self.session and not (hidden and getattr(result, "error_in_exec", None) is None):
            self.session.after_cell(result)


def load(shell: Any) -> None:
    global loaded
    if loaded is None:
        loaded = Extension(shell)
        if _cells_running() and shell.history_manager:  # the rest of this cell may run a program
            loaded.watch_programs(shell.history_manager.input_hist_raw[-1])
    loaded.start()


def load_at_startup(shell: Any) -> None:
    """Waits for the kernel to import torch. The file that `cudadoc enable` writes calls this, so keep its name."""
    global loaded
    extension = loaded = loaded or Extension(shell)
    shell.extension_manager.loaded.add("cudadoc")

    def start(_: object) -> None:
        if loaded is extension:
            with faults.optional("starting"):  # or the user's `import torch` would fail
                extension.start()

    when_imported("torch", start)


def unload() -> None:
    global loaded
    if loaded:
        loaded.close()
    loaded = None


def _cells_running() -> int:
    frame: Any = sys._getframe()
    count = 0
    while frame := frame.f_back:
        count += frame.f_code.co_name == "run_cell_async" and "IPython" in frame.f_code.co_filename
    return count
