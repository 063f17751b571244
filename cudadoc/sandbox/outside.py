"""Keeps Python code from reaching the network, other programs and the keyboard, and lets workers run without them."""

import builtins
import contextlib
import getpass
import os
import re
import shlex
import socket
import sys
import tempfile
import traceback
from collections.abc import Collection
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import psutil
from wrapt import when_imported

from .overlay import Overlay
from .patching import Function, Replacements, real
from .refusals import INPUT, NETWORK, PROGRAM, SIGNAL, ProgramRefused, refuse

NOTEBOOK_TMPDIR = "CUDADOC_NOTEBOOK_TMPDIR"
_ABSTRACT_PREFIX = "\0cudadoc-replay-"


def environment(scratch: Path, allow: Collection[str] = ()) -> dict[str, str]:
    """Returns the variables to add to the worker's environment, and makes the temporary folder that they name."""
    if unknown := sorted(set(allow) - {"network", "programs"}):
        raise ValueError(f"A replay can be allowed 'network' and 'programs', not {unknown[0]!r}.")
    temporary = scratch.resolve() / "tmp"
    temporary.mkdir(exist_ok=True)
    variables = {
        NOTEBOOK_TMPDIR: os.environ.get(NOTEBOOK_TMPDIR) or tempfile.gettempdir(),
        **dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(temporary)),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONBREAKPOINT": "0",
        "MPLBACKEND": "agg",
        # Trackers stay off even with the network allowed: a replay is not an experiment. WANDB_DISABLED and its
        # kin are avoided, because with them a Trainer that names the tracker in report_to refuses to start.
        "WANDB_MODE": "disabled",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_TRACKING_URI": (temporary / "cudadoc-mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_RUN_ID": "",
        "COMET_START_ONLINE": "0",
        "COMET_AUTO_LOG_DISABLE": "1",
        "COMET_OFFLINE_DIRECTORY": str(temporary),
        "NEPTUNE_MODE": "debug",
        "CLEARML_OFFLINE_MODE": "1",
        "SWANLAB_MODE": "disabled",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        # These downloaders write from native code, past the overlay.
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_ENABLE_HF_TRANSFER": "0",
    }
    if "network" not in allow:
        # Told that they are offline, these use their caches at once instead of retrying.
        offline = ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_EVALUATE_OFFLINE", "TRANSFORMERS_OFFLINE")
        variables |= dict.fromkeys((*offline, "YOLO_OFFLINE", "NO_ALBUMENTATIONS_UPDATE"), "1")
    if "programs" not in allow:
        variables["GIT_PYTHON_REFRESH"] = "quiet"  # otherwise `import git` fails when it cannot run git
        variables["JOBLIB_MULTIPROCESSING"] = "0"  # joblib's workers are new interpreters; this runs jobs in turn
    return variables


def install(overlay: Overlay, allow: Collection[str]) -> Replacements:
    """Refuses all that is not allowed, mostly from an audit hook. Returns the replacements that are needed as well."""
    worker = os.getpid()
    checks: dict[str, Function] = {
        "os.kill": lambda pid, signal: _check_signal(worker, pid, signal),
        "os.killpg": lambda group, signal: _check_signal(worker, -group, signal),
    }
    replacements: Replacements = [(builtins.input, _refuse_input), (getpass.getpass, _refuse_password)]
    sys.stdin = real.open_file(os.devnull)  # descriptor 0 is left alone: it may be the pipe to the parent
    sys.breakpointhook = _do_nothing
    for debugger in ("pdb", "ipdb", "IPython.core.debugger"):
        _disable(debugger, "set_trace")
    _disable("mlflow", "set_tracking_uri")  # it would override the environment variable that keeps a run local
    when_imported("multiprocessing.context")(_fork_all_workers)
    if sys.platform == "linux":
        when_imported("multiprocessing.connection")(_shorten_listener_addresses)
        when_imported("multiprocess.connection")(_shorten_listener_addresses)  # Hugging Face's datasets uses this fork
        when_imported("torch.multiprocessing")(_do_without_shm_manager)
    if "network" not in allow:
        checks |= _network_checks(overlay)
    if "programs" not in allow:
        checks |= _PROGRAM_CHECKS
        replacements.append((os.system, _refuse_system))
        if native := sys.modules.get("_posixsubprocess"):  # called directly, it raises no audit event
            replacements.append((native.fork_exec, _refuse_program))
        _disable("multiprocessing.resource_tracker", "ensure_running", "register", "unregister")
        when_imported("ctypes.util")(lambda util: vars(util).update(_findSoname_ldconfig=_find_in_linker_cache))
    sys.addaudithook(lambda event, arguments: event in checks and checks[event](*arguments))
    return replacements


def _do_nothing(*_: Any, **__: Any) -> None:
    pass


def _disable(module: str, *functions: str) -> None:
    """Makes these functions of a module do nothing, from when it is imported."""
    when_imported(module)(lambda imported: vars(imported).update(dict.fromkeys(functions, _do_nothing)))


