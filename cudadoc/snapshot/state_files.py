"""Where saved state lies, and whose it is: one file for each failure, in a folder that only its owner can enter."""

import contextlib
import functools
import os
import re
import secrets
import shutil
import socket
import sys
import tempfile
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import psutil

from ..support import home, interrupts
from .archive import Archive, StateError

_MAX_AGE = 30 * 24 * 3600
_SCRATCH_NAME = re.compile(r"cudadoc-scratch-(?P<machine>[0-9a-f]{20})-(?P<pid>\d{1,9})-\w{8}")
_KEPT_FREE = 200 * 10**6  # bytes of disk that are left to the user
_CELL_ID = re.compile(rb'"id": ?"([\w-]{1,64})"')
States = dict[Path, dict[str, Any]]  # each file's index, which is empty if the file is damaged


class NotebookIdentity:
    """Which notebook a kernel serves. The kernel's id is the same after a restart.

    A name is not enough to tell. Jupyter gives a renamed notebook's kernel the new name only at a restart, and the old
    one, often Untitled.ipynb, goes to the next new notebook. VS Code's name is current, and on Colab it is `alone`.
    """

    def __init__(self, folder: str, kernel: str | None, name: str | None, name_is_current: bool, alone: bool) -> None:
        self.folder, self.kernel, self._name_is_current, self._alone = folder, kernel, name_is_current, alone
        self.path = name and (name if os.path.isabs(name) else os.path.join(folder, os.path.basename(name)))
        self.cell_ids = _ids_in(self.path)  # the cells that run are added
        self._prefix = f"{home.key_of(kernel or folder)}-"

    def facts(self) -> dict[str, Any]:
        """Returns what a state's index says of its notebook."""
        return {"folder": self.folder, "kernel": self.kernel, "path": self.path, "cell_ids": sorted(self.cell_ids)}

    def new_path(self) -> Path:
        return state_folder() / f"{self._prefix}{secrets.token_hex(8)}.state"

    def wait_for_writers(self) -> None:
        """Waits for this kernel's writers. One may be left from before a restart that came right after a failure."""
        for path in state_folder().glob(f"{self._prefix}*.partial"):
            wait_for(path)

    def states(self) -> tuple[States, States]:
        """Finds this notebook's own states, and those that may be its own: this kernel's first, and the newest first.

        A file that is damaged, or in format 1, counts by its name.
        """
        format_1 = f"{home.key_of(os.environ.get('JPY_SESSION_NAME') or self.folder)}.state"
        ranked, own, similar = [], {}, {}
        for changed, _, path in _files(state_folder(), "*.state"):
            index = {}
            with contextlib.suppress(StateError):
                index = Archive(path, read_only=True).index
            # The index has the time of the snapshot. Writers may end in another order than they began.
            ranked.append((path.name.startswith(self._prefix), index.get("time", changed), changed, path, index))
        for is_this_kernels, _, _, path, index in sorted(ranked, reverse=True):
            if self._owns(saved) if (saved := index.get("notebook")) else is_this_kernels or path.name == format_1:
                own[path] = index
            elif saved and self._resembles(saved):
                similar[path] = index
        return own, similar

    def _owns(self, saved: dict[str, Any]) -> bool:
        """Says whether this notebook is surely the one that saved a state."""
        if self.kernel and self.kernel == saved["kernel"]:
            is_still_there = not _ids_in(saved["path"]).isdisjoint(saved["cell_ids"])
            return self.path == saved["path"] or not (self._name_is_current or is_still_there)  # it was renamed
        if self.path != saved["path"] or not (self.path or self.folder == saved["folder"]):
            return False
        if self.path and os.path.exists(self.path):  # its cells have ids, unless its format is an old one
            return not (ids := _ids_in(self.path)) or not ids.isdisjoint(saved["cell_ids"])
        is_only_one = self._alone or self._name_is_current or not (self.kernel or saved["kernel"])
        return is_only_one or not self.cell_ids.isdisjoint(saved["cell_ids"])

    def _resembles(self, saved: dict[str, Any]) -> bool:
        """Says whether this notebook may be the one that saved a state, under a new name or in another kernel."""
        has_same_name = (self.folder, self.path) == (saved["folder"], saved["path"]) and not _ids_in(self.path)
        return has_same_name or not self.cell_ids.isdisjoint(saved["cell_ids"])


