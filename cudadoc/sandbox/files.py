"""Sends Python's own file functions through the overlay. Everything in the standard library builds on these."""

import contextlib
import errno
import functools
import genericpath
import io
import itertools
import os
import sys
from collections.abc import Callable
from stat import S_IRWXU, S_ISDIR, S_ISLNK, S_ISREG
from typing import Any

from .overlay import Node, Overlay, mode_of, os_error, place_of
from .patching import Function, Replacements, real, stand_in_class

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_NO_FOLLOW = getattr(os, "O_NOFOLLOW", 0)
_FLAGS_BY_MODE = {"w": os.O_CREAT | os.O_TRUNC, "a": os.O_CREAT, "x": os.O_CREAT | os.O_EXCL, "+": os.O_RDWR}
_OF_TWO_PATHS = ("rename", "replace", "link", "symlink")
_FUNCTIONS = {  # of `os`, by the method that replaces them. The last have one each
    "inspect": "stat lstat readlink statvfs pathconf getxattr listxattr",
    "alter": "chmod lchmod fchmod chown lchown fchown chflags lchflags utime setxattr removexattr mkdir mkfifo mknod",
    "": "open access listdir scandir chdir getcwd getcwdb truncate unlink remove rmdir rename replace link symlink",
}


def replacements(overlay: Overlay) -> Replacements:
    """Returns a replacement for `open`, for `io.FileIO`, and for each function of `os` that takes a path."""
    calls = _OverlayCalls(overlay)
    found: Replacements = [(real.open_file, _naming_errors(calls.open_file)), (io.FileIO, calls.file_io(io.FileIO))]
    for general, names in _FUNCTIONS.items():
        for name in [name for name in names.split() if hasattr(os, name)]:
            call = functools.partial(getattr(calls, general), name) if general else getattr(calls, name)
            found.append((getattr(os, name), _naming_errors(call, 2 if name in _OF_TWO_PATHS else 1)))
    if os.name == "nt":  # there, these functions are native and bypass the others
        vars(sys.modules["_winapi"]).pop("CopyFile2", None)  # without it, shutil.copy2 copies through `open`
        tests = [name for name in ("exists", "lexists", "isdir", "isfile", "islink") if hasattr(genericpath, name)]
        found += [(getattr(os.path, name), getattr(genericpath, name)) for name in tests]
    return found


def _naming_errors(function: Function, paths: int = 1) -> Function:
    """Makes a function's errors name the paths that the caller gave, not places in scratch."""

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except OSError as error:
            given = [*args[:paths], *(kwargs[key] for key in ("file", "path", "src", "dst") if key in kwargs)]
            for attribute, path in zip(("filename", "filename2"), given, strict=False):
                setattr(error, attribute, os.fspath(path) if isinstance(path, os.PathLike) else path)
            raise

    return call


def _like(given: Any, text: str) -> Any:
    """Returns the text as bytes if the caller gave a path as bytes."""
    return os.fsencode(text) if not isinstance(given, int) and isinstance(os.fspath(given), bytes) else text


