"""Where cudadoc keeps its files."""

import contextlib
import hashlib
import os
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def root() -> Path:
    if chosen := os.environ.get("CUDADOC_HOME"):
        return Path(chosen).expanduser().absolute()
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA", Path.home())) / "cudadoc"
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Caches" / "cudadoc"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cudadoc"


def private_folder(name: str) -> Path:
    """Returns a folder under the root that only this user can enter, making it if need be. May raise OSError."""
    root().mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = root() / name
    folder.mkdir(mode=0o700, exist_ok=True)
    require_own(folder.stat(), folder)
    return folder


def require_own(status: os.stat_result, path: Path) -> None:
    """Raises PermissionError if another user could have written the file. Saved state runs code when it is loaded."""
    if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)):
        raise PermissionError(f"{path} belongs to another user, or others can write to it")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Writes a file that only its owner can read. It takes the place of `path` whole, or not at all."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=path.name + ".", suffix=".partial")
    try:
        with open(descriptor, "w+b") as file:
            yield file
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


def key_of(name: str) -> str:
    """Returns a file name for whatever belongs to this notebook or script, under this root."""
    return hashlib.sha256(os.fsencode(f"{root()}\0{name}")).hexdigest()[:20]