def _ids_in(path: str | None) -> set[str]:
    """Reads the ids of the cells in a notebook's file."""
    try:
        return {found.decode() for found in _CELL_ID.findall(Path(path or "").read_bytes())}
    except (OSError, ValueError):
        return set()


def state_folder() -> Path:
    """Returns the folder of saved state. Raises OSError if it is not the user's own."""
    return home.private_folder("state")


def room(folder: Path) -> int:
    """Returns how many bytes may be written to a folder's disk."""
    return max(0, shutil.disk_usage(folder).free - _KEPT_FREE)


def begin(path: Path) -> BinaryIO:
    """Opens a partial file beside `path`. It is locked while any process has it open, which tells readers to wait."""
    file = open(path.with_suffix(".partial"), "x+b", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
    _try_lock(file)
    return file


def complete(file: BinaryIO, path: Path) -> None:
    file.flush()
    if sys.platform == "win32":  # an open file cannot be renamed
        file.close()
    os.replace(file.name, path)


def abandon(file: BinaryIO) -> None:
    with contextlib.suppress(OSError):
        file.close()
    with contextlib.suppress(OSError):
        os.unlink(file.name)


def wait_for(path: Path) -> None:
    """Waits until the writer of this state has ended."""
    with contextlib.suppress(FileNotFoundError), open(partial := path.with_suffix(".partial"), "rb") as file:
        while partial.exists() and not _try_lock(file):
            time.sleep(0.02)


def _try_lock(file: BinaryIO) -> bool:
    """Locks a file, unless another process has. Outside Linux nothing is written in the background, or locked."""
    if sys.platform != "linux":
        return True
    import fcntl

    try:
        fcntl.flock(file, (fcntl.LOCK_EX if file.writable() else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _files(parent: Path, pattern: str) -> list[tuple[float, int, Path]]:
    """Lists the time of the last change, the size and the path of each file."""
    files = []
    for path in parent.glob(pattern):
        with contextlib.suppress(OSError):
            files.append(((status := path.stat()).st_mtime, status.st_size, path))
    return files


def prune(newest: Path, limit: float) -> None:
    """Deletes the states that are too old, then the oldest until the rest fits in `limit` bytes."""
    limit -= newest.stat().st_size
    for changed, size, path in sorted(_files(newest.parent, "*.state"), reverse=True):
        if path != newest and ((limit := limit - size) < 0 or time.time() - changed > _MAX_AGE):
            with contextlib.suppress(OSError):
                path.unlink()
    for changed, _, path in _files(newest.parent, "*.partial"):  # what a killed writer left
        with contextlib.suppress(OSError):
            with open(path, "rb") as file:
                is_left = time.time() - changed > (10 if sys.platform == "linux" else 600) and _try_lock(file)
            if is_left:
                path.unlink()


class Scratch:
    """A folder for temporary files. It goes with its process, or is swept up by a later one."""

    _cleanup: Callable[[], object] | None = None

    @functools.cached_property
    def folder(self) -> Path:
        try:
            parent = home.private_folder("scratch")
            parent = parent if room(parent) else Path(tempfile.gettempdir())
        except OSError:
            parent = Path(tempfile.gettempdir())
        sweep(parent)
        with interrupts.deferred():
            folder = Path(tempfile.mkdtemp(prefix=f"cudadoc-scratch-{_machine()}-{os.getpid()}-", dir=parent))
            self._cleanup = weakref.finalize(self, _remove, folder, os.getpid())
        return folder

    def close(self) -> None:
        if self._cleanup:
            self._cleanup()


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # not in a forked child
        shutil.rmtree(folder, ignore_errors=True)


def sweep(parent: Path) -> None:
    """Deletes the temporary folders of this machine's kernels that are gone, and old ones of other machines."""
    for folder in parent.glob("cudadoc-scratch-*"):
        if (named := _SCRATCH_NAME.fullmatch(folder.name)) and not folder.is_symlink():
            with contextlib.suppress(FileNotFoundError):  # another kernel swept it
                is_old = time.time() - folder.stat().st_mtime > _MAX_AGE
                if not psutil.pid_exists(int(named["pid"])) if named["machine"] == _machine() else is_old:
                    shutil.rmtree(folder, ignore_errors=True)


def _machine() -> str:
    """Names this host or container. Several can share a home folder, each with its own process ids."""
    return home.key_of(f"{socket.gethostname()} {os.path.realpath('/proc/self/ns/pid').rpartition('/')[2]}")