class _OverlayCalls:
    """The replacements. Their parameters are named as the originals' are."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay

    def inspect(self, name: str, path: Any = ".", *args: Any, dir_fd: int | None = None, **kwargs: Any) -> Any:
        """Calls a function of `os` that only looks at a file."""
        if not isinstance(path, int):
            follow = kwargs.get("follow_symlinks", name not in ("lstat", "readlink"))
            path = _like(path, self._overlay.readable(self._overlay.find(path, dir_fd, follow)))
        return getattr(real, name)(path, *args, **kwargs)

    def alter(self, name: str, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> Any:
        """Calls a function of `os` that makes an entry or changes its metadata, as even a reader's descriptor can."""
        if isinstance(path, int):
            status = os.fstat(path)
            on_disk = status.st_nlink and (S_ISREG(status.st_mode) or S_ISDIR(status.st_mode))
            if not on_disk or os.name == "nt" or self._overlay.in_scratch(place_of(path)):
                return getattr(real, name)(path, *args, **kwargs)
        if name.startswith("mk"):
            place = self._overlay.vacancy(self._entry(path, dir_fd))
        else:
            place = self._overlay.own(self._overlay.find(path, dir_fd, kwargs.get("follow_symlinks", name[0] != "l")))
        getattr(real, name.removeprefix("f"))(place, *args, **kwargs)
        if S_ISDIR(mode := mode_of(place)) and mode & S_IRWXU != S_IRWXU:  # scratch must stay deletable
            real.chmod(place, mode | S_IRWXU)

    def open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> Any:
        return real.open(self._place_to_open(path, flags, dir_fd), flags, mode)

    def open_file(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        has_opener = any(map(callable, (*args, kwargs.get("opener"))))  # which reaches the overlay through os.open
        if has_opener or not isinstance(file, str | bytes | os.PathLike):
            return real.open_file(file, mode, *args, **kwargs)
        flags = sum(bits for letter, bits in _FLAGS_BY_MODE.items() if letter in mode)
        opened = real.open_file(self._place_to_open(file, flags, None), mode, *args, **kwargs)
        buffer = getattr(opened, "buffer", opened)
        getattr(buffer, "raw", buffer).name = os.fspath(file)
        return opened

    def file_io(self, original: Any) -> type:
        usual_opener = _naming_errors(functools.partial(self.open, mode=0o666))

        def initialise(raw: Any, file: Any, mode: str = "r", closefd: bool = True, opener: Any = None) -> None:
            original.__init__(raw, file, mode, closefd, opener or usual_opener)

        return stand_in_class(original, __init__=initialise)

    def access(self, path: Any, mode: int, *, dir_fd: int | None = None, **kwargs: Any) -> Any:
        try:
            node = self._overlay.find(path, dir_fd, kwargs.get("follow_symlinks", True))
            return real.access(node.lower or node.place, mode, **kwargs)
        except OSError:
            return False

    def listdir(self, path: Any = None) -> list[Any]:
        path = "." if path is None else path
        names = self._overlay.names(self._folder(path))
        return names if _like(path, "") == "" else [os.fsencode(name) for name in names]

    def scandir(self, path: Any = None) -> "_Listing":
        path = "." if path is None else path
        folder, native = self._folder(path), {}
        # The system's own entries know their type without a further call, so untouched folders keep them.
        with contextlib.suppress(OSError):  # the path may lead somewhere only in the overlay
            if not folder.upper and os.path.samestat(real.stat(path), real.stat(folder.place)):
                native = {os.fsdecode(entry.name): entry for entry in real.scandir(path) if not entry.is_symlink()}
        return _Listing([native.get(name) or _OverlayEntry(folder, path, name) for name in self._overlay.names(folder)])

    def chdir(self, path: Any) -> None:
        real.chdir(self._overlay.working_folder(path))

    def getcwd(self) -> str:
        place: str = real.getcwd()
        return self._overlay.find(place).path if self._overlay.in_scratch(place) else place

    def getcwdb(self) -> bytes:
        return os.fsencode(self.getcwd())

    def truncate(self, path: Any, length: int) -> None:
        real.truncate(path if isinstance(path, int) else self._overlay.writable(path, keep=length > 0), length)

    def unlink(self, path: Any, *, dir_fd: int | None = None) -> None:
        node = self._entry(path, dir_fd)
        if not node.mode or S_ISDIR(node.mode):
            raise os_error(errno.EISDIR if node.mode else errno.ENOENT)
        self._overlay.remove(node)

    remove = unlink

    def rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        node = self._entry(path, dir_fd)
        if self._overlay.names(node):
            raise os_error(errno.ENOTEMPTY)
        self._overlay.remove(node)

    def rename(self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
        self._overlay.rename(self._entry(src, src_dir_fd), self._entry(dst, dst_dir_fd))

    replace = rename

    def link(self, src: Any, dst: Any, **options: Any) -> None:
        source = self._overlay.find(src, options.get("src_dir_fd"), options.get("follow_symlinks", False))
        real.link(self._overlay.own(source), self._overlay.vacancy(self._entry(dst, options.get("dst_dir_fd"))))

    def symlink(self, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None) -> None:
        real.symlink(src, self._overlay.vacancy(self._entry(dst, dir_fd)), target_is_directory)

    def _folder(self, path: Any) -> Node:
        if isinstance(path, int) and not S_ISDIR(os.fstat(path).st_mode):
            raise os_error(errno.ENOTDIR)
        return self._overlay.find(path)

    def _entry(self, path: Any, dir_fd: int | None) -> Node:
        """Finds the entry itself, even if it is a link that is named with a trailing slash."""
        text = os.fsdecode(path)
        node = self._overlay.find(text.rstrip(os.sep) or text, dir_fd, False)
        if text.endswith(os.sep) and node.mode and not S_ISDIR(node.mode):
            raise os_error(errno.ENOTDIR)
        return node

    def _place_to_open(self, path: Any, flags: int, dir_fd: int | None) -> str:
        if flags & _NO_FOLLOW and S_ISLNK(self._overlay.find(path, dir_fd, False).mode):
            raise os_error(errno.EEXIST if flags & os.O_EXCL else errno.ELOOP)
        if flags & os.O_CREAT and flags & os.O_EXCL:
            return self._overlay.vacancy(self._entry(path, dir_fd))
        if not flags & _WRITING:
            return self._overlay.readable(self._overlay.find(path, dir_fd))
        if not flags & os.O_CREAT and not self._overlay.find(path, dir_fd).mode:
            raise os_error(errno.ENOENT)
        return self._overlay.writable(path, dir_fd, keep=not flags & os.O_TRUNC)


class _Listing(itertools.chain, contextlib.AbstractContextManager):  # type: ignore[type-arg]
    """The iterator that `os.scandir` returns. Its entries are read already, so it has nothing to close."""

    def close(self, *exception: object) -> None:
        pass

    __exit__ = close


class _OverlayEntry:
    """Stands in for an `os.DirEntry`, which cannot be made from Python. `given` is the argument of `scandir`."""

    def __init__(self, folder: Node, given: Any, name: str) -> None:
        self.name = _like(given, name)
        self.path = self.name if isinstance(given, int) else os.path.join(given, self.name)
        self._full_path = os.path.join(folder.path, name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._full_path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def _is(self, kind: Callable[[int], bool], *, follow_symlinks: bool = True) -> bool:
        try:
            return kind(self.stat(follow_symlinks=follow_symlinks).st_mode)
        except FileNotFoundError:
            return False

    is_dir = functools.partialmethod(_is, S_ISDIR)
    is_file = functools.partialmethod(_is, S_ISREG)
    is_symlink = functools.partialmethod(_is, S_ISLNK, follow_symlinks=False)
    is_junction = functools.partialmethod(_is, lambda mode: False)
