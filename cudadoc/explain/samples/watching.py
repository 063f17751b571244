"""Watches one sample being read or one batch being collated: the files opened, the entries looked up, the lines run.

It installs a trace function, and an audit hook that stays, so it is only for a fork or the replay's process.
"""

import ast
import functools
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import Dataset

from ...program.adapters import pandas
from ...program.objects.peek import is_a
from ...program.objects.walk import children
from ...program.source import frames, libraries
from ...program.source.document import Statement
from ...program.source.nodes import called, constant, first_index
from ...program.source.usage import nodes_in, reads_and_binds
from ...report import Site
from ...sandbox.outside import NOTEBOOK_TMPDIR
from ...support import faults, torch_internals
from .likeness import Likeness
from .source import Source

_MAX_STATEMENTS = 400
_MAX_FILES = 8
_READS_FILE = re.compile("read|load|open|(?<!fs)decode", re.IGNORECASE)
_WRITING_MODE = re.compile("[wax][bt]?")
_CODE = (".py", ".pyc", ".so", ".ipynb")
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", os.path.join(sys.prefix, "lib", ""))
_IMPORT_MACHINERY = ("importlib._bootstrap", "_frozen_importlib", "importlib.metadata", "linecache")
# These modules of cudadoc's only call the function that the user's code named.
_STAND_INS = (
    *("cudadoc.sandbox.files", "cudadoc.sandbox.libraries", "cudadoc.sandbox.patching"),
    *("cudadoc.rerun.worker.cpu_cuda", "cudadoc.program.adapters"),
)
_RESULT = "return"  # stands for what a call gives, among the names of its variables

_opened: list[list[str]] = []  # the paths of the read in progress


class Lookup(NamedTuple):
    """One `container[key]` that was evaluated, such as `self.labels[i]` or `df.iloc[i]`."""

    owner: Any  # the dataset whose method did it, if any
    name: str
    container: Any
    key: Any  # in a DataFrame, the row's position
    value: Any


class _TrailLine(NamedTuple):
    site: Site
    computes: bool  # it calculates or overwrites, where others only read, copy and convert


class _Touch(NamedTuple):
    """A statement after which the variables in `names` held the value."""

    names: set[str]
    reads: set[str]
    lines: list[_TrailLine]  # those of the functions that it called, then its own


@dataclass
class Reading:
    """What was seen while a sample was read."""

    result: Any = None
    files: list[str] = field(default_factory=list)
    lookups: list[Lookup] = field(default_factory=list)
    lines: list[Site] = field(default_factory=list)  # those of the user's that the bad value passed through
    is_computed: bool = False  # by the first of those lines


def watch(work: Callable[[], Any], likeness: Likeness | None = None) -> Reading:
    """Calls `work` and watches it. It follows the bad value from line to line only if there is a `likeness`."""
    tracer, previous = _SampleTracer(likeness), sys.gettrace()
    _hear_of_opened_files()
    _opened.append([])
    sys.settrace(tracer.on_call)
    try:
        result = work()
    finally:
        sys.settrace(previous)
        opened = dict.fromkeys(map(os.path.abspath, _opened.pop()))
    files = [path.removeprefix(os.path.join(os.getcwd(), "")) for path in opened if _is_data(path)]
    lines = list({line.site.where: line.site for line in tracer.lines}.values())
    return Reading(result, files[:_MAX_FILES], tracer.lookups, lines, bool(lines) and tracer.lines[0].computes)


@functools.cache
def _hear_of_opened_files() -> None:
    """Listens for Python's `open`, and for OpenCV, which opens files in C where the tracer sees no path."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and _opened and not arguments[2] & (os.O_WRONLY | os.O_TRUNC):
            _note_file(arguments[0], sys._getframe(1))

    def imread(filename: Any, *args: Any, **kwargs: Any) -> Any:
        _note_file(filename, sys._getframe(1))
        return original(filename, *args, **kwargs)

    sys.addaudithook(audit)
    original: Any = getattr(sys.modules.get("cv2"), "imread", None)
    if original:
        vars(sys.modules["cv2"])["imread"] = imread


def _note_file(path: Any, opener: FrameType | None) -> None:
    if _opened and is_a(path, str, os.PathLike) and _is_for_the_sample(opener):
        _opened[-1].append(os.fsdecode(path))


def _is_for_the_sample(frame: FrameType | None) -> bool:
    """Says whether the calls lead back to a `Source`, by way of neither an import nor any other work of cudadoc's."""
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_IMPORT_MACHINERY):
            return False
        if frames.is_own(frame.f_code) and not module.startswith(_STAND_INS):
            return module == Source.__module__
        frame = frame.f_back
    return True  # it is a thread that the dataset started


