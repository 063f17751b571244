"""The compiled check, loaded: hands it the table of rules, and reads what it has counted."""

from __future__ import annotations

import atexit
import ctypes
import enum
import functools
from ctypes import c_char_p, c_int64
from pathlib import Path

import torch

from ...support import torch_internals
from ...support.imports import when_imported
from .. import static_cache
from ..rules import Rule, covered_operators
from ..runs import Key

TORCH = Path(torch.__file__).parent
# What `torch.cuda.set_sync_debug_mode` sets. Its header needs the CUDA toolkit, so it is found by its symbol.
_SYNC_DEBUG_MODE = "_ZZN3c104cuda13warning_stateEvE14warning_state_"


class _Form(enum.IntEnum):
    PYTHON_ONLY = 0
    ALONG_DIM = 1
    ONE_PER_DIM = 2
    WEIGHTS = 3
    PROBABILITIES = 4


# These two rules are not data, so check.cpp states them again. It must never be more lenient than they are.
_FORMS_OF_REALS = {"multinomial": _Form.WEIGHTS, "binary_cross_entropy": _Form.PROBABILITIES}


class _Rule(ctypes.Structure):
    _fields_ = tuple(
        (name, c_int64)
        for name in ("form", "index_at", "table_at", "dim", "dim_at", "wraps", "ignore_at", "counts_by_table")
    )


class Shared(ctypes.Structure):
    """While `paused`, every call goes to Python, as one operator's always may. The rest count those that did not."""

    _fields_ = tuple((name, c_int64) for name in ("paused", "left_to_python", "checks", "waits", "nanoseconds"))


def _as_data(rule: Rule) -> _Rule:
    if (bounds := rule.bounds) is None:
        return _Rule(_FORMS_OF_REALS.get(rule.call, _Form.PYTHON_ONLY))
    form = _Form.ONE_PER_DIM if bounds.one_per_dim else _Form.ALONG_DIM
    dim_at, ignore_at = (-1 if at is None else at for at in (bounds.dim_at, bounds.ignore_at))
    by_table = bounds.kind == "token"
    return _Rule(form, bounds.index_at, bounds.table_at, bounds.dim, dim_at, bounds.wraps, ignore_at, by_table)


class Library:
    """It starts paused. It stays in front of the Python kernels, which must be registered first, until Python exits."""

    def __init__(self, path: Path, on_cpu: bool = False) -> None:
        self._functions = functions = ctypes.PyDLL(str(path))  # with the GIL, so no Python thread starts an operator
        functions.cudadoc_install.restype = c_char_p
        functions.cudadoc_runs.argtypes, functions.cudadoc_runs.restype = (c_int64,) * 4, c_int64
        self.shared = Shared.in_dll(functions, "cudadoc_shared")
        self.shared.paused, self.shared.left_to_python = True, -1
        self.sync_debug_mode = ctypes.c_int.in_dll(ctypes.CDLL(str(TORCH / "lib" / "libc10_cuda.so")), _SYNC_DEBUG_MODE)
        functions.cudadoc_begin(ctypes.byref(self.sync_debug_mode), on_cpu)
        # It goes in front of all of them, so that those which another calls are not checked again in Python.
        rules = {
            operator.name(): _as_data(rule)
            for operator, rule in covered_operators()
            if not torch_internals.has_kernel_for_key(operator.name(), "CompositeImplicitAutograd")
        }
        self._numbers = {name: number for number, name in enumerate(rules)}
        names, _, overloads = zip(*(name.encode().partition(b".") for name in rules), strict=True)
        texts, data = c_char_p * len(rules), (_Rule * len(rules))(*rules.values())
        atexit.register(functions.cudadoc_remove)  # before torch removes the Python kernels
        if reason := functions.cudadoc_install(c_int64(len(rules)), texts(*names), texts(*overloads), data):
            raise RuntimeError(reason.decode())
        cache_write = self._numbers[static_cache.WRITE]  # Python checks those with fewer waits
        when_imported(static_cache.MODULE, lambda _: setattr(self.shared, "left_to_python", cache_write))

    def runs(self, key: Key) -> int:
        """How many calls it has let through since `forget_runs`. An address of 0 is any table."""
        operator, high, device, address = key
        number = self._numbers.get(operator, -1)
        return int(self._functions.cudadoc_runs(number, -1 if high is None else int(high), device, address))

    def forget_runs(self) -> None:
        self._functions.cudadoc_forget_runs()


load = functools.cache(Library)  # once for the process
