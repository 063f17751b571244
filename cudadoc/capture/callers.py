"""Finds the user's line behind an operator call: in the stack, or in what Dynamo has noted of a graph's node."""

import ast
import contextlib
import dataclasses
import functools
import itertools
import linecache
import marshal
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable
from traceback import walk_stack
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..program.source import frames
from ..report import Site
from ..support import torch_internals
from . import batching, intercept
from .evidence.verdict import CallSite
from .rules import Check, Rule

_FUNCTIONAL = torch.nn.functional.cross_entropy.__code__.co_filename
_ENGINE = torch_internals.run_backward.__code__ if torch_internals.run_backward else None
_TORCH = os.path.dirname(torch.__file__) + os.sep
_PLUMBING = {"_call_impl", "_wrapped_call_impl", "__call__", "handle_torch_function"}
_RESHAPES = {"cross_entropy", "nll_loss", "embedding_bag", "max_unpool1d"}
_MAX_CALLERS = 4096
_MAX_FRAMES = 12
_current_node = torch_internals.current_autograd_node or (lambda: None)
_ENTRY = re.compile(r'^ *File "(.+)", line (\d+), in (?:torch_dynamo_resume_in_)*(\S+?)(?:_at_\d+)*$', re.MULTILINE)

GraphStack = tuple[CodeType, ...]  # stand-ins for the frames behind a graph's node, outermost first


class _Caller(NamedTuple):
    packed: bytes
    reshaping_depth: int | None  # how many frames above the walk's start the arguments are as the user passed them


class Callers:
    """Finds who is making a call. The recorder asks about every call, so each chain of frames is described once."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], _Caller] = {}
        self._kinds: dict[int, tuple[bool, CodeType]] = {}  # id(code) -> is it the user's, and the code to keep that id

    def forget(self) -> None:
        self._known, self._kinds = {}, {}

    def find(self, operator: str, rule: Rule, checks: list[Check]) -> tuple[bytes, list[Check]]:
        """Returns the running call's packed CallSite, and its checks on the arguments as the user shaped them."""
        start, node = sys._getframe(1), _current_node()
        node_name = None if node is None else node.name()
        key: list[Any] = [operator, node_name]
        user = self._walk(start, key)
        if user is None and node is not None:  # the GPU's autograd thread has none of the user's frames
            user = self._waiting_for_backward(key)
        caller = self._known.get(known_as := tuple(key))
        if caller is None:
            if len(self._known) >= _MAX_CALLERS:
                self.forget()
            caller = self._known[known_as] = _describe(operator, rule, node_name, start, user)
        if caller.reshaping_depth is not None:
            checks = _as_passed(checks, sys._getframe(1 + caller.reshaping_depth))
        return caller.packed, checks

    def _walk(self, frame: FrameType | None, key: list[Any]) -> FrameType | None:
        """Returns the innermost frame of the user's, and adds each place on the way there to `key`."""
        kinds = self._kinds
        while frame is not None:
            code = id(frame.f_code)
            key += code, frame.f_lasti
            kind = kinds.get(code)
            if kind is None:
                kind = kinds[code] = frames.is_users(frame), frame.f_code
            if kind[0]:
                return frame
            frame = frame.f_back
        return None

    def _waiting_for_backward(self, key: list[Any]) -> FrameType | None:
        """Returns the user's frame in the thread that is waiting for `backward()`."""
        me = threading.get_ident()
        waiting = [frame for thread, frame in sys._current_frames().items() if frame.f_code is _ENGINE and thread != me]
        if len(waiting) > 1:
            waiting = [frame for frame in waiting if self._walk(frame, [])]
        return self._walk(waiting[0], key) if len(waiting) == 1 else None  # with several, any choice would be a guess


def locate(operator: str, rule: Rule, checks: list[Check]) -> tuple[CallSite, list[Check]]:
    """Returns who is making the running call, and its checks on the arguments as the user shaped them."""
    packed, checks = Callers().find(operator, rule, checks)
    return unpack(packed), checks


def pack(where: CallSite) -> bytes:
    """Returns a call site in the form that the recorder stores."""
    site, *library = (tuple(vars(site).values()) for site in (where.site, *where.frames))
    return marshal.dumps((where.op, where.call, where.unchecked, where.backward, site, library))


def unpack(packed: bytes) -> CallSite:
    op, call, unchecked, backward, site, library = marshal.loads(packed)
    return CallSite(op, call, Site(*site), [Site(*frame) for frame in library], backward, unchecked)


