"""Where the compiled check for this build of torch is kept, and the child process that puts it there."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

from ...support import home
from .library import TORCH

SOURCE = Path(__file__).with_name("check.cpp")
_RETRY_SECONDS = 24 * 3600
# The child leaves the kernel's process group, which each interrupt is sent to, and steps back before it imports torch.
_CHILD = "import os; os.setpgid(0, 0); os.nice({nice}); from {package}.build import main; main()"


def library_path() -> Path:
    """It exists only once it has passed its trial. Raises OSError if the user has no folder of their own."""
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
    """Or each new kernel would spend a compile on the same failure."""
    failure = failure_path(library)
    return failure.exists() and time.time() - failure.stat().st_mtime < _RETRY_SECONDS


class Builder:
    """Starts the child process. It sees no GPU, and has the lowest priority unless it is `awaited`."""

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
        """After a failure, the child's output is kept at `failure_path`."""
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
