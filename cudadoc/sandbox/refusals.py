"""Refuses what a replay may not do, keeps a record of it, and explains it for the report."""

import contextlib
import errno
import functools
import json
import os
import re
import socket
import sys
import sysconfig
import traceback
from collections.abc import Callable, Collection
from typing import Literal, NamedTuple

from ..support import faults
from .patching import real


# Each error is of the types that libraries catch when they probe for a program or a connection.
class NetworkRefused(ConnectionError, socket.gaierror):
    pass


class ProgramRefused(FileNotFoundError, PermissionError):
    pass


class Refusal(NamedTuple):
    attempt: str  # completes "the cell tried to ..."
    what: str  # the host, command, prompt or path


NETWORK, PROGRAM, SIGNAL, INPUT = "use the network for", "run", "send a signal to", "read an answer to"
WRITE, SPACE = "make a direct change to", "get write access to the large file"
_ERRORS: dict[str, Callable[[str], Exception]] = {
    NETWORK: functools.partial(NetworkRefused, errno.ENETDOWN),
    PROGRAM: functools.partial(ProgramRefused, errno.ENOENT),
    SIGNAL: functools.partial(PermissionError, errno.EPERM),
    INPUT: EOFError,
    WRITE: functools.partial(PermissionError, errno.EACCES),
    SPACE: functools.partial(OSError, errno.ENOSPC),
}
_ADVICE = {  # {allow} becomes the line that allows it
    NETWORK: "A replay has no network. To allow it, {allow}.",
    PROGRAM: "A replay starts no other programs. To allow them, {allow}.",
    SIGNAL: "A replay never signals processes that it did not start. Move that line to a cell of its own.",
    INPUT: "Nobody can type in a replay. Ask in an earlier cell and keep the answer in a variable.",
    WRITE: "A replay never changes your files, and this write could not be sent to a scratch copy. "
    "Move it to a cell of its own, or write under tempfile.gettempdir().",
    SPACE: "A replay writes to a copy, and the disk has too little room for one. "
    "Open the file read-only, or free some space.",
}
# Refusals are recognised by their text, which is all that survives a DataLoader worker or `raise Other(str(error))`.
_MESSAGE = re.compile(rf"cudadoc does not let a replay ({'|'.join(_ADVICE)}) `(.*?)`")
_HUB_MESSAGE = re.compile(
    r"(?i)offline ?mode ?is ?enabled|LocalEntryNotFound|outgoing traffic has been disabled"
    r"|couldn't connect to '.*' to load"
)
_DENIED = re.compile(r"Permission denied|attempt to write a readonly database|unable to open database")
_RECORD = "refusals.jsonl"
_scratch = ""  # of this process's sandbox


def refuse(attempt: str, what: str) -> Exception:
    """Records a refusal and returns the exception to raise."""
    what = " ".join(what.replace("`", "'").encode(errors="replace").decode().split())[:300]
    if not (_library_is_probing() or what.startswith("nvidia-smi")):  # on the GPU's name no data depends
        record(_scratch, attempt, what)
    return _ERRORS[attempt](f"cudadoc does not let a replay {attempt} `{what}`")


def record(scratch: str, attempt: str, what: str) -> None:
    """Adds to the record of refusals. It is a file, so that forked processes and the supervisor can add to it."""
    # If the disk is full, the error that the cell gets still tells.
    with contextlib.suppress(OSError), real.open_file(os.path.join(scratch, _RECORD), "ab") as lines:
        lines.write(json.dumps([attempt, what.encode(errors="replace").decode()]).encode() + b"\n")


def _library_is_probing() -> bool:
    """Says whether the caller is a library that tries ldconfig, git or IPv6 as it loads, and then does without."""
    libraries = sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module, file = frame.f_globals.get("__name__"), frame.f_code.co_filename
        if module in ("platform", "ctypes.util", "uuid"):
            return True
        if frame.f_code.co_name == "<module>":
            return module != "__main__" and (file.startswith(libraries) or f"-packages{os.sep}" in file)
    return False


class Sandbox:
    """Tells how far this process and its forks are contained, and what they were refused. It starts the record."""

    def __init__(self, scratch: str, allow: Collection[str], enforced: bool) -> None:
        global _scratch
        _scratch, self._allow = scratch, allow
        self.level: Literal["full", "partial"] = "full" if enforced else "partial"
        real.open_file(os.path.join(scratch, _RECORD), "w").close()

    @property
    def refusals(self) -> list[Refusal]:
        """What was refused, each once, but not the probes that libraries make as they load."""
        with real.open_file(os.path.join(_scratch, _RECORD), encoding="ascii") as lines:
            return [Refusal(*json.loads(line)) for line in dict.fromkeys(lines) if line.endswith("\n")]

    def explain(self, exception: BaseException) -> str | None:
        """Says why containment stopped the replay and what to do about it. None if nothing shows that it did."""
        chain = [(error, "".join(traceback.format_exception_only(error))) for error in faults.chain(exception)]
        for _, text in chain:
            if match := _MESSAGE.search(text):
                return f"The cell tried to {match[1]} `{match[2]}`. {self._advice(match[1])}"
        paths = [what for attempt, what in reversed(self.refusals) if attempt == WRITE]
        for error, text in chain:
            if "network" not in self._allow:
                if _HUB_MESSAGE.search(text):
                    return f"The cell needs a Hugging Face Hub file that is not cached. {self._advice(NETWORK)}"
                if os.strerror(errno.ENETDOWN) in text:
                    return f"A library tried to use the network. {self._advice(NETWORK)}"
            if path := _refused_path(error, text, paths):
                return f"The cell tried to {WRITE} `{path}`. {_ADVICE[WRITE]}"
        return None

    def _advice(self, attempt: str) -> str:
        allowed = json.dumps(sorted({*self._allow, "network" if attempt == NETWORK else "programs"}))
        return _ADVICE[attempt].format(allow=f"run `%config CudaDoc.replay_allow = {allowed}` and replay again")


def _refused_path(error: BaseException, text: str, paths: list[str]) -> str | None:
    """Returns the refused path that a library's error names, or else the latest, which comes first in `paths`."""
    if isinstance(error, OSError | RuntimeError) or type(error).__module__ != "builtins":
        for path in paths:
            if re.search(rf"(?<![\w.-]){re.escape(os.path.basename(path))}(?![\w/-]|\.\w)", text):
                return path
    return paths[0] if paths and _DENIED.search(text) and not getattr(error, "filename", None) else None
