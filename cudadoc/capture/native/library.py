"""The compiled check, loaded: hands it the table of rules, and reads what it has counted."""

import atexit
import ctypes
import functools
from ctypes import c_char_p, c_int64
from pathlib import Path
from typing import Any

import torch
from wrapt import when_imported

from ...support import torch_internals
from .. import context, static_cache
from ..rules import Rule, covered_operators
from ..runs import RunKey

TORCH = Path(torch.__file__).parent
# What `torch.cuda.set_sync_debug_mode` sets. Its header needs the CUDA toolkit, so it is found by its symbol.
_SYNC_DEBUG_MODE = "_ZZN3c104cuda13warning_stateEvE14warning_state_"

_PYTHON_ONLY, _ALONG_DIM, _ONE_PER_DIM, _WEIGHTS, _PROBABILITIES = range(5)  # check.cpp's Form
# These two rules are not data, so check.cpp states them again. It must never be more lenient than they are.
_FORMS_OF_REALS = {"multinomial": _WEIGHTS, "binary_cross_entropy": _PROBABILITIES}


class _NativeRule(ctypes.Structure):
    _names = "form", "index_at", "table_at", "dim", "dim_at", "wraps", "ignore_at", "counts_by_table"
    _fields_ = tuple((name, c_int64) for name in _names)


class SharedCounts(ctypes.Structure):
    """check.cpp's Shared: whether all calls, or one operator's, are left to Python, and counts of the other calls."""

    _fields_ = tuple((name, c_int64) for name in ("paused", "left_to_python", "checks", "waits", "nanoseconds"))


def _as_data(rule: Rule) -> _NativeRule:
    if (bounds := rule.bounds) is None:
        return _NativeRule(_FORMS_OF_REALS.get(rule.call, _PYTHON_ONLY))
    form = _ONE_PER_DIM if bounds.one_per_dim else _ALONG_DIM
    dim_at, ignore_at = (-1 if at is None else at for at in (bounds.dim_at, bounds.ignore_at))
    by_table = bounds.kind == "token"
    return _NativeRule(form, bounds.index_at, bounds.table_at, bounds.dim, dim_at, bounds.wraps, ignore_at, by_table)


def native_operators() -> dict[Any, Rule]:
    """Returns every operator with a rule and a kernel of its own. A call that one of them makes then skips Python."""
    has_kernel = torch_internals.has_kernel_for_key
    return {
        each: rule for each, rule in covered_operators() if not has_kernel(each.name(), "CompositeImplicitAutograd")
    }


class NativeLibrary:
    """The loaded check, paused at first. It stays until Python exits. The Python kernels must be registered before."""

    def __init__(self, path: Path, on_cpu: bool = False) -> None:
        self._functions = functions = ctypes.PyDLL(str(path))  # with the GIL, so no Python thread starts an operator
        functions.cudadoc_install.restype = c_char_p
        functions.cudadoc_runs.argtypes, functions.cudadoc_runs.restype = (c_int64,) * 4, c_int64
        self.shared = SharedCounts.in_dll(functions, "cudadoc_shared")
        self._wanted = False
        self.shared.paused, self.shared.left_to_python = True, -1
        sync_debug_mode = ctypes.c_int.in_dll(ctypes.CDLL(str(TORCH / "lib" / "libc10_cuda.so")), _SYNC_DEBUG_MODE)
        functions.cudadoc_begin(ctypes.byref(sync_debug_mode), on_cpu)
        rules = {operator.name(): _as_data(rule) for operator, rule in native_operators().items()}
        self._numbers = {name: number for number, name in enumerate(rules)}
        names, _, overloads = zip(*(name.encode().partition(b".") for name in rules), strict=True)
        texts, data = c_char_p * len(rules), (_NativeRule * len(rules))(*rules.values())
        atexit.register(functions.cudadoc_remove)  # before torch removes the Python kernels
        if reason := functions.cudadoc_install(c_int64(len(rules)), texts(*names), texts(*overloads), data):
            raise RuntimeError(reason.decode())
        cache_write = self._numbers[static_cache.WRITE]  # Python checks those with fewer waits
        when_imported(static_cache.MODULE)(lambda _: setattr(self.shared, "left_to_python", cache_write))
        when_imported("torch.distributed.distributed_c10d")(self._follow_process_group)

    def use(self, wanted: bool) -> None:
        """Pauses the check or lets it work. It stays paused while the process group has other ranks."""
        self._wanted = wanted
        self.shared.paused = not wanted or context.has_other_ranks()

    def runs(self, key: RunKey) -> int:
        """Counts the calls that it has let through since `forget_runs`. An address of 0 is any table."""
        operator, high, device, address = key
        number = self._numbers.get(operator, -1)
        return int(self._functions.cudadoc_runs(number, -1 if high is None else int(high), device, address))

    def forget_runs(self) -> None:
        self._functions.cudadoc_forget_runs()

    def _follow_process_group(self, module: Any) -> None:
        """Hooks each change of the default process group, which only Python knows of."""
        original = getattr(module, torch_internals.SETS_PROCESS_GROUP)

        def update(*args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            self.use(self._wanted)

        setattr(module, torch_internals.SETS_PROCESS_GROUP, update)


load = functools.cache(NativeLibrary)  # once for the process
