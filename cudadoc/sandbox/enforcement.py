"""Has the operating system keep a process from changing files, and says whether this one can."""

import functools
import os
import tempfile
from pathlib import Path

from . import linux


@functools.cache
def is_enforced() -> bool:
    """Whether the system here keeps a confined process from changing files. Asking changes nothing."""
    return bool(linux.landlock_version())


def confine(scratch: Path, *also_writable: Path) -> bool:
    """Keeps this process and its descendants from changing files outside these folders. Returns whether it took hold.

    Call it in a process with one thread. It may fork, and then returns only in the child. Open descriptors stay usable.
    """
    temporary = scratch.resolve() / "tmp"
    temporary.mkdir(exist_ok=True)
    os.environ["TMPDIR"] = tempfile.tempdir = str(temporary)
    return linux.apply_landlock([str(folder.resolve()) for folder in (scratch, *also_writable)])


def warning() -> str | None:
    """What the user should know before starting a replay or a scan, where the system does not guard their files."""
    if is_enforced():
        return None
    return (
        "A replay or a scan runs your code again, and this system cannot guard your files. What Python writes goes to "
        "a scratch copy, but a native library or an allowed program may write again to the real files that it wrote."
    )


def describe() -> str:
    """The level of containment that a replay gets on this machine."""
    if is_enforced():
        return "A replay is fully contained: the system keeps it from changing your files."
    return f"A replay is partly contained, so none starts by itself. {warning()}"
