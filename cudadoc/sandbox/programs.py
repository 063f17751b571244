"""Keeps other programs from being started or signalled, and does without the helpers that libraries would start."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
from types import ModuleType
from typing import Any

from ..support.imports import when_imported
from .overlay import Overlay
from .patching import Function, like_builtin, replace_everywhere
from .refusals import PROGRAM, SIGNAL, Refusals


def forbid(refusals: Refusals) -> dict[str, Function]:
    """Returns audit checks that refuse every program."""

    def refuse(command: Any) -> None:
        raise refusals.refuse(PROGRAM, _command_line(command))

    def system(command: Any) -> int:
        """The original never raises, so the cell goes on, as it does after a skipped `!` line."""
        refusals.refuse(PROGRAM, _command_line(command))
        return 1 if os.name == "nt" else 126 << 8

    pairs: list[tuple[Any, Any]] = [(os.system, like_builtin(os.system, system))]
    if native := sys.modules.get("_posixsubprocess"):  # called directly, it raises no audit event
        pairs.append((native.fork_exec, like_builtin(native.fork_exec, lambda command, *_: refuse(command))))
    replace_everywhere(pairs)
    when_imported("multiprocessing.resource_tracker", _do_without_resource_tracker)
    if sys.platform == "linux":
        when_imported("ctypes.util", _do_without_ldconfig)
    return {
        **dict.fromkeys(("subprocess.Popen", "os.exec", "os.posix_spawn"), lambda _, command, *__: refuse(command)),
        **dict.fromkeys(("os.system", "os.startfile"), lambda command, *_: refuse(command)),
        "os.spawn": lambda mode, path, command, *_: refuse(command),
        "_winapi.CreateProcess": lambda program, command, *_: refuse(command or program),
        "os.forkpty": lambda: refuse("a terminal session"),
    }


def permit(overlay: Overlay) -> None:
    """Lets a program start in a folder that exists only in the overlay."""
    initialise: Function = subprocess.Popen.__init__

    def replacement(self: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("cwd") is not None:
            with contextlib.suppress(OSError):  # Popen reports a missing folder itself
                kwargs["cwd"] = overlay.working_folder(kwargs["cwd"])
        initialise(self, *args, **kwargs)

    subprocess.Popen.__init__ = replacement  # type: ignore[method-assign]


def confine_signals(refusals: Refusals) -> dict[str, Function]:
    """Returns audit checks that keep signals among this process and its descendants."""
    import psutil

    worker = os.getpid()

    def check(pid: int, signal: int, noun: str = "process") -> None:
        if signal == 0 and os.name != "nt":
            return  # only asks whether the process exists
        try:
            process = psutil.Process(pid)
            while process.pid != worker and (parent := process.ppid()):
                process = psutil.Process(parent)
            if process.pid == worker:
                return
        except psutil.Error:
            if noun == "process" and not psutil.pid_exists(pid):
                return  # the call fails by itself, in the way that its caller expects
        raise refusals.refuse(SIGNAL, f"{noun} {pid}")

    def check_group(group: int, signal: int) -> None:
        check(group or os.getpgrp(), signal, "process group")

    return {
        "os.kill": lambda pid, signal: check(pid, signal) if pid > 0 else check_group(-pid, signal),
        "os.killpg": check_group,
    }


def fork_all_workers() -> None:
    """A spawned worker is a new interpreter, without the overlay. A forked one runs the same code and keeps it."""

    def use_fork(context: ModuleType) -> None:
        contexts = context._concrete_contexts
        if "fork" in contexts:
            contexts.update(dict.fromkeys(contexts, contexts["fork"]))
            context._default_context._default_context = contexts["fork"]

    when_imported("multiprocessing.context", use_fork)
    if sys.platform == "linux":
        when_imported("torch.multiprocessing", _do_without_shm_manager)


def _command_line(command: Any) -> str:
    if isinstance(command, str | bytes | os.PathLike):
        return os.fsdecode(command)
    words = [os.fsdecode(word) if isinstance(word, bytes) else str(word) for word in command]
    return words[2] if words[:2] == ["/bin/sh", "-c"] and len(words) == 3 else shlex.join(words)


def _do_without_shm_manager(multiprocessing: ModuleType) -> None:
    """The `file_system` strategy starts torch_shm_manager. People choose it to save descriptors, so get more."""
    import resource

    def set_sharing_strategy(new_strategy: str) -> None:
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

    vars(multiprocessing)["set_sharing_strategy"] = set_sharing_strategy


def _do_without_resource_tracker(tracker: ModuleType) -> None:
    for name in ("ensure_running", "register", "unregister"):
        setattr(tracker, name, lambda *_: None)


def _do_without_ldconfig(util: ModuleType) -> None:
    """`find_library` runs ldconfig to read a file, and audio and graphics packages fail to load if it finds nothing."""

    def find(name: str) -> str | None:
        with contextlib.suppress(OSError), open("/etc/ld.so.cache", "rb") as cache:
            if match := re.search(rb"[\0/](lib%s\.so\.[\d.]+)\0" % re.escape(os.fsencode(name)), cache.read()):
                return os.fsdecode(match[1])
        return None

    vars(util)["_findSoname_ldconfig"] = find
