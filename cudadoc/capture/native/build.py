"""Builds the check in a child process: compiles it, tries it, and only then gives it its name in the cache."""

import contextlib
import hashlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from ...support import children, home, torch_internals, warning_filter
from .library import TORCH, NativeLibrary, native_operators

SOURCE = Path(__file__).with_name("check.cpp")
_COMPILE_SECONDS = 1800
_RETRY_SECONDS = 24 * 3600
# The child leaves the kernel's process group, which each interrupt is sent to, and steps back before it imports torch.
_CHILD = "import os; os.setpgid(0, 0); os.nice({nice}); from {package}.build import main; main()"


def library_path() -> Path:
    """Returns where the check for this torch is cached. Raises OSError if the user has no folder of their own."""
    built = (TORCH / "lib" / "libtorch_cpu.so").stat()
    identity = f"{torch.__version__} {torch.version.git_version} {built.st_size} {sys.implementation.cache_tag}"
    key = hashlib.sha256(identity.encode() + SOURCE.read_bytes()).hexdigest()[:20]
    if chosen := os.environ.get("CUDADOC_NATIVE_CACHE"):
        folder = Path(chosen).absolute()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        home.require_own(folder.stat(), folder)
    else:
        folder = home.private_folder("native")
    return folder / f"{key}.so"


def compiler() -> str | None:
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "c++", "clang++"]
    return next(filter(None, map(shutil.which, names)), None)


def failure_path(library: Path) -> Path:
    return library.with_suffix(".failed")


def has_failed_lately(library: Path) -> bool:
    """Says whether a build failed in the last day. If so, it is not tried again."""
    failure = failure_path(library)
    return failure.exists() and time.time() - failure.stat().st_mtime < _RETRY_SECONDS


class NativeBuild:
    """The child process, started. It sees no GPU, and has the lowest priority unless it is `awaited`."""

    def __init__(self, library: Path, awaited: bool = False) -> None:
        self._library, self._parent = library, os.getpid()
        self._log = library.with_suffix(f".{os.getpid()}.log")
        # The notebook's own folder may have a file that is named like a module.
        paths = [path for path in sys.path if os.path.isabs(path) and path != os.getcwd()] + [str(SOURCE.parents[3])]
        variables = {"PYTHONPATH": os.pathsep.join(paths), "CUDADOC_NATIVE_CACHE": str(library.parent)}
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _CHILD.format(nice=0 if awaited else 19, package=__package__)],
                cwd=library.parent,
                env=os.environ | variables | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def has_ended(self, wait: bool = False) -> bool:
        """Says whether the child has ended. If it failed, its output is moved to `failure_path`."""
        status = self._process.wait() if wait else self._process.poll()
        if status is None:
            return False
        if self._library.exists() or -status in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
            self._log.unlink(missing_ok=True)
        else:
            self._log.replace(failure_path(self._library))
        return True

    def stop(self) -> None:
        if os.getpid() == self._parent:
            if self._process.poll() is None:
                with contextlib.suppress(ProcessLookupError):  # it has no group of its own yet, and no compiler
                    os.killpg(self._process.pid, signal.SIGTERM)
                self._process.kill()
            self.has_ended(wait=True)


def main() -> None:
    """Does the work of the child process."""
    import fcntl

    children.make_expendable()
    library = library_path()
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
    command = [str(compiler()), *options, str(SOURCE), f"-L{TORCH}/lib", "-lc10", "-ltorch_cpu"]
    subprocess.run([*command, "-o", str(output)], check=True, timeout=_COMPILE_SECONDS)


class _ReachedPython(Exception):
    pass


def _try(path: Path) -> None:
    """Tries the library on CPU tensors. Good calls must give their results without Python; bad ones must reach it."""
    table, ids = torch.arange(12.0).view(4, 3).requires_grad_(), torch.tensor([2, 0, 1, 2])

    def calls(shift: int) -> list[Callable[[], Any]]:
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

    expected = [call() for call in calls(0)]
    kernels = torch.library.Library("aten", "IMPL")
    for operator in native_operators():
        kernels.impl(operator, python_kernel, "BackendSelect")
    library = NativeLibrary(path, on_cpu=True)
    library.use(True)
    _require(all(torch.equal(call(), result) for call, result in zip(calls(0), expected, strict=True)), "good calls")
    _require(all(map(_reaches_python, calls(1))), "bad calls")
    with warning_filter.ignoring():
        torch_internals.set_sync_debug_mode(1)
        _require(_reaches_python(calls(0)[0]), "set_sync_debug_mode")
        torch_internals.set_sync_debug_mode(0)
    library.use(False)
    _require(_reaches_python(calls(0)[0]), "pausing")


def _reaches_python(call: Any) -> bool:
    try:
        call()
    except _ReachedPython:
        return True
    return False


def _require(condition: bool, part: str) -> None:
    if not condition:
        raise RuntimeError(f"The trial of {part} failed")
