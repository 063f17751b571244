"""What IPython sees of cudadoc: the extension, its two cell events and its magics.

This module needs no torch, since `cudadoc enable` loads it as every kernel starts. It imports the rest when needed.
"""

from __future__ import annotations

import re
import sys
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.magic import no_var_expand
from IPython.display import JSON
from wrapt import when_imported

from ..report import latest
from ..support import faults
from . import stream_tap
from .options import CudaDoc

if TYPE_CHECKING:
    from .session import Session

_USAGE = (
    "Use %cudadoc, %cudadoc replay, %cudadoc scan, %cudadoc resume, "
    "%cudadoc restore [--overwrite] [--earlier] [NAME ...] or %%cudadoc explain."
)
_RUNS_PROGRAM = re.compile(
    r"^\s*(?:!|%%?(?:bash|sh|shell|script|system|python[23]?)\b)|\bos\.system\(|\bsubprocess\.|\.system\(", re.MULTILINE
)
_EXPLAINS_ITSELF = re.compile(r"\bcudadoc\s+(?:explain|show)\b")
_DESCRIBED_REPORTS = 3  # the last failure, and dry runs

loaded: Extension | None = None


class Extension:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self.session: Session | None = None
        # The running cell's text. The one that loads cudadoc may go on to run a program.
        self._cell = shell.history_manager.input_hist_raw[-1] if _cells_running() and shell.history_manager else ""
        self._program_failure: str | None = None  # what `%cudadoc` says of the newest assert in a program's output
        self._hidden = False  # a front end's own request is running, such as VS Code's for a completion
        self._options = CudaDoc(parent=shell)
        shell.configurables.append(self._options)
        shell.magics_manager.register_function(self.cudadoc, "line_cell")
        shell.magics_manager.register_function(self.cudadebug, "cell")
        shell.input_transformers_cleanup.append(_without_cudadebug)
        shell.events.register("pre_run_cell", self._before_cell)
        shell.events.register("post_run_cell", self._after_cell)

    def start(self) -> Session:
        """Returns the session. The first call imports torch and starts it."""
        import torch  # noqa: F401  # first, since its import may itself start the session

        from .session import Session

        if self.session is None:
            stream_tap.listen(afresh=False)
            self.session = Session(self._shell, self._options)
            request = getattr(self._shell, "parent_header", None) or {}
            self.session.look_back(in_a_cell=_cells_running() > 0 and not request.get("content", {}).get("silent"))
        return self.session

    def close(self) -> None:
        self._shell.events.unregister("pre_run_cell", self._before_cell)
        self._shell.events.unregister("post_run_cell", self._after_cell)
        self._shell.input_transformers_cleanup.remove(_without_cudadebug)
        for kind, name in (("line", "cudadoc"), ("cell", "cudadoc"), ("cell", "cudadebug")):
            self._shell.magics_manager.magics[kind].pop(name, None)
        self._shell.configurables.remove(self._options)
        stream_tap.stop()
        if self.session:
            self.session.close()

    @property
    def status(self) -> str:
        if self.session and self.session.lost:
            return "lost"
        return "guarding" if self._options.guard else "watching"

    def answer(self) -> JSON:
        """Tells the JupyterLab extension, which calls it by name, what only the living kernel can vouch for."""
        from . import view

        failure = self.session and self.session.failure
        reports = [each.describe() for each in view.live[-_DESCRIBED_REPORTS:]]
        return JSON({"kernel": view.KERNEL, "saved": bool(failure and failure.is_saved), "reports": reports})

    @no_var_expand
    def cudadoc(self, line: str, cell: str | None = None) -> None:
        """Explains CUDA's device-side asserts.

        %cudadoc                 the status and the last report
        %cudadoc replay          run the failing cell again on CPU, and try the fix
        %cudadoc scan            find all bad samples in the dataset
        %cudadoc resume          skip the bad batch, and run the stopped cell on to its end
        %cudadoc restore         after a restart, bring back the variables from before the failing cell
                                 (name some to get only those; --overwrite replaces ones that exist;
                                 --earlier takes an earlier state, and each further time an older one)
        %%cudadoc explain        explain the error output pasted beneath this line
        """
        from ..report.render.safe import printable

        __tracebackhide__ = True
        since = "since cudadoc was loaded" if latest.report else "in this kernel"
        match line.partition("#")[0].split(), cell:
            case ["explain"], str(log):
                from ..logs import explain_text

                print(explain_text(log))
            case ["restore", *words], None if all(w in ("--overwrite", "--earlier") or w.isidentifier() for w in words):
                names = [word for word in words if word.isidentifier()]
                print(printable(self.start().restore(names, "--overwrite" in words, "--earlier" in words)))
            case [], None:
                session = self.start()
                last = self._program_failure or (None if session.failure else f"Nothing has failed {since}.")
                print(printable("\n".join(filter(None, [*session.describe(), last]))))
                if session.failure:
                    session.failure.show()
            case ["resume"], None:
                self.start().resume()
            case ["replay" | "scan" as command], None:
                if failure := self.start().failure:
                    failure.show()
                    (failure.replay if command == "replay" else failure.scan)()
                else:
                    print(f"cudadoc: {self._program_failure or f'nothing has failed {since}.'}")
            case _:
                raise UsageError(_USAGE)

    @no_var_expand
    def cudadebug(self, line: str, cell: str) -> None:
        """Runs this cell under the guard: a bad index raises at its own line, before it can kill the GPU.

        %%cudadebug --nan        also stop at the first NaN or inf, before the optimizer applies it
        %%cudadebug --dry-run    run only its first steps, on CPU and without changing anything, and check every sample
        """
        match line.partition("#")[0].split():
            case ([] | ["--nan"]) as flags:  # only run_cell_magic() gets here; a typed cell is rewritten instead
                self.start().run_guarded(cell, stop_at_nan=bool(flags))
            case ["--dry-run"]:
                from .dry_run import dry_run

                if self.start().lost:
                    raise UsageError("A dry run needs the variables, and the GPU is lost. Restart the kernel first.")
                dry_run(self._shell, self._options, self.start().state, cell)
            case _:
                raise UsageError("Use %%cudadebug, %%cudadebug --dry-run or %%cudadebug --nan.")

    def _before_cell(self, info: Any) -> None:
        if _cells_running() > 1:  # %%capture, for one, runs its body as a cell
            return
        # A guarded cell is the user's, even if it stays out of IPython's history.
        guarded = "%%cudadebug" in info.raw_cell or (self.session and self.session.guards_this_cell)
        self._hidden = not (info.store_history or guarded)
        if not self._hidden:
            if self.session:
                self.session.before_cell(info)
            self._cell = info.raw_cell
            if self.session or runs_program(self._cell):
                stream_tap.listen(afresh=True)

    def _after_cell(self, result: Any = None) -> None:
        if _cells_running():
            return
        hidden, cell, self._hidden, self._cell = self._hidden, self._cell, False, ""
        output = stream_tap.printed() if runs_program(cell) else ""
        if self.session and not (hidden and getattr(result, "error_in_exec", None) is None):
            stream_tap.listen(afresh=False)
            self.session.after_cell(result)
        if output and self.status != "lost":  # otherwise the assertion is this kernel's own, which has a full report
            with faults.optional("explaining a shell line's output"):
                from . import shell_output  # it brings the log reader, which few notebooks need

                self._program_failure = shell_output.explain(self._shell, cell, output) or self._program_failure


