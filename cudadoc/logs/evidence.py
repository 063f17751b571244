"""Gathers a log's distinct kernel failures, errors and tracebacks. Every collection here has a fixed limit."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from . import errors, kernels
from .errors import CudaErrorKind
from .kernels import KernelFailure
from .marks import Mark, find_marks
from .reading import clean
from .table import by_cpu_error
from .tracebacks import PrintedTraceback

_MOST_FAILURES = 32
_MOST_RANKS = 1024
_LONGEST_MESSAGE = 400

# PyTorch's own prefix, torchrun's --tee, mpirun's --tag-output, vLLM's workers, and NCCL's watchdog.
_RANK = re.compile(r"(?:\[rank|\[default|Rank) ?([0-9]{1,6})\]|\[[0-9]{1,6},([0-9]{1,6})\]<std|rank=([0-9]{1,6}) pid")
_EXCEPTION_NAME = re.compile(r"[A-Za-z_.]*")
_OTHER_ERROR = re.compile(r"(?:CUDA|HIP|cuDNN) (?:error: \w|out of memory)|cuda runtime error \([0-9]+\) : \w")
_AVERTED = re.compile(r"couldendin\W*CUDAerror:$")  # the message of a stopped call quotes the error
_PYTEST_LISTING = re.compile(r"\n> {3}.*\n(?:[ ^~]+\n)?E {3,}[\w.]*$")
_BOILERPLATE = re.compile(r"\n|(?:CUDA|HIP) kernel errors|Search for `|Compile with `|frame #0| /\S+:[0-9]+: ")

_ExceptionLine = tuple[str, PrintedTraceback | None]  # the line's start, as "RuntimeError: ", and the traceback above


@dataclass
class CountedFailure:
    failure: KernelFailure
    printed: str  # the first line that reported the failure
    count: int = 0
    ranks: set[int] = field(default_factory=set)
    in_backward: bool = False  # by the host frames that a sanitizer saved at the launch
    node: str | None = None  # the autograd node among those frames


@dataclass
class RaisedError:
    kind: CudaErrorKind
    message: str
    rank: int | None
    stack: PrintedTraceback | None

    @property
    def weight(self) -> tuple[bool, bool]:
        """Ranks the errors: a fatal one outweighs one that a program can survive, and then a traceback decides."""
        return self.kind not in errors.SURVIVABLE, self.stack is not None


class LogFacts:
    def __init__(self, chunks: Iterable[str]) -> None:
        self.failures: dict[KernelFailure, CountedFailure] = {}
        self.error_kinds: set[CudaErrorKind] = set()
        self.raised: dict[int | None, RaisedError] = {}  # each rank's first error that has a traceback, if any has
        self.on_cpu: _ExceptionLine | None = None  # the last of PyTorch's own range errors, whole
        self.aborted = False
        self._rank: int | None = None
        self._stacks: dict[int | None, PrintedTraceback] = {}  # ranks print their tracebacks through each other
        self._exception: _ExceptionLine | None = None  # set if the previous mark named an exception
        self._launch: CountedFailure | None = None  # the report that the next host frames belong to
        for mark in find_marks(clean(chunks)):
            self._add(mark)

    def _add(self, mark: Mark) -> None:
        _, newline, line = mark.before.rpartition("\n")
        if (ranks := _RANK.findall(line)) or newline:
            self._rank = int("".join(ranks[-1])) if ranks else None
        exception, self._exception = self._exception, None
        if mark.kind == "assertion":
            if read := kernels.read_assertion(mark):
                self._count(*read)
        elif mark.kind == "fault":
            counted = self._count(kernels.read_fault(mark), mark.text)
            self._launch = counted if counted and counted.count == 1 else None
        elif mark.kind == "host_frame":
            self._read_host_frame(mark)
        elif mark.kind == "exception":
            self._end_traceback(mark)
        elif mark.kind in errors.BY_PHRASE:
            self._read_error(mark, exception)
        elif mark.kind == "native":
            if _OTHER_ERROR.match(mark.after):
                self._add_error(errors.OTHER, _BOILERPLATE.split(mark.after, 1)[0], None)
        elif mark.kind == "abort":
            self.aborted = True
        elif mark.kind == "traceback":
            self._stacks.pop(self._rank, None)
        elif self._rank in self._stacks or len(self._stacks) < _MOST_RANKS:
            self._stacks.setdefault(self._rank, PrintedTraceback()).add(mark)

    def _count(self, failure: KernelFailure, printed: str) -> CountedFailure | None:
        if (counted := self.failures.get(failure)) is None:
            # Lines garbled by several writers must not use up the room of one that can be read.
            if len(self.failures) >= _MOST_FAILURES * (2 if failure.recognised and failure.whole else 1):
                return None
            counted = self.failures[failure] = CountedFailure(failure, printed)
        counted.count += 1
        if self._rank is not None and len(counted.ranks) < _MOST_RANKS:
            counted.ranks.add(self._rank)
        return counted

    def _read_host_frame(self, mark: Mark) -> None:
        if self._launch is None:
            return
        frame, *rest = re.split(r"===+ *\n", mark.after, maxsplit=1)
        words = kernels.identifiers(frame.replace("\n", ""))
        if "autograd" in words:
            node = next((word for word in words if re.fullmatch(r"[A-Z]\w+Backward[0-9]*", word)), None)
            if node or "evaluate_function" in words:
                self._launch.in_backward = True
                self._launch.node = self._launch.node or node
        if rest:
            self._launch = None

    def _end_traceback(self, mark: Mark) -> None:
        line = mark.before[-120:].rpartition("\n")[2]
        if "except " in line or "raise " in line[-40:]:  # source code that a frame lists
            return
        name = _EXCEPTION_NAME.match(line[::-1])
        heading = (name[0][::-1] if name else "") + mark.text
        stack = self._stacks.pop(self._rank, None)
        if _PYTEST_LISTING.search(mark.before[-600:]):
            stack = None  # the innermost frame's place is yet to come, and an outer one must not pass for it
        self._exception = heading, stack
        if by_cpu_error(message := heading + mark.after[:_LONGEST_MESSAGE].partition("\n")[0].strip()):
            self.on_cpu = message, stack
        if _OTHER_ERROR.match(mark.after):
            self._add_error(errors.OTHER, heading + _BOILERPLATE.split(mark.after, 1)[0], stack)

    def _read_error(self, mark: Mark, exception: _ExceptionLine | None) -> None:
        if re.match(r"""["'] (?:not )?in """, mark.after):  # source code that looks for this error
            return
        if _AVERTED.search("".join(mark.before[-60:].split())):
            return
        kind = errors.BY_PHRASE[mark.kind]
        longest_lead = _LONGEST_MESSAGE if kind is errors.STOPPED else 200
        if exception and len(mark.before) < longest_lead and mark.before.count("\n") <= 1:
            lead, stack = exception[0] + mark.before, exception[1]
        else:
            lead, stack = mark.before.rpartition("\n")[2][-160:], None
        # Other software says "misaligned address" too.
        if mark.kind == "misaligned address" and not re.search(r"(?i)cuda|hip|synchronize", lead):
            return
        rest = "." if kind is errors.STOPPED else _BOILERPLATE.split(mark.after, 1)[0]
        self._add_error(kind, lead + mark.text + rest, stack)

    def _add_error(self, kind: CudaErrorKind, message: str, stack: PrintedTraceback | None) -> None:
        self.error_kinds.add(kind)
        if stack and stack.innermost is None:
            stack = None
        new = RaisedError(kind, " ".join(message[:_LONGEST_MESSAGE].split()), self._rank, stack)
        old = self.raised.get(self._rank)
        if new.weight > old.weight if old else len(self.raised) < _MOST_RANKS:
            self.raised[self._rank] = new