def _refuse_input(prompt: object = "") -> NoReturn:
    raise refuse(INPUT, str(prompt).strip() or "input()")


def _refuse_password(prompt: object = "Password: ", *_: Any, **__: Any) -> NoReturn:
    _refuse_input(prompt)


def _refuse_program(command: Any, *_: Any) -> NoReturn:
    """Refuses a command, which is a text or a list of words."""
    given = [command] if isinstance(command, str | bytes | os.PathLike) else list(command)
    words = [os.fsdecode(word) if isinstance(word, bytes) else str(word) for word in given]
    raise refuse(PROGRAM, words[-1] if words[:-1] in ([], ["/bin/sh", "-c"]) else shlex.join(words))


def _refuse_system(command: Any) -> int:
    """Returns a failing status, since `os.system` never raises. The cell goes on, as after a skipped `!` line."""
    with contextlib.suppress(ProgramRefused):
        _refuse_program(command)
    return 1 if os.name == "nt" else 126 << 8


_PROGRAM_CHECKS: dict[str, Function] = {
    **dict.fromkeys(("subprocess.Popen", "os.exec", "os.posix_spawn"), lambda _, words, *__: _refuse_program(words)),
    **dict.fromkeys(("os.system", "os.startfile"), lambda command, *_: _refuse_program(command)),
    "os.spawn": lambda mode, path, command, *_: _refuse_program(command),
    "_winapi.CreateProcess": lambda program, command, *_: _refuse_program(command or program),
    "os.forkpty": lambda: _refuse_program("a terminal session"),
}


def _check_signal(worker: int, pid: int, signal: int) -> None:
    """Refuses a signal unless it is for `worker` or a descendant. As for `os.kill`, a `pid` below 1 names a group."""
    if signal == 0 and os.name != "nt":
        return  # only asks whether the process exists
    receiver = abs(pid) or os.getpgrp()
    with contextlib.suppress(psutil.Error):
        if worker in (receiver, *(parent.pid for parent in psutil.Process(receiver).parents())):
            return
    if pid < 1 or psutil.pid_exists(pid):  # otherwise the call fails by itself, in the way that its caller expects
        raise refuse(SIGNAL, f"process group {receiver}" if pid < 1 else f"process {pid}")


def _network_checks(overlay: Overlay) -> dict[str, Function]:
    """Returns the checks for the audit events of `socket`. DataLoader workers' local sockets work."""

    def check(endpoint: socket.socket, address: Any) -> None:
        callers = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
        if address is None or (os.name == "nt" and socket.socketpair.__code__ in callers):
            return  # on Windows, the pair that asyncio needs uses loopback
        if endpoint.family == getattr(socket, "AF_UNIX", None):
            # Others lead to servers on this machine, such as a database or Docker.
            address = os.fsdecode(bytes(address) if isinstance(address, bytearray | memoryview) else address)
            if address.startswith(_ABSTRACT_PREFIX) or overlay.in_scratch(address):
                return
        _refuse_address(address)

    return {
        **dict.fromkeys(("socket.bind", "socket.connect", "socket.sendto", "socket.sendmsg"), check),
        **dict.fromkeys(("socket.gethostbyname", "socket.gethostbyaddr", "socket.getnameinfo"), _refuse_address),
        "socket.getaddrinfo": lambda host, port, *_: _refuse_address((host, port)),
    }


def _refuse_address(address: Any) -> NoReturn:
    if isinstance(address, tuple):
        host, port = (*address, None)[:2]
        host = os.fsdecode(host) if isinstance(host, bytes) else host or "this machine"
        address = f"{host}:{port}" if port else host
    raise refuse(NETWORK, str(address).replace("\0", "@"))


def _fork_all_workers(context: ModuleType) -> None:
    """Makes every start method fork. A spawned worker would be a new interpreter, without the overlay."""
    contexts = context._concrete_contexts
    if "fork" in contexts:
        contexts.update(dict.fromkeys(contexts, contexts["fork"]))
        context._default_context._default_context = contexts["fork"]


def _shorten_listener_addresses(connection: ModuleType) -> None:
    """Gives multiprocessing's sockets short, abstract names. A path under scratch can exceed the 107 bytes allowed."""
    original = connection.arbitrary_address
    vars(connection)["arbitrary_address"] = lambda family: (
        _ABSTRACT_PREFIX + os.urandom(12).hex() if family == "AF_UNIX" else original(family)
    )


def _do_without_shm_manager(multiprocessing: ModuleType) -> None:
    """Ignores the `file_system` strategy, which starts a program. People choose it to save descriptors, so get more."""
    import resource

    vars(multiprocessing)["set_sharing_strategy"] = _do_nothing
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)


def _find_in_linker_cache(name: str) -> str | None:
    """Reads the file that `find_library` runs ldconfig for. Audio and graphics packages fail to load without it."""
    with contextlib.suppress(OSError), open("/etc/ld.so.cache", "rb") as cache:
        if match := re.search(rb"[\0/](lib%s\.so\.[\d.]+)\0" % re.escape(os.fsencode(name)), cache.read()):
            return os.fsdecode(match[1])
    return None
