"""A file tree made of the user's disk with scratch laid over it. All changes to the tree are made in scratch.

The words are overlayfs's: *upper* is in scratch and may be changed, *lower* is the user's and may only be read. A
*path* is what the replay sees, and a *place* is where that lies on disk. A name in a folder is looked for in:

1. the upper folder;
2. else a note in the upper folder's NOTES, which is empty if the name was deleted, and otherwise holds the lower place
   that was renamed to it (so renaming a data set copies nothing);
3. else the lower folder named in the upper folder's LOWER file. A folder that the replay made has none.

All of this is on disk, so DataLoader workers and the process that forked them see each other's changes.
"""

import contextlib
import errno
import functools
import mmap
import os
import shutil
import sys
from os.path import join
from stat import S_IFDIR, S_IMODE, S_IRWXU, S_ISDIR, S_ISLNK, S_ISREG
from typing import Any, NamedTuple

from .patching import real
from .refusals import SPACE, WRITE, refuse

HARMLESS_DEVICES = (os.devnull, "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
MAX_LINKS = 40
_HIDDEN = ".cudadoc-overlay-"
_LOWER, _NOTES = _HIDDEN + "lower", _HIDDEN + "notes"


class Node(NamedTuple):
    """What a path names."""

    path: str  # absolute, with links resolved
    upper: str | None
    lower: str | None  # a folder can have both
    mode: int  # 0 if nothing is there
    links: int = 0  # how many were followed to get here. The limit on this is what ends a walk round a loop

    @property
    def place(self) -> str:
        if place := self.upper or self.lower:
            return place
        raise os_error(errno.ENOENT)


class Overlay:
    def __init__(self, scratch: str, notebook_temporary: str) -> None:
        self.scratch = scratch
        self._roots = join(scratch, "overlay")  # holds the upper folder of each drive
        self._stamp = mmap.mmap(-1, 8)  # shared with forks. It changes when any folder or link does
        self._cached = functools.lru_cache(50_000)(self._find_folder)
        real.mkdir(self._roots)
        if not self.in_scratch(notebook_temporary):
            # What earlier cells left in the temporary folder is still found under `tempfile.gettempdir()`.
            _write_note(join(scratch, "tmp", _LOWER), notebook_temporary)

    def in_scratch(self, place: str) -> bool:
        return (place + os.sep).startswith(self.scratch + os.sep)

    def find(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Node:
        """Returns what a path or a descriptor names. Only the last part of a path may be missing."""
        text = place_of(path) if isinstance(path, int) else os.fsdecode(path)
        if not text:
            raise os_error(errno.ENOENT)
        if os.name == "nt":
            text = os.path.abspath(text)
        elif text[0] != "/":
            text = join(real.getcwd() if dir_fd is None else place_of(dir_fd), text)
        return self._find(text, follow, 0)

    def names(self, folder: Node) -> list[str]:
        """Lists a folder. The user's entries come in the disk's order, on which a data set's numbering may depend."""
        names = dict.fromkeys(real.listdir(folder.lower) if _require_folder(folder).lower else (), True)
        if folder.lower == os.path.dirname(self.scratch):  # or a cell that copies or clears it would do so to scratch
            names[os.path.basename(self.scratch)] = False
        if folder.upper:
            if mode_of(notes := join(folder.upper, _NOTES)):
                names |= {name: real.stat(join(notes, name)).st_size > 0 for name in real.listdir(notes)}
            names |= dict.fromkeys(real.listdir(folder.upper), True)
        return [name for name, is_present in names.items() if is_present and not name.startswith(_HIDDEN)]

    def readable(self, node: Node) -> str:
        """Returns the place to open for reading, and to stat. For a folder, `find` gets from there back to it."""
        return self.own(node) if S_ISDIR(node.mode) and node.lower != node.path else node.place

    def working_folder(self, path: Any) -> str:
        """Returns the place to change to: the user's folder if possible, so that native code finds their files."""
        node = self.find(path)
        return node.path if node.lower == node.path else self.readable(node)

    def writable(self, path: Any, dir_fd: int | None = None, keep: bool = True) -> str:
        """Returns the place to open for writing. With `keep`, it starts with what the user's file holds."""
        if os.fsdecode(path) == os.devnull:
            return os.devnull
        node = self.find(path, dir_fd)
        if not node.mode:
            return self._slot(node) + (os.sep if os.fsdecode(path).endswith(os.sep) else "")
        if node.upper or node.path in HARMLESS_DEVICES:
            return node.place
        if node.path.startswith("/proc/") and "/fd/" in node.path:  # where /dev/stdout leads
            target = real.readlink(node.place)
            return self.writable(target, keep=keep) if mode_of(target) else node.place
        if not real.access(node.place, os.W_OK):
            raise os_error(errno.EACCES)
        return self.own(node, keep)

    def vacancy(self, node: Node) -> str:
        """Returns the place for a new entry."""
        if node.mode:
            raise os_error(errno.EEXIST)
        return self._slot(node)

    def own(self, node: Node, keep: bool = True) -> str:
        """Returns the node's upper place, to which it is copied if need be. A folder's entries are not copied."""
        if node.upper:
            return node.upper
        size = real.lstat(node.place).st_size
        if not (S_ISDIR(node.mode) or S_ISREG(node.mode) or S_ISLNK(node.mode)):
            raise refuse(WRITE, node.path)  # a device or a pipe: a copy would not be the same
        if keep and S_ISREG(node.mode) and size > shutil.disk_usage(self.scratch).free / 2:
            raise refuse(SPACE, node.path)
        name = os.path.basename(node.path)
        upper = join(self.own(self._parent(node)), name) if name else self._upper_root(node.path)
        # Another worker may be doing the same, so the copy appears whole, and only the first one counts.
        _copy_entry(node.place, draft := _draft_beside(upper), keep)
        if not mode_of(upper):
            with contextlib.suppress(OSError):  # the other's folder has just come, and holds its LOWER file
                real.replace(draft, upper)
        _remove_tree(draft)
        self._note_change(node)
        return upper

    def remove(self, node: Node) -> None:
        """Removes a file, a link or an empty folder."""
        self._hide(node)
        if node.upper:
            _remove_tree(node.upper)
        self._note_change(node)

    def rename(self, source: Node, target: Node) -> None:
        if source.place == (target.upper or target.lower):
            return
        if target.path.startswith(source.path + os.sep):
            raise os_error(errno.EINVAL)
        if source.path.startswith(target.path + os.sep):
            raise os_error(errno.ENOTEMPTY)
        if target.mode and S_ISDIR(source.mode) != S_ISDIR(target.mode):
            raise os_error(errno.ENOTDIR if S_ISDIR(source.mode) else errno.EISDIR)
        if S_ISDIR(target.mode) and self.names(target):
            raise os_error(errno.ENOTEMPTY)
        self._slot(source)  # fails before anything has changed if the folder is read-only
        slot = self._slot(target)
        if not source.upper:
            self._note(target, source.place)
        if target.upper and (S_ISDIR(target.mode) or not source.upper):
            _remove_tree(target.upper)
        if source.upper:
            real.replace(source.upper, slot)
        self._hide(source)
        self._note_change(source, target)

    def _find(self, path: str, follow: bool, links: int) -> Node:
        above, _, name = path.rpartition(os.sep)
        if path == self.scratch:
            return Node(path, path, None, S_IFDIR)
        if not name and os.path.dirname(path) == path:
            return self._root(os.path.splitdrive(path)[0] + os.sep)
        if not name:  # a trailing slash
            node = self._find(above, True, links)
            return _require_folder(node) if node.mode else node
        folder = self._folder(above if os.sep in above else above + os.sep, links)
        if name in (".", ".."):
            return folder if name == "." else self._parent(folder)
        node = self._child(folder, name)
        if not (follow and S_ISLNK(node.mode)):
            return node._replace(links=folder.links) if folder.links else node
        if node.path.startswith("/proc/"):  # these links lead to pipes, and differ between processes
            return node._replace(mode=real.stat(node.place).st_mode)
        if MAX_LINKS in (links, folder.links):
            raise os_error(errno.ELOOP)
        target = self._find(join(folder.path, real.readlink(node.place)), True, links + 1)
        return target._replace(links=min(folder.links + 1 + target.links, MAX_LINKS))

    def _folder(self, path: str, links: int) -> Node:
        return self._cached(path, links, self._stamp[:])

    def _find_folder(self, path: str, links: int, _stamp: bytes) -> Node:
        return _require_folder(self._find(path, True, links))

    def _note_change(self, *nodes: Node) -> None:
        """Outdates the cache of folders, in this process and its forks, unless only plain files have changed."""
        if any(S_ISDIR(node.mode) or S_ISLNK(node.mode) for node in nodes):
            self._stamp[:] = os.urandom(8)

    def _parent(self, node: Node) -> Node:
        return self._folder(os.path.dirname(node.path), 0)

    def _child(self, folder: Node, name: str) -> Node:
        path, lower = join(folder.path, name), folder.lower and join(folder.lower, name)
        if path == self.scratch:
            return Node(path, path, None, S_IFDIR)
        if folder.path == self._roots:  # an upper place, from getcwd or a descriptor, means the path it stands for
            return self._root(os.fsdecode(bytes.fromhex(name)))
        if folder.upper and (mode := mode_of(upper := join(folder.upper, name))):
            return Node(path, upper, _read_note(join(upper, _LOWER)) if S_ISDIR(mode) else None, mode)
        if folder.upper and (note := _read_note(join(folder.upper, _NOTES, name))) is not None:
            lower = note
        mode = mode_of(lower) if lower else 0
        return Node(path, None, lower if mode else None, mode)

    def _upper_root(self, root: str) -> str:
        return join(self._roots, os.fsencode(root).hex())

    def _root(self, root: str) -> Node:
        return Node(root, upper if mode_of(upper := self._upper_root(root)) else None, root, S_IFDIR)

    def _slot(self, node: Node) -> str:
        """Returns where the node's upper entry belongs, provided that its folder may be changed."""
        folder = self._parent(node)
        if folder.lower and not self.in_scratch(folder.path) and not real.access(folder.lower, os.W_OK):
            raise os_error(errno.EACCES)
        return join(self.own(folder), os.path.basename(node.path))

    def _hide(self, node: Node) -> None:
        """Keeps anything lower from showing under the node's name."""
        upper, name = os.path.split(self._slot(node))
        lower = self._parent(node).lower
        if (lower and mode_of(join(lower, name))) or mode_of(join(upper, _NOTES, name)):
            self._note(node, "")

    def _note(self, node: Node, lower: str) -> None:
        upper, name = os.path.split(self._slot(node))
        try:
            real.mkdir(join(upper, _NOTES))
        except FileExistsError:
            real.utime(upper)  # the import system lists a folder again only when its time changes
        _write_note(join(upper, _NOTES, name), lower)


def os_error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def mode_of(place: str) -> int:
    """Returns the type and permissions of the entry on disk, following no link, or 0 if there is none."""
    try:
        return int(real.lstat(place).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return 0


def place_of(descriptor: int) -> str:
    """Returns where an open file or folder lies on disk."""
    os.fstat(descriptor)  # a closed descriptor must raise EBADF
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return str(real.readlink(f"/proc/self/fd/{descriptor}"))


def _require_folder(node: Node) -> Node:
    if not S_ISDIR(node.mode):
        raise os_error(errno.ENOTDIR if node.mode else errno.ENOENT)
    return node


def _draft_beside(place: str) -> str:
    return join(os.path.dirname(place), _HIDDEN + os.urandom(8).hex())


def _read_note(place: str) -> str | None:
    if not real.access(place, os.F_OK):
        return None
    with real.open_file(place, "rb", buffering=0) as note:
        return os.fsdecode(note.read())


def _write_note(place: str, lower: str) -> None:
    draft = _draft_beside(place)
    with real.open_file(draft, "wb") as note:
        note.write(os.fsencode(lower))
    real.replace(draft, place)


def _copy_entry(source: str, target: str, keep: bool) -> None:
    """Copies a link, a file (left empty without `keep`), or a folder, which gets `source` as its lower folder."""
    status = real.lstat(source)
    if S_ISLNK(status.st_mode):
        real.symlink(real.readlink(source), target)
        return
    if S_ISDIR(status.st_mode):
        real.mkdir(target)
        _write_note(join(target, _LOWER), source)
    else:
        with real.open_file(target, "wb") as copy, real.open_file(source if keep else os.devnull, "rb") as original:
            shutil.copyfileobj(original, copy, 1 << 20)
    real.chmod(target, S_IMODE(status.st_mode) | (S_IRWXU if S_ISDIR(status.st_mode) else 0))
    real.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def _remove_tree(place: str) -> None:
    """Removes a file or a whole folder if there is one, following no link."""
    if S_ISDIR(mode := mode_of(place)):
        for name in real.listdir(place):
            _remove_tree(join(place, name))
        real.rmdir(place)
    elif mode:
        real.unlink(place)