def _is_data(path: str) -> bool:
    is_scratch = NOTEBOOK_TMPDIR in os.environ and Path(path).is_relative_to(Path(os.environ["TMPDIR"]).parent)
    is_other = is_scratch or path.endswith(_CODE) or path.startswith(_SYSTEM) or libraries.holds(path)
    return not is_other and os.path.isfile(path)


def _is_told_to_write(frame: FrameType) -> bool:
    given = dict(frame.f_locals)
    packed = [given.get("args"), given.get("kwargs")]
    modes = [given.get("mode"), *(part for each in packed for _, part in children(each))]
    return any(type(part) is str and _WRITING_MODE.fullmatch(part) for part in modes)


class _SampleTracer:
    """Follows the user's functions and the methods of libraries' datasets, for a limited number of statements."""

    def __init__(self, likeness: Likeness | None) -> None:
        self.likeness, self.budget = likeness, _MAX_STATEMENTS
        self.lookups: list[Lookup] = []
        self.lines: list[_TrailLine] = []
        self.calls: list[_FollowedCall] = []

    def on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        code = frame.f_code
        if frames.is_own(code):
            return None
        if frames.is_users(frame):
            is_followed = not code.co_name.endswith(("comp>", "<genexpr>"))
        else:
            if _READS_FILE.search(code.co_name) and not _is_told_to_write(frame):  # native code may open the file
                for name in code.co_varnames[: min(2, code.co_argcount)]:
                    _note_file(frame.f_locals.get(name), frame)
            is_followed = code.co_varnames[:1] == ("self",) and is_a(frame.f_locals.get("self"), Dataset)
            is_followed = is_followed and not frame.f_globals.get("__name__", "").startswith("torch.")
        if self.budget <= 0 or not is_followed:
            return None
        self.calls.append(call := _FollowedCall(self, frame))
        return call.on_event


class _FollowedCall:
    """Follows one call of a function, a statement at a time. Of a library's, only the lookups and the result count."""

    def __init__(self, tracer: _SampleTracer, frame: FrameType) -> None:
        self._tracer, self._is_users = tracer, frames.is_users(frame)
        self._statement: Statement | None = None
        self._held: dict[str, int] = {}  # the variables that hold the value, with the id of each
        self._before: set[str] = set()  # those that hold an array without it
        self._touches: list[_Touch] = []
        self.called: list[_TrailLine] = []  # from the functions that the current statement has called
        # An index can equal a bad label by chance, so a whole number counts only once the function has bound it.
        self._ignored = {"self", *(name for name, value in frame.f_locals.items() if type(value) is int)}
        self._look(dict(frame.f_locals) if self._is_users else {})

    def on_event(self, frame: FrameType, event: str, result: Any) -> Any:
        tracer = self._tracer
        with faults.optional("following a sample"), torch_internals.DisableTorchFunction():
            if event == "line" and tracer.budget > 0:
                if (statement := frames.statement_at(frames.site_of(frame))) is not self._statement:
                    self._end_statement(frame)
                    tracer.budget -= 1
                    self._statement = statement
                    tracer.lookups += _lookups_in(statement.node, frame) if statement else ()
            elif event == "return":
                tracer.calls.remove(self)
                (tracer.calls[-1].called if tracer.calls else tracer.lines).extend(self._lines_behind(result, frame))
        return self.on_event

    def _look(self, values: dict[str, Any]) -> dict[str, str]:
        """Returns the variables that have newly got the value, each with the path to it."""
        likeness, new = self._tracer.likeness, {}
        for name in values.keys() - self._ignored:
            scores = likeness.by_path(values[name]) if likeness else {}
            if scores and self._held.get(name) != id(values[name]):
                new[name], self._held[name] = max(scores, key=scores.__getitem__), id(values[name])
            elif not scores:
                self._held.pop(name, None)
                if hasattr(type(values[name]), "__array_interface__") or is_a(values[name], Tensor):
                    self._before.add(name)
        return new

    def _end_statement(self, frame: FrameType) -> None:
        if not (self._statement and self._is_users) or isinstance(self._statement.node, ast.Return):
            return
        within, self.called = self.called, []
        reads, binds = reads_and_binds(self._statement.node)
        was_held = bool(reads & self._held.keys())
        self._ignored -= binds
        if new := self._look({name: value for name, value in frame.f_locals.items() if name in reads | binds}):
            value = getattr(self._statement.node, "value", None)
            is_in_place = not binds & new.keys() or isinstance(self._statement.node, ast.AugAssign)
            node = _node_at(value, next(iter(new.values()))) if value and not is_in_place else None
            is_only_packed = isinstance(node, ast.Name) and was_held
            overwrites = bool(new.keys() & reads & self._before)
            computes = not was_held and (overwrites or _calculates(node))
            own = [] if is_only_packed else [_TrailLine(self._site_of(node, frame), computes)]
            self._touches.append(_Touch(set(new), reads, within + own))

    def _lines_behind(self, result: Any, frame: FrameType) -> list[_TrailLine]:
        """Lists the lines through which the value came into the call's result, if it is there."""
        is_lambda = frame.f_code.co_name == "<lambda>"
        if not is_lambda:
            self._end_statement(frame)
        lines, wanted, statement = self.called, set(self._held), self._statement and self._statement.node
        if (path := self._look({_RESULT: result}).get(_RESULT)) is None:
            return []
        if self._is_users and is_lambda and not wanted:
            lines = [*lines, _TrailLine(frames.site_of(frame), False)]
        elif self._is_users and isinstance(statement, ast.Return) and statement.value:
            wanted = reads_and_binds(ast.Expr(node := _node_at(statement.value, path)))[0]
            if not isinstance(node, ast.Name) and (node is not statement.value or not lines):
                computes = not lines and not wanted & self._held.keys() and _calculates(node)
                lines = [*lines, _TrailLine(self._site_of(node, frame), computes)]
        for touch in reversed(self._touches):
            if touch.names & wanted:
                lines, wanted = touch.lines + lines, wanted | touch.reads
        return lines

    def _site_of(self, node: ast.expr | None, frame: FrameType) -> Site:
        assert self._statement
        return self._statement.document.site((node or self._statement.node).lineno, frames.site_of(frame).function)


