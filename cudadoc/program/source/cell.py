"""A cell as the user typed it, and the same cell as plain Python, which IPython's own transformer makes."""

import ast
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ...report import Site
from .document import Document, parse
from .usage import Usage, usage

_CELL_MAGIC = re.compile(r"\s*%%(\w+)")
_RUNS_PYTHON = {"capture", "cudadebug", "prun", "time", "timeit"}
_SHELL_CALL = "get_ipython()."
_RUNS_ITS_LINE = {"prun", "time", "timeit"}
_OPTIONS = re.compile(r"\s*(?:-[a-z]\s*\d*\s+)*")


@dataclass
class Cell(Document):
    text: str
    count: int | None = None  # the N of In [N]
    id: str | None = None
    failed: bool = False
    random_state: bytes | None = None  # as the cell began; only recent cells keep theirs
    is_typed: bool = True  # False if another cell ran it, or if it is known only from saved state
    seconds: float = 0  # how long it ran
    failed_line: int | None = None  # where its own code was when it failed

    def __post_init__(self) -> None:
        self.lines = re.split(r"\r?\n", self.text)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the syntax tree, which can be too deep to pickle."""
        return {name: value for name, value in vars(self).items() if name not in ("tree", "statements")}

    @property
    def place(self) -> str:  # type: ignore[override]
        return "a cell" if self.count is None else f"In [{self.count}]"

    @cached_property
    def magics(self) -> list[str]:
        """Lists the cell magics that it starts with."""
        return [match[1] for line in self.lines[: self.body_start] if (match := _CELL_MAGIC.match(line))]

    @cached_property
    def body_start(self) -> int:
        """Counts the blank lines and cell magics that come before the code."""
        return next((n for n, line in enumerate(self.lines) if line.strip() and not _CELL_MAGIC.match(line)), 0)

    @cached_property
    def debug_flags(self) -> set[str]:
        """Returns the words that follow `%%cudadebug`, such as "--nan"."""
        lines = (line.partition("#")[0].split() for line in self.lines[: self.body_start])
        return {word for words in lines if words[:1] == ["%%cudadebug"] for word in words[1:]}

    @property
    def is_python(self) -> bool:
        """Says whether the kernel runs its code, which it does not for a dry run or an unknown flag."""
        return _RUNS_PYTHON.issuperset(self.magics) and self.debug_flags <= {"--nan"}

    @cached_property
    def compiled_start(self) -> int:
        """Counts the lines that IPython drops before it compiles. A last %%cudadebug line stays, as a comment."""
        if self.magics[-1:] != ["cudadebug"]:
            return self.body_start
        return max(n for n in range(self.body_start) if self.lines[n].strip())

    @property
    def body(self) -> str:
        """Returns the code without its cell magics, as IPython translates and numbers it."""
        return "\n" * (self.body_start - self.compiled_start) + self._translation.source

    @cached_property
    def python_lines(self) -> list[str]:
        return [""] * self.body_start + self._translation.plain if self.is_python else []

    @cached_property
    def usage(self) -> Usage:
        return usage(self.tree.body)

    def site(self, line: int, function: str | None = None) -> Site:
        return Site(super().site(line).code, line, self.count, function=function, cell_id=self.id)

    def editor_line(self, compiled_line: int) -> int:
        """Turns a line number of the compiled code, which lacks leading and continued lines, into the editor's."""
        index, origins = compiled_line - 1 - (self.body_start - self.compiled_start), self._translation.origins
        return self.body_start + (origins[index] if 0 <= index < len(origins) else index) + 1

    @cached_property
    def _translation(self) -> "_Translation":
        code = self.lines[self.body_start :]
        return _translate(code) if self.is_python else _Translation("\n".join(code), [], [])


class _Translation(NamedTuple):
    source: str  # as IPython compiles it
    origins: list[int]  # for each line of `source`, the index of the typed line that it starts on
    plain: list[str]  # one for each typed line. A timed statement stands for its magic, and `None` for any other


def _translate(typed: list[str]) -> _Translation:
    """Turns typed lines, of which the first is code, into Python. IPython is imported only if they are not Python."""
    origins = list(range(len(typed)))
    untouched = _Translation("\n".join(typed), origins, typed)
    if parse(untouched.source) and not typed[0].startswith("In ["):  # that prompt reads as an annotation
        return untouched
    from IPython.core.inputtransformer2 import TRANSFORM_LOOP_LIMIT, TransformerManager

    manager, lines = TransformerManager(), [line + "\n" for line in typed]
    cleanups: list[Any] = manager.cleanup_transforms
    for clean in cleanups:  # pasted prompts and a common indentation
        lines = clean(lines)
    plain = [line.rstrip("\n") for line in lines]
    for _ in range(TRANSFORM_LOOP_LIMIT):
        try:
            changed, after = manager.do_one_token_transform(lines)
        except SyntaxError:  # such as a wrong indentation, which IPython reports itself
            return untouched
        if not changed:
            break
        at = next((n for n, line in enumerate(after) if line != lines[n]), 0)
        joined = len(lines) - len(after)  # lines that were continued with a backslash
        plain[origins[at] : origins[at] + joined + 1] = [_without_magic(after[at]), *[""] * joined]
        lines, origins = after, origins[: at + 1] + origins[at + 1 + joined :]
    return _Translation("".join(lines), origins, plain)


def _without_magic(line: str) -> str:
    before, found, call = line.rstrip("\n").partition(_SHELL_CALL)
    if not found:
        return before
    match (tree := parse(call)) and tree.body:
        case [ast.Expr(ast.Call(ast.Name("run_line_magic"), [ast.Constant(magic), ast.Constant(str(argument))]))]:
            timed = before + _OPTIONS.sub("", argument, count=1)
            if magic in _RUNS_ITS_LINE and (tree := parse(timed.strip())) and tree.body:
                return timed
    return before + "None"
