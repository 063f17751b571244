"""How much host memory is really available. In a container, the machine's own figure is far too high."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path

import psutil

MB = 10**6
_CGROUPS = Path("/sys/fs/cgroup")
_V2 = ("memory.max", "memory.current", "")
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def available() -> int:
    """Bytes that can be used before something is killed."""
    return max(0, min([psutil.virtual_memory().available, *(room(*group) for group in _limited_groups())]))


def room(folder: Path, files: tuple[str, str, str]) -> int:
    """What one control group has left. Cached files count as free, since the system drops them first."""
    limit, usage, prefix = files
    try:
        figures = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        cached = sum(int(figures.get(f"{prefix}{name}_file", 0)) for name in ("active", "inactive"))
        return int((folder / limit).read_text()) - int((folder / usage).read_text()) + cached
    except (OSError, ValueError):
        return 2**63


def limited_groups(membership: str, root: Path) -> list[tuple[Path, tuple[str, str, str]]]:
    """The control groups with a memory limit, among those in `membership` (as in /proc/self/cgroup) and above them."""
    groups = []
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            base, files = (root / "memory", _V1) if controllers else (root, _V2)
            relative = Path(path.lstrip("/"))
            groups += [(base / each, files) for each in (relative, *relative.parents)]
    return [group for group in groups if room(*group) < 2**60]


@functools.cache
def _limited_groups() -> list[tuple[Path, tuple[str, str, str]]]:
    with contextlib.suppress(OSError, ValueError):
        return limited_groups(Path("/proc/self/cgroup").read_text(), _CGROUPS)
    return []


def amount(size: float) -> str:
    """A number of bytes, in words."""
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / MB:.0f} MB" if size >= MB else f"{size / 1e3:.0f} kB"