def load_ipython_extension(shell: Any) -> None:
    global loaded
    loaded = loaded or Extension(shell)
    loaded.start()


def load_at_startup(shell: Any) -> None:
    """Loads the extension, which starts once torch is imported. The file of `cudadoc enable` calls it by name."""
    global loaded
    extension = loaded = loaded or Extension(shell)
    shell.extension_manager.loaded.add("cudadoc")

    def start(_: object) -> None:
        if loaded is extension:
            with faults.optional("starting"):  # or the user's `import torch` would fail
                extension.start()

    when_imported("torch")(start)


def unload_ipython_extension(shell: Any) -> None:
    global loaded
    if loaded:
        loaded.close()
    loaded = None


def runs_program(cell: str) -> bool:
    """Says whether a cell runs a program whose output may need explaining."""
    return bool(_RUNS_PROGRAM.search(cell)) and not _EXPLAINS_ITSELF.search(cell)


def _cells_running() -> int:
    """Counts the cells that IPython is running beneath the caller."""
    frame: Any = sys._getframe()
    count = 0
    while frame := frame.f_back:
        count += frame.f_code.co_name == "run_cell_async" and "IPython" in frame.f_code.co_filename
    return count


def _without_cudadebug(lines: list[str]) -> list[str]:
    """Turns `%%cudadebug` into a comment, so that line numbers, `await` and Run All's stop work as in any cell.

    The session sees the magic in the text as typed.
    """
    if not lines or lines[0].partition("#")[0].split() not in (["%%cudadebug"], ["%%cudadebug", "--nan"]):
        return lines
    following = next((n for n, line in enumerate(lines) if n and line.strip()), 0)
    if following and lines[following].startswith("%%"):  # another cell magic, which must come first
        return lines[following:]
    return ["# %%cudadebug\n", *lines[1:]]
