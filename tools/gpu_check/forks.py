"""Many failures for one import of torch: a trial forks for each, before it has started CUDA itself."""

from __future__ import annotations

import ctypes
import os
import pickle
import re
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import torch._dynamo  # noqa: F401  These two take seconds, so they are imported once, before the forks.

import cudadoc.notebook.session  # noqa: F401
from cudadoc.capture import context
from cudadoc.selfcheck import describe_ending

_SECONDS = 90


class Forked(NamedTuple):
    status: int
    value: Any  # what the function returned, if the status is 0
    errors: str

    @property
    def assertions(self) -> list[str]:
        return [line for line in self.errors.splitlines() if " Assertion `" in line]

    def assertion_text(self) -> str:
        """The first line without its folder and thread, and how many there are."""
        if not (lines := self.assertions):
            return "no assertion text"
        first = re.sub(r"^\S*/|block: \[.*?\], thread: \[.*?\] ", "", lines[0])
        return f"{len(lines):,} x {first}"

    def ending(self) -> str:
        return describe_ending(self.status, self.errors)


def forked(function: Callable[..., object], *arguments: object) -> Forked:
    with tempfile.TemporaryFile() as errors, tempfile.TemporaryFile() as answer:
        if not (child := os.fork()):
            status = 1
            try:
                os.dup2(errors.fileno(), 2)
                signal.alarm(_SECONDS)
                pickle.dump(function(*arguments), answer)
                answer.flush()
                status = 0
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stderr.flush()
                ctypes.CDLL(None).fflush(None)
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        errors.seek(0)
        answer.seek(0)
        return Forked(status, None if status else pickle.load(answer), errors.read().decode(errors="replace"))


def was_stopped(raised: BaseException | None) -> bool:
    return "device-side assert" in str(raised) and context.failure() is None


def first_line(error: BaseException | None) -> str:
    return "" if error is None else f"{type(error).__name__}: {error}".partition("\n")[0]