def _node_at(node: ast.expr, path: str) -> ast.expr:
    """Returns the element of a tuple, list or dict literal that a path leads to."""
    steps: list[tuple[str, ast.expr]] = []
    if isinstance(node, (ast.Tuple, ast.List)):
        steps = [(f"[{number}]", element) for number, element in enumerate(node.elts)]
    elif isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        steps = [(f"[{key.value!r}]", value) for key, value in pairs if isinstance(key, ast.Constant)]
    elif isinstance(node, ast.Call) and called(node) == "dict":
        steps = [(f"[{keyword.arg!r}]", keyword.value) for keyword in node.keywords]
    return next((_node_at(part, path[len(step) :]) for step, part in steps if path.startswith(step)), node)


def _calculates(node: ast.AST | None) -> bool:
    """Says whether there is arithmetic on the value itself, and not only in an index, a file's name or an option."""
    if isinstance(node, ast.BinOp):
        return not any(isinstance(it, ast.JoinedStr) or type(constant(it)) is str for it in (node.left, node.right))
    if isinstance(node, ast.Call):
        return _calculates(node.func) or any(map(_calculates, node.args[:1]))
    return isinstance(node, (ast.Attribute, ast.Subscript)) and _calculates(node.value)


def _lookups_in(statement: ast.stmt, frame: FrameType) -> Iterator[Lookup]:
    """Evaluates the subscripts of a statement that is about to run, if they call nothing."""
    done: set[ast.AST] = set()
    for node in nodes_in(statement):
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load) and node not in done:
            acts = any(isinstance(part, (ast.Call, ast.NamedExpr, ast.Yield, ast.Await)) for part in ast.walk(node))
            with faults.may_fail("a lookup"):
                if not acts and (lookup := _lookup(node, frame)):
                    done.update(ast.walk(node))
                    yield lookup


def _lookup(whole: ast.Subscript, frame: FrameType) -> Lookup | None:
    """Returns the first subscript in this chain whose key is a variable, if its container outlives the call."""

    def evaluate(node: ast.expr) -> Any:
        return eval(compile(ast.Expression(node), "<lookup>", "eval"), frame.f_globals, dict(frame.f_locals))

    chain: list[ast.expr] = [whole]
    while isinstance(last := chain[-1], (ast.Subscript, ast.Attribute)):
        chain.append(last.value)
    if not isinstance(root := chain[-1], ast.Name) or (root.id != "self" and root.id in frame.f_code.co_varnames):
        return None
    for node in reversed(chain):
        if not isinstance(node, ast.Subscript) or isinstance(first_index(node), (ast.Constant, ast.Slice)):
            continue
        key, container = evaluate(first_index(node)), evaluate(node.value)
        if is_a(container, Dataset):  # it is followed when it is called
            return None
        name = node.value.attr if isinstance(node.value, ast.Attribute) else ast.unparse(node.value)
        tables = [found for part in chain[chain.index(node) + 1 :] if pandas.is_table(found := evaluate(part))]
        if tables:
            is_position = name in ("iloc", "iat", "values")
            key, container = key if is_position else pandas.position_of_label(tables[0], key), tables[-1]
        return Lookup(frame.f_locals.get("self"), name.removeprefix("self."), container, key, evaluate(whole))
    return None
