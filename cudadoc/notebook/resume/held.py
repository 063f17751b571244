"""Holds what a stop's error would drop on its way out of the cell: the iterators and contexts of the open blocks."""

import itertools
import sys
import threading
import traceback
import weakref
from types import FrameType
from typing import NamedTuple

from ...capture import errors
from ...program.adapters import lightning
from ...support import faults, torch_internals, value_stack

_RUNS_A_CELL = "run_code"  # of IPython's shell


class Refusal(Exception):
    """The cell cannot go on exactly. The text is a clause that says why."""


class AtStop(NamedTuple):
    instruction: int
    line: int
    held: value_stack.Held | None
    lightning_run: lightning.Run | None


# By the id of each frame, since a frame would keep the error alive.
_frames: weakref.WeakKeyDictionary[BaseException, dict[int, AtStop]] = weakref.WeakKeyDictionary()


def install() -> None:
    errors.on_created.append(_note_stop)


def remove() -> None:
    errors.on_created.remove(_note_stop)
    release()


def release() -> None:
    """Lets go of what is held for the errors that the program still has."""
    _frames.clear()


def take(stop: BaseException) -> dict[int, AtStop]:
    """Returns the state of the main thread's frames when the error was made, by their ids."""
    return _frames.pop(stop, {})


def _note_stop(error: BaseException) -> None:
    with faults.optional("holding the loops at a stop"):
        main = threading.main_thread()
        is_main = threading.current_thread() is main
        top = sys._getframe(1) if is_main else sys._current_frames()[main.ident or 0]
        if is_main or top.f_code is torch_internals.run_backward.__code__:  # which waits for autograd's thread
            stack = itertools.takewhile(lambda pair: pair[0].f_code.co_name != _RUNS_A_CELL, traceback.walk_stack(top))
            _frames[error] = {id(it): _at_stop(it, line) for it, line in stack}


def _at_stop(frame: FrameType, line: int) -> AtStop:
    found = value_stack.read(frame)
    return AtStop(frame.f_lasti, line, found, lightning.run_in(frame, found.blocks) if found else None)
