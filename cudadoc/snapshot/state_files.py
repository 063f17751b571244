"""Where saved state lies, and whose it is: one file for each failure, in a folder that only its owner can enter."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import psutil

from ..support import faults, home, interrupts
from .archive import Archive, StateError

_MAX_AGE = 30 * 24 * 3600
_SCRATCH_NAME = re.compile(r"cudadoc-scratch-(?P<machine>[0-9a-f]{20})-(?P<pid>\d{1,9})-\w{8}")
_KEPT_FREE = 200 * 10**6  # bytes of disk that are left to the user
_CELL_ID = re.compile(rb'"id": ?"([\w-]{1,64})"')
_IDS_KEPT = 200


@dataclasses.dataclass(frozen=True)
class NotebookIdentity:
    """Which notebook a kernel serves. A name is not enough to tell.

    Jupyter gives a renamed notebook's kernel the new name only at a restart, and the old one, often Untitled.ipynb,
    goes to the next new notebook. The kernel's id, the cells' ids and the file's inode say more.
    """

    folder: str  # that the kernel started in
    kernel: str | None  # the same after a restart
    name: str | None  # as the front end gave it
    name_is_current: bool = False  # VS Code starts a new kernel for a new name
    alone: bool = False  # Colab gives each notebook a machine
    path: str | None = None  # of its file, unless that has been renamed
    inode: int | None = None
    cell_ids: list[str] = dataclasses.field(default_factory=list)

    def with_file(self) -> NotebookIdentity:
        """Adds the file that has the notebook's name now."""
        if self.name is None:
            return self
        path = Path(self.name) if Path(self.name).is_absolute() else Path(self.folder, Path(self.name).name)
        return dataclasses.replace(self, path=str(path), inode=_inode(path))

    def as_on_disk(self) -> NotebookIdentity:
        """Adds the ids of the cells in the file, or forgets a path that may be another notebook's by now."""
        if self.path is None or self._is_renamed():
            return dataclasses.replace(self, path=None)
        if self.inode is None:  # a file that has taken the name since is another notebook
            return self
        ids = [*self.cell_ids[-_IDS_KEPT:], *sorted(_ids_in(self.path))[:_IDS_KEPT]]
        return dataclasses.replace(self, inode=_inode(self.path), cell_ids=ids)

    def owns(self, saved: NotebookIdentity) -> bool:
        """Says whether this notebook, as it is on disk, is surely the one that saved a state."""
        is_same_file = self.inode is not None and self.inode == saved.inode
        if self.kernel and self.kernel == saved.kernel:
            is_still_there = saved.path and saved.inode is not None and _inode(saved.path) == saved.inode
            may_be_renamed = not (self.name_is_current or saved.name_is_current or is_still_there)
            return self.name == saved.name or is_same_file or may_be_renamed
        shares_cells = not set(self.cell_ids).isdisjoint(saved.cell_ids)
        if self.name is None and saved.name is None:
            return self.folder == saved.folder and (shares_cells or self.alone or not (self.kernel or saved.kernel))
        if self.path is None or self.path != saved.path:
            return is_same_file and shares_cells  # it was renamed or moved. A copy has the cells, but another inode
        if self.inode is None:  # its file is out of sight
            return shares_cells or self.name_is_current or self.alone
        if saved.inode is None or saved._is_renamed():
            return False
        return shares_cells or not saved.cell_ids or not _ids_in(self.path)

    def resembles(self, saved: NotebookIdentity) -> bool:
        """Says whether this notebook may be the one that saved a state, under a new name or in another kernel."""
        has_same_name = self.inode is None and self.name == saved.name
        return self.folder == saved.folder and (has_same_name or not set(self.cell_ids).isdisjoint(saved.cell_ids))

    def _is_renamed(self) -> bool:
        """Says whether the file has another name in its folder now. An editor that saves it may also replace it."""
        if self.path is None or self.inode in (None, _inode(self.path)):
            return False
        return self.inode in map(_inode, Path(self.path).parent.glob("*.ipynb"))


def _inode(path: str | Path) -> int | None:
    try:
        return Path(path).stat().st_ino
    except (OSError, ValueError):
        return None


def _ids_in(path: str) -> set[str]:
    try:
        return {found.decode() for found in _CELL_ID.findall(Path(path).read_bytes())}
    except (OSError, ValueError):
        return set()


def state_folder() -> Path:
    """Returns the folder of saved state. Raises OSError if it is not the user's own."""
    return home.private_folder("state")


