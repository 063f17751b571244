"""How much host memory is really available. In a container, the machine's own figure is far too high."""

import contextlib
import functools
import os
from pathlib import Path, PurePosixPath

import psutil

MB = 10**6
RESERVE = 250 * MB  # that a replay or a scan leaves to the kernel and the system
# A control group's files for its limit and its usage, and the prefix in its memory.stat, in each version.
_V2 = ("memory.max", "memory.current", "")
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def available() -> int:
    """Returns the bytes that can be used before something is killed."""
    return max(0, min([psutil.virtual_memory().available, *map(room, _limited_groups())]))


def private_bytes(process: psutil.Process) -> int:
    """Returns the bytes that a process has in memory, apart from the files and libraries that it maps."""
    figures = process.memory_info()
    return int(figures.rss - getattr(figures, "shared", 0))


def overuse(limit: float | None, inherited: int, child: int) -> str | None:
    """Says why a replay's or a scan's process must end, if it must. A fork is not charged for what it `inherited`."""
    if limit is None and available() >= RESERVE:
        return None  # listing the child's family takes a while
    try:
        family = [leader := psutil.Process(child), *leader.children(recursive=True)]
        used = max(0, max(map(private_bytes, family)) - inherited)
    except psutil.Error:  # it has just ended
        return None
    if limit is not None and used > limit:
        return f"It took {amount(used)} of memory, and `CudaDoc.replay_mb` allows {amount(limit)}."
    if (left := available()) < RESERVE:
        return f"It was ended to protect this kernel: it took {amount(used)}, leaving {amount(left)} free."
    return None


def room(folder: Path) -> int:
    """Returns the bytes that one control group has left. Cached files count as free, as Linux drops them first."""
    try:
        limit, usage, prefix = _V2 if (folder / _V2[0]).exists() else _V1
        figures = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        cached = sum(int(figures.get(f"{prefix}{name}_file", 0)) for name in ("active", "inactive"))
        return int((folder / limit).read_text()) - int((folder / usage).read_text()) + cached
    except (OSError, ValueError):
        return 2**63


def limited_groups(membership: str, mounts: str) -> list[Path]:
    """Returns the control groups with a memory limit, among this process's and those above them.

    The arguments are the texts of /proc/self/cgroup and /proc/self/mountinfo. On Colab the group lies outside the
    container's own tree, and is mounted elsewhere than /sys/fs/cgroup.
    """
    paths = {}  # by the type of the file system
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    groups = []
    for line in mounts.splitlines():
        mount, _, system = (part.split() for part in line.partition(" - "))
        if (own := paths.get(system[0])) and own.is_relative_to(mount[3]):
            relative = own.relative_to(mount[3])
            groups += [Path(mount[4], each) for each in (relative, *relative.parents) if ".." not in each.parts]
    if events := os.environ.get("CGROUP_MEMORY_EVENTS"):  # Colab names a file in the group
        groups.append(Path(events).parent)
    return [group for group in dict.fromkeys(groups) if room(group) < 2**60]


@functools.cache
def _limited_groups() -> list[Path]:
    with contextlib.suppress(OSError, ValueError, IndexError):
        return limited_groups(*(Path("/proc/self", name).read_text() for name in ("cgroup", "mountinfo")))
    return []


def amount(size: float) -> str:
    """Words a number of bytes, as in "1.5 GB"."""
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / MB:.0f} MB" if size >= MB else f"{size / 1e3:.0f} kB"
