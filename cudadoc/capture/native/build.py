"""Runs in a child process: compiles the check, tries it, and only then gives it its name in the cache."""

from __future__ import annotations

import fcntl
import subprocess
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from ...support import children, torch_internals, warning_filter
from ..rules import covered_operators
from . import cache
from .library import TORCH, Library

_COMPILE_SECONDS = 1800


def main() -> None:
    children.make_expendable()
    library = cache.library_path()
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # another kernel may be at it
        if not library.exists():
            untried = library.with_suffix(".untried")
            _compile(untried)
            _try(untried)
            untried.chmod(0o700)
            untried.replace(library)
    for log in library.parent.glob(f"{library.stem}.*.log"):  # the kernel that started a build may have gone since
        log.unlink(missing_ok=True)


def _compile(output: Path) -> None:
    abi = int(torch.compiled_with_cxx11_abi())
    options = ["-std=c++20", "-O2", "-shared", "-fPIC", "-pipe", "-s", f"-D_GLIBCXX_USE_CXX11_ABI={abi}"]
    options += ["-isystem", f"{TORCH}/include", "-isystem", f"{TORCH}/include/torch/csrc/api/include"]
    command = [str(cache.compiler()), *options, str(cache.SOURCE), f"-L{TORCH}/lib", "-lc10", "-ltorch_cpu"]
    subprocess.run([*command, "-o", str(output)], check=True, timeout=_COMPILE_SECONDS)


class _ReachedPython(Exception):
    pass


def _try(path: Path) -> None:
    """On CPU tensors. Good calls must give their results without Python, and bad ones must reach it."""
    table, ids = torch.arange(12.0).view(4, 3).requires_grad_(), torch.tensor([2, 0, 1, 2])

    def results(shift: int) -> list[Any]:
        return [
            lambda: F.embedding(ids + 2 * shift, table),
            lambda: table[ids.repeat(5000) - 5 * shift],
            lambda: table.gather(1, (ids + shift)[:, None].expand(4, 2)),
            lambda: torch.autograd.grad(F.cross_entropy(table, ids + shift), table)[0],
            lambda: torch.multinomial(torch.tensor([[0.0, 1.0 - shift]]), 1),
            lambda: F.binary_cross_entropy(table / 11 + shift, table.detach() / 11),
        ]

    def python_kernel(*_: Any, **__: Any) -> None:
        raise _ReachedPython

    expected = [call() for call in results(0)]
    kernels = torch.library.Library("aten", "IMPL")
    for operator, _ in covered_operators():
        if not torch_internals.has_kernel_for_key(operator.name(), "CompositeImplicitAutograd"):
            kernels.impl(operator, python_kernel, "BackendSelect")
    library = Library(path, on_cpu=True)
    library.shared.paused = False
    _require(all(torch.equal(call(), result) for call, result in zip(results(0), expected, strict=True)), "good calls")
    _require(all(map(_reaches_python, results(1))), "bad calls")
    with warning_filter.ignoring():
        torch_internals.set_sync_debug_mode(1)
        _require(_reaches_python(results(0)[0]), "set_sync_debug_mode")
        torch_internals.set_sync_debug_mode(0)
    library.shared.paused = True
    _require(_reaches_python(results(0)[0]), "pausing")


def _reaches_python(call: Any) -> bool:
    try:
        call()
    except _ReachedPython:
        return True
    return False


def _require(condition: bool, part: str) -> None:
    if not condition:
        raise RuntimeError(f"The trial of {part} failed")