def room(folder: Path) -> int:
    """Returns how many bytes may be written to a folder's disk."""
    return max(0, shutil.disk_usage(folder).free - _KEPT_FREE)


def new_path(notebook: NotebookIdentity) -> Path:
    return state_folder() / f"{_prefix(notebook)}{secrets.token_hex(8)}.state"


def begin(path: Path) -> BinaryIO:
    """Opens the file that becomes `path`. It is locked while any process has it open, which tells readers to wait."""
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


def wait_for_writers(notebook: NotebookIdentity) -> None:
    """Waits for this kernel's writers. One may be left from before a restart that came right after a failure."""
    for path in state_folder().glob(f"{_prefix(notebook)}*.partial"):
        wait_for(path)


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


def _prefix(notebook: NotebookIdentity) -> str:
    return f"{home.key_of(notebook.kernel or notebook.folder)}-"


def find(notebook: NotebookIdentity) -> tuple[list[Path], list[Path]]:
    """Lists a notebook's own states, and those that may be its own: this kernel's first, and the newest first.

    A file that is damaged, or in format 1, counts by its name.
    """
    notebook, prefix = notebook.as_on_disk(), _prefix(notebook)
    format_1 = f"{home.key_of(os.environ.get('JPY_SESSION_NAME') or notebook.folder)}.state"
    ranked = []
    for changed, _, path in _states(state_folder()):
        index = index_of(path) or {}
        # The index has the time of the snapshot. Writers may end in another order than they began.
        ranked.append((path.name.startswith(prefix), index.get("time", changed), changed, path, index))
    own, similar = [], []
    for is_this_kernels, _, _, path, index in sorted(ranked, reverse=True):
        saved = NotebookIdentity(**index["notebook"]) if "notebook" in index else None
        if notebook.owns(saved) if saved else is_this_kernels or path.name == format_1:
            own.append(path)
        elif saved and notebook.resembles(saved):
            similar.append(path)
    return own, similar


def index_of(path: Path) -> dict[str, Any] | None:
    try:
        return Archive(path, read_only=True).index
    except StateError:
        return None


def _states(parent: Path, pattern: str = "*.state") -> list[tuple[float, int, Path]]:
    """Lists the time of the last change, the size and the path of each file."""
    files = []
    for path in parent.glob(pattern):
        with contextlib.suppress(OSError):
            files.append(((status := path.stat()).st_mtime, status.st_size, path))
    return files


def prune(newest: Path, limit: float) -> None:
    """Deletes the states that are too old, then the oldest until the rest fits in `limit` bytes."""
    unwanted: list[Path] = []
    newest_first = sorted(_states(newest.parent), key=lambda each: (each[2] == newest, each[0]), reverse=True)
    for changed, size, path in newest_first:
        if (limit := limit - size) < 0 or time.time() - changed > _MAX_AGE:
            unwanted.append(path)
    for changed, _, path in _states(newest.parent, "*.partial"):  # what a killed writer left
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if time.time() - changed > (10 if sys.platform == "linux" else 600) and _try_lock(file):
                unwanted.append(path)
    for path in set(unwanted) - {newest}:
        with contextlib.suppress(OSError):
            path.unlink()


def variables_in(index: dict[str, Any]) -> set[str]:
    """Names the variables that were saved, apart from imports and private names."""
    return {name for stream in index["streams"].values() for name in stream["names"] if not name.startswith("_")}


class Scratch:
    """A folder for temporary files. It goes with its process, or is swept up by a later one."""

    def __init__(self) -> None:
        self._cleanup: Callable[[], object] | None = None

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
            self._cleanup = weakref.finalize(self, _remove, folder, os.getpid(), _remove_at_death(folder))
        return folder

    def close(self) -> None:
        if self._cleanup:
            self._cleanup()


def _remove(folder: Path, owner: int, lifeline: int) -> None:
    if os.getpid() == owner:  # not in a forked child
        shutil.rmtree(folder, ignore_errors=True)
        os.close(lifeline)


def _remove_at_death(folder: Path) -> int:
    """Leaves a shell that deletes the folder once the returned descriptor is closed, as a killed process's are."""
    watched, lifeline = os.pipe()
    if os.name == "posix":
        command = ["/bin/sh", "-c", 'exec 3<&0; (read _ <&3; rm -rf -- "$0") &', str(folder)]
        with faults.may_fail("watching a scratch folder"):
            silent = subprocess.DEVNULL
            subprocess.run(command, stdin=watched, stdout=silent, stderr=silent, cwd="/", start_new_session=True)
    os.close(watched)
    return lifeline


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
