"""Parses source, and turns IPython's syntax into Python with IPython's own transformer."""

from __future__ import annotations

import ast
import re
from typing import Any, NamedTuple

from ...support import warning_filter

_FILENAME = "<read by cudadoc>"
_SHELL_CALL = "get_ipython()."
_RUNS_ITS_LINE = {"prun", "time", "timeit"}
_OPTIONS = re.compile(r"\s*(?:-[a-z]\s*\d*\s+)*")


class Translation(NamedTuple):
    source: str  # as IPython compiles it
    origins: list[int]  # for each line of `source`, the index of the typed line that it starts on
    plain: list[str]  # one for each typed line. A timed statement stands for its magic, and `None` for any other


def parse(source: str) -> ast.Module | None:
    """Returns the syntax tree, or None if it is not Python. Python's own warnings are left for when the code runs."""
    try:
        with warning_filter.ignoring(module=_FILENAME):
            return ast.parse(source, _FILENAME)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def translate(typed: list[str]) -> Translation:
    """Turns typed lines, of which the first is code, into Python. IPython is imported only if they are not Python."""
    origins = list(range(len(typed)))
    untouched = Translation("\n".join(typed), origins, typed)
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
    return Translation("".join(lines), origins, plain)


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
