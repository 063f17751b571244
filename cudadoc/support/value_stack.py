"""Reads the iterators, context managers and closure cells that a running frame holds.

They lie on the interpreter's value stack, which Python does not expose, and an exception drops them as it passes. The
bytecode says which slots are in use, and no other is ever read. Before the first read, a frame with known contents
proves the layout, by comparing addresses and following none.
https://github.com/python/cpython/blob/3.13/Include/internal/pycore_frame.h
"""

import contextlib
import ctypes
import dis
import functools
import sys
from types import CellType, CodeType, FrameType
from typing import Any, NamedTuple

_WORD = ctypes.sizeof(ctypes.c_void_p)
_WORDS_BEFORE_VARIABLES = {(3, 10): 0, (3, 11): 9, (3, 12): 9, (3, 13): 9, (3, 14): 10}
_TAG = 3  # from 3.14, the low bits say how a reference is counted
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_NEVER_FALL_THROUGH = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_F", "JUMP_B", "JUMP_ABSOLUTE")


class Held(NamedTuple):
    blocks: list[Any]  # the iterator of each open `for` and the manager of each open `with`, outermost first
    cells: dict[str, CellType]


class _Slot(NamedTuple):
    depth: int
    is_loop: bool


def read(frame: FrameType) -> Held | None:
    """Returns what a frame holds, or None if that is not known. It must be waiting for a call that it has made."""
    if not is_supported() or (slots := _slots(frame)) is None:
        return None
    names, values = _variables(frame.f_code), []
    for slot in slots:
        value = _object(frame, len(names) + slot.depth)
        values.append(value if slot.is_loop or sys.version_info >= (3, 14) else getattr(value, "__self__", None))
    shared = {*frame.f_code.co_cellvars, *frame.f_code.co_freevars}
    cells = {name: _object(frame, number) for number, name in enumerate(names) if name in shared}
    return Held(values, {name: cell for name, cell in cells.items() if type(cell) is CellType})


@functools.cache
def is_supported() -> bool:
    """Says whether this Python lays its frames out as expected."""
    if sys.implementation.name != "cpython" or sys.version_info[:2] not in _WORDS_BEFORE_VARIABLES:
        return False

    def is_on_callers_stack() -> bool:
        frame = sys._getframe(1)
        first = len(_variables(frame.f_code))
        return [_address(frame, first + slot.depth) for slot in _slots(frame) or () if slot.is_loop] == [id(iterator)]

    iterator = iter([None])
    with contextlib.nullcontext():
        for _ in iterator:
            is_found = is_on_callers_stack()
    return is_found


def _variables(code: CodeType) -> list[str]:
    """Names the slots beneath the stack. From 3.11, a variable that is also a cell has only one."""
    cells = [name for name in code.co_cellvars if sys.version_info < (3, 11) or name not in code.co_varnames]
    return [*code.co_varnames, *cells, *code.co_freevars]


def _address(frame: FrameType, slot: int) -> int:
    if sys.version_info < (3, 11):
        first = id(frame) + FrameType.__basicsize__ - _WORD
    else:
        first = ctypes.c_size_t.from_address(id(frame) + object.__basicsize__ + _WORD).value
    words = _WORDS_BEFORE_VARIABLES[sys.version_info[:2]] + slot
    return ctypes.c_size_t.from_address(first + words * _WORD).value & ~_TAG


def _object(frame: FrameType, slot: int) -> Any:
    return ctypes.cast(address, ctypes.py_object).value if (address := _address(frame, slot)) else None


def _slots(frame: FrameType) -> tuple[_Slot, ...] | None:
    """Returns the open blocks at the frame's instruction. None for code that only an exception leads to."""
    by_offset = _slots_by_offset(frame.f_code)
    return by_offset[max(offset for offset in by_offset if offset <= max(frame.f_lasti, 0))]


@functools.lru_cache(maxsize=256)
def _slots_by_offset(code: CodeType) -> dict[int, tuple[_Slot, ...] | None]:
    """Follows the depth of the stack through the bytecode, to find the blocks that outlast each instruction."""
    steps = list(dis.get_instructions(code))
    numbers = {step.offset: number for number, step in enumerate(steps)}
    found: dict[int, tuple[_Slot, ...] | None] = dict.fromkeys(numbers)
    waiting: list[tuple[int, int, tuple[_Slot, ...]]] = [(0, 0, ())]
    while waiting:
        number, depth, before = waiting.pop()
        if number == len(steps) or found[(step := steps[number]).offset] is not None:
            continue
        after = max(0, depth + dis.stack_effect(step.opcode, step.arg, jump=False))  # a generator starts with a pop
        untouched = after - 1 if step.opname.startswith("CALL") else after
        slots, top = (
            tuple(slot for slot in before if slot.depth < untouched),
            _Slot(depth - 1, step.opname == "FOR_ITER"),
        )
        outer = tuple(slot for slot in slots if not (top.is_loop and slot == top))
        found[step.offset] = slots = (*outer, top) if top.is_loop else slots
        if step.opname in ("BEFORE_WITH", "SETUP_WITH") or (step.opname, step.argrepr) == ("LOAD_SPECIAL", "__exit__"):
            slots = (*slots, top)
        if step.opcode in _JUMPS and not step.opname.startswith("SETUP_"):
            there = depth + dis.stack_effect(step.opcode, step.arg, jump=True)
            waiting.append((numbers[step.argval], there, outer))
        if not step.opname.startswith(_NEVER_FALL_THROUGH):
            waiting.append((number + 1, after, slots))
    return found