def _describe(operator: str, rule: Rule, node: str | None, start: FrameType, user: FrameType | None) -> _Caller:
    stack = list(itertools.takewhile(lambda frame: frame is not user, (frame for frame, _ in walk_stack(start))))
    under_vmap = [depth for depth, outer in enumerate(stack) if outer.f_code.co_name == "note_batched_call"]
    callers = stack[max(under_vmap, default=0) :]  # without the frames of a batching rule
    between = list(itertools.dropwhile(lambda outer: frames.is_own(outer.f_code), callers))
    blamed = user or next(iter(between), None)  # a library's own thread, as in DataParallel, has no frame of the user's
    site = frames.site_of(blamed) if blamed else Site("", 0)
    if user and frames.calls_compiled_graph(user.f_code, user.f_lineno):
        site = _site_in_graph(start) or site
    call, depth = rule.call, None
    functional = list(itertools.takewhile(lambda outer: outer.f_code.co_filename == _FUNCTIONAL, between))
    if functional:
        call = functional[-1].f_code.co_name.lstrip("_")  # embedding, not the _no_grad_embedding_renorm_ that it calls
        if call in _RESHAPES and operator != "aten::nll_loss_forward":
            depth = stack.index(functional[-1])
    elif call in ("gather", "index_fill_"):
        line = (frames.site_of(between[0]) if between else site).code
        if call == "gather" and "take_along_dim" in line:
            call = "take_along_dim"
        elif call == "index_fill_" and "index_fill" not in line and "] =" in line:  # x[idx] = 1.0, in newer torch
            call = "index_put"
    library = library_sites(between)
    return _Caller(pack(CallSite(operator.partition(".")[0], call, site, library, node, rule.unchecked)), depth)


def library_sites(stack: Iterable[FrameType]) -> list[Site]:
    """Returns the sites that a finding lists for these frames of a library, which are given innermost first."""
    shown = [frame for frame in stack if not _is_plumbing(frame.f_code)][:_MAX_FRAMES]
    return [_library_site(frame) for frame in reversed(shown)]


def _is_plumbing(code: CodeType) -> bool:
    passes_on = code.co_name in _PLUMBING or code.co_filename.endswith(torch_internals.CONTEXT_DECORATOR_FILE)
    return frames.is_own(code) or (passes_on and code.co_filename.startswith(_TORCH))


def _library_site(frame: FrameType) -> Site:
    """Returns a frame's site with its function's class too, where Python keeps it: `forward` alone says little."""
    site = frames.site_of(frame)
    return dataclasses.replace(site, function=site.function and getattr(frame.f_code, "co_qualname", site.function))


def _as_passed(checks: list[Check], frame: FrameType) -> list[Check]:
    """Gives the checked argument back the shape that the user passed.

    The losses reshape a target to three dimensions, max_unpool1d adds one, and embedding_bag flattens its input.
    """
    first, call = checks[0], frame.f_code.co_name
    if call == "embedding_bag":  # which rebinds its argument, so look at nn.EmbeddingBag's
        if frame.f_back is None or frame.f_back.f_code is not torch.nn.EmbeddingBag.forward.__code__:
            return checks
        frame = frame.f_back
    elif call != "max_unpool1d" and 1 not in first.tensor.shape[1:-1]:
        return checks
    variables = frame.f_locals
    tensor, other = _shaped_like(first.tensor, variables.get(first.name)), first.other
    if other is not None and first.other_name == "input":
        other = _shaped_like(other, variables.get("input"))
    return [first._replace(tensor=tensor, other=other), *checks[1:]]


def _shaped_like(tensor: Tensor, passed: object) -> Tensor:
    if not isinstance(passed, Tensor) or passed.is_nested:
        return tensor
    if passed.numel() == tensor.numel():
        with contextlib.suppress(RuntimeError):  # never a copy, which could fill the GPU
            return tensor.view(passed.shape)
    elif intercept.current_batched_call() and (batch := batching.unwrapped(passed)[0]).numel() == tensor.numel():
        return batch.detach()
    return tensor


def stack_of(node: torch.fx.Node) -> GraphStack:
    """Returns the lines behind a node. Dynamo notes them as text, and a compiled function has no frames for them."""
    return tuple(_stand_in(file, int(line), name) for file, line, name in _ENTRY.findall(node.stack_trace or ""))


def _stand_in(file: str, line: int, name: str) -> CodeType:
    """Returns code that calls `proceed` from this line, for whatever reads the stack or a traceback."""
    tree: Any = ast.parse("def stand_in(): return proceed()")
    for node in ast.walk(tree):
        vars(node).update(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)
    # IPython shows a frame's source from the line on which its function starts.
    starts = (at for at in range(line, 0, -1) if f"def {name}(" in linecache.getline(file, at))
    tree.body[0].name, tree.body[0].lineno = name, next(starts, line)
    return next(each for each in compile(tree, file, "exec").co_consts if isinstance(each, CodeType))


def call_from(stack: GraphStack, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls the function as if from these lines."""
    proceed: Callable[[], Any] = functools.partial(function, *arguments)
    for code in reversed(stack):
        proceed = FunctionType(code, {"proceed": proceed})
    return proceed()


def _users_site(stack: GraphStack) -> Site | None:
    """Returns the innermost of these lines that is the user's."""
    frame = call_from(stack, sys._getframe)
    for _ in stack:
        if frames.is_users(frame):
            return frames.site_of(frame)
        frame = frame.f_back
    return None


def _site_in_graph(start: FrameType) -> Site | None:
    """Returns the user's line for an operator that a compiled graph has called, given the call's innermost frame.

    A graph that runs as FX's own code tells which node made the call. For any other, the nearest known line is the
    one that called the compiled function.
    """
    resumes = False  # such a frame stands at a graph break, and the call comes after it
    for frame, _ in walk_stack(start):
        if frames.is_users(frame) and not resumes and not frames.calls_compiled_graph(frame.f_code, frame.f_lineno):
            return frames.site_of(frame)
        if (node := _running_node(frame)) and (site := _users_site(stack_of(node))):
            return site
        resumes = frame.f_code.co_name.startswith("torch_dynamo_resume_in_")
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
