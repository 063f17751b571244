"""%cudadoc, %%cudadoc explain and %%cudadebug."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError

from ..report import latest

if TYPE_CHECKING:
    from .extension import Extension

_USAGE = (
    "Use %cudadoc, %cudadoc replay, %cudadoc scan, %cudadoc restore [--overwrite] [--earlier] [NAME ...] "
    "or %%cudadoc explain."
)


class Magics:
    def __init__(self, shell: Any, extension: Extension) -> None:
        self._shell, self._extension = shell, extension
        for name, kind in (("cudadoc", "line_cell"), ("cudadebug", "cell")):
            shell.magics_manager.register_function(_as_function(getattr(self, name)), kind, name)
        shell.input_transformers_cleanup.append(_without_cudadebug)

    def remove(self) -> None:
        self._shell.input_transformers_cleanup.remove(_without_cudadebug)
        for kind, name in (("line", "cudadoc"), ("cell", "cudadoc"), ("cell", "cudadebug")):
            self._shell.magics_manager.magics[kind].pop(name, None)

    def cudadoc(self, line: str, cell: str | None = None) -> None:
        """Explains CUDA's device-side asserts.

        %cudadoc                 the status and the last report
        %cudadoc replay          run the failing cell again on CPU
        %cudadoc scan            find all bad samples in the dataset
        %cudadoc restore         after a restart, bring back the variables from before the failing cell
                                 (name some to get only those; --overwrite replaces ones that exist;
                                 --earlier takes an earlier state, and each further time an older one)
        %%cudadoc explain        explain the error output pasted beneath this line
        """
        command, *rest = line.partition("#")[0].split() or [""]
        if cell is None:
            self._run_command(command, rest)
        elif command == "explain" and not rest:
            from ..logs import explain_text

            print(explain_text(cell).to_text())
        else:
            raise UsageError(_USAGE)

    def _run_command(self, command: str, rest: list[str]) -> None:
        from ..report.render.safe import printable  # not at start-up, which has to be quick

        session = self._extension.start()
        in_program = self._extension.last_program_failure()
        since = "since cudadoc was loaded" if latest.report else "in this kernel"
        if command == "restore" and all(word in ("--overwrite", "--earlier") or word.isidentifier() for word in rest):
            names = [word for word in rest if word.isidentifier()]
            print(printable(session.restore(names, "--overwrite" in rest, "--earlier" in rest)))
        elif rest or command not in ("", "replay", "scan"):
            raise UsageError(_USAGE)
        elif not command:
            last = in_program or (None if session.failure else f"Nothing has failed {since}.")
            print(printable("\n".join(filter(None, [*session.describe(), last]))))
            if session.failure:
                session.failure.show()
        elif session.failure is None:
            print(printable(f"cudadoc: {in_program or f'nothing has failed {since}.'}"))
        else:
            session.failure.show()
            (session.failure.replay if command == "replay" else session.failure.scan)()

    def cudadebug(self, line: str, cell: str) -> None:
        """Runs this cell under the guard: a bad index raises at its own line, before it can kill the GPU."""
        if line.partition("#")[0].strip():
            raise UsageError("%%cudadebug takes no arguments.")
        with self._extension.guarding():  # only run_cell_magic() gets here; a typed cell is rewritten instead
            self._shell.run_cell(cell)


def _as_function(method: Any) -> Any:
    """IPython sets attributes on a magic, which a bound method refuses."""

    def magic(*arguments: Any) -> None:
        method(*arguments)

    magic.__doc__ = method.__doc__
    magic._ipython_magic_no_var_expand = True  # type: ignore[attr-defined]
    return magic


def _without_cudadebug(lines: list[str]) -> list[str]:
    """Leaves an ordinary cell, so that line numbers, `await` and Run All's stop survive. The session sees the magic."""
    if not lines or lines[0].partition("#")[0].strip() != "%%cudadebug":
        return lines
    following = next((n for n, line in enumerate(lines) if n and line.strip()), 0)
    if following and lines[following].startswith("%%"):  # another cell magic, which must come first
        return lines[following:]
    return ["# %%cudadebug\n", *lines[1:]]
