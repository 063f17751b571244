"""Where saved state lies: one file for each failure, in a folder that only its owner can enter."""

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
from typing import Any, BinaryIO, NamedTuple

import psutil

from ..support import faults, home, interrupts
from .archive import Archive, StateError, write_index
from .notebooks import Notebook

_MAX_AGE = 30 * 24 * 3600
_SCRATCH_NAME = re.compile(r"cudadoc-scratch-(?P<machine>[0-9a-f]{20})-(?P<pid>\d{1,9})-\w{8}")
_KEPT_FREE = 200 * 10**6  # bytes of disk that are left to the user


def state_folder() -> Path:
    """Raises OSError if it is not the user's own."""
    return home.private_folder("state")


def room(folder: Path) -> int:
    return max(0, shutil.disk_usage(folder).free - _KEPT_FREE)


def new_path(notebook: Notebook) -> Path:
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


def wait_for_writers(notebook: Notebook) -> None:
    """A kernel that is restarted right after a failure leaves a process behind that is still writing."""
    for path in state_folder().glob(f"{_prefix(notebook)}*.partial"):
        wait_for(path)


def wait_for(path: Path) -> None:
    """Waits until the writer of this state has ended."""
    with contextlib.suppress(FileNotFoundError), open(partial := path.with_suffix(".partial"), "rb") as file:
        while partial.exists() and not _try_lock(file):
            time.sleep(0.02)


def _try_lock(file: BinaryIO) -> bool:
    """False if another has the lock. Where there are no locks, nothing is written in the background."""
    if sys.platform != "linux":
        return True
    import fcntl

    try:
        fcntl.flock(file, (fcntl.LOCK_EX if file.writable() else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _prefix(notebook: Notebook) -> str:
    return f"{home.key_of(notebook.kernel or notebook.folder)}-"


class FoundStates(NamedTuple):
    own: list[Path]  # the newest first, and those of this kernel before others
    beside: list[Path]  # of other kernels in this folder, when notebooks have no names


def find(notebook: Notebook) -> FoundStates:
    """`notebook` has been located. A damaged file counts if its name says that it is this kernel's."""
    found = FoundStates([], [])
    format_1 = f"{home.key_of(os.environ.get('JPY_SESSION_NAME') or notebook.folder)}.state"
    indexes = {path: (changed, index_of(path)) for changed, _, path in _states(state_folder())}
    # Writers may end in another order than they began.
    order = {path: (index["time"] if index else changed, changed) for path, (changed, index) in indexes.items()}
    for path in sorted(indexes, key=lambda path: (path.name.startswith(_prefix(notebook)), order[path]), reverse=True):
        saved = Notebook.of(indexes[path][1] or {})
        if notebook.owns(saved) if saved else path.name == format_1 or path.name.startswith(_prefix(notebook)):
            found.own.append(path)
        elif saved and notebook.is_beside(saved):
            found.beside.append(path)
    return found


def index_of(path: Path) -> dict[str, Any] | None:
    try:
        return Archive(path, read_only=True).index
    except StateError:
        return None


def follow_renaming(notebook: Notebook) -> None:
    """Writes the notebook's new name into what its kernel saved under the old one, which another may take."""
    for path in (home.root() / "state").glob(f"{_prefix(notebook)}*.state"):
        with contextlib.suppress(OSError, StateError):
            index, status = Archive(path, read_only=True).index, path.stat()
            if (
                (saved := Notebook.of(index))
                and saved.name != notebook.name
                and (now := notebook.located()).owns(saved)
            ):
                renamed = dataclasses.replace(now, cell_ids=list(dict.fromkeys(saved.cell_ids + now.cell_ids)))
                with open(path, "ab", buffering=0) as file:
                    try:
                        write_index(file, index | {"notebook": dataclasses.asdict(renamed)})
                        Archive(path, read_only=True)
                    except (OSError, StateError):  # the disk is full
                        file.truncate(status.st_size)
                os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def _states(parent: Path, pattern: str = "*.state") -> list[tuple[float, int, Path]]:
    files = []
    for path in parent.glob(pattern):
        with contextlib.suppress(OSError):
            files.append(((status := path.stat()).st_mtime, status.st_size, path))
    return files


def prune(newest: Path, limit: float) -> None:
    """Deletes the states that are too old, then the oldest until the rest fits in `limit` bytes."""
    unwanted: list[Path] = []
    for changed, size, path in sorted(
        _states(newest.parent), key=lambda each: (each[2] == newest, each[0]), reverse=True
    ):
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
            folder = Path(tempfile.mkdtemp(prefix=_scratch_name(), dir=parent))
            self._cleanup = weakref.finalize(self, _remove, folder, os.getpid(), _remove_at_death(folder))
        return folder

    def remove(self, name: str) -> None:
        if self._cleanup:
            with contextlib.suppress(OSError):  # there is none, or Windows has it mapped
                (self.folder / name).unlink()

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


def _scratch_name() -> str:
    """A prefix for temporary folders, by which `sweep` knows whose they are."""
    return f"cudadoc-scratch-{_machine()}-{os.getpid()}-"


def sweep(parent: Path) -> None:
    """Deletes the temporary folders of this machine's kernels that are gone, and old ones of other machines."""
    for folder in parent.glob("cudadoc-scratch-*"):
        if (named := _SCRATCH_NAME.fullmatch(folder.name)) and not folder.is_symlink():
            with contextlib.suppress(FileNotFoundError):  # another kernel swept it
                is_old = time.time() - folder.stat().st_mtime > _MAX_AGE
                if not psutil.pid_exists(int(named["pid"])) if named["machine"] == _machine() else is_old:
                    shutil.rmtree(folder, ignore_errors=True)


def _machine() -> str:
    """A home folder can be shared by hosts and containers, each with its own process ids."""
    return home.key_of(f"{socket.gethostname()} {os.path.realpath('/proc/self/ns/pid').rpartition('/')[2]}")
