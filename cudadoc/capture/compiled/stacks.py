"""The lines behind a node of a graph. Dynamo notes them as text, and a compiled function has no frames for them."""

from __future__ import annotations

import ast
import functools
import linecache
import re
import sys
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch

from ...program.source import frames
from ...report import Site
from ...support import torch_internals

Stack = tuple[CodeType, ...]  # outermost first

_ENTRY = re.compile(r'^ *File "(.+)", line (\d+), in (?:torch_dynamo_resume_in_)*(\S+?)(?:_at_\d+)*$', re.MULTILINE)


def stack_of(node: torch.fx.Node) -> Stack:
    return tuple(_stand_in(file, int(line), name) for file, line, name in _ENTRY.findall(node.stack_trace or ""))


def _stand_in(file: str, line: int, name: str) -> CodeType:
    """Code that calls `proceed` from this line, for whatever reads the stack or a traceback."""
    tree: Any = ast.parse("def stand_in(): return proceed()")
    for node in ast.walk(tree):
        vars(node).update(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)
    # IPython shows a frame's source from the line on which its function starts.
    starts = (at for at in range(line, 0, -1) if f"def {name}(" in linecache.getline(file, at))
    tree.body[0].name, tree.body[0].lineno = name, next(starts, line)
    return next(each for each in compile(tree, file, "exec").co_consts if isinstance(each, CodeType))


def call_from(stack: Stack, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls the function as if from these lines."""
    proceed: Callable[[], Any] = functools.partial(function, *arguments)
    for code in reversed(stack):
        proceed = FunctionType(code, {"proceed": proceed})
    return proceed()


def users_site(stack: Stack) -> Site | None:
    """The innermost of these lines that is the user's."""
    frame = call_from(stack, sys._getframe)
    for _ in stack:
        if frames.is_users(frame):
            return frames.site_of(frame)
        frame = frame.f_back
    return None


def site_in_graph(start: FrameType) -> Site | None:
    """The user's line for an operator that a compiled graph has called, from the innermost frame of that call.

    A graph that runs as FX's own code tells which node made the call. For any other, the nearest known line is the
    one that called the compiled function.
    """
    frame: FrameType | None = start
    resumes = False  # such a frame stands at a graph break, and the call comes after it
    while frame is not None:
        if frames.is_users(frame) and not resumes and not frames.calls_compiled_graph(frame.f_code, frame.f_lineno):
            return frames.site_of(frame)
        if (node := _running_node(frame)) and (site := users_site(stack_of(node))):
            return site
        resumes = frame.f_code.co_name.startswith("torch_dynamo_resume_in_")
        frame = frame.f_back
    return None


def _running_node(frame: FrameType) -> torch.fx.Node | None:
    if frame.f_code is torch.fx.Interpreter.run_node.__code__ and type(frame.f_locals["self"]) is torch.fx.Interpreter:
        return frame.f_locals["n"]  # type: ignore[no-any-return]  # `aot_eager` runs a graph so in torch 2.6
    if not frame.f_code.co_filename.startswith(("<eval_with_key>", "fx_")):
        return None
    module = frame.f_locals.get("self")
    if not isinstance(module, torch.fx.GraphModule):
        return None
    index = (torch_internals.node_numbers_by_line(module) or {}).get(frame.f_lineno - frame.f_code.co_firstlineno)
    return None if index is None else list(module.graph.nodes)[index]
