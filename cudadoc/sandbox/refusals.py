"""Refuses what a replay may not do, keeps a record of it, and explains it for the report."""

import contextlib
import errno
import json
import os
import re
import socket
import sys
import sysconfig
import traceback
from collections.abc import Collection
from typing import Literal, NamedTuple

from ..support import faults
from .patching import real


# Each error is of the types that libraries catch when they probe for a program or a connection.
class NetworkRefused(ConnectionError, socket.gaierror):
    pass


class ProgramRefused(FileNotFoundError, PermissionError):
    pass


class Reason(NamedTuple):
    kind: str  # "network", "programs", "input" or "files"
    error: type[Exception]
    number: int | None
    attempt: str  # completes "the cell tried to ..."
    advice: str  # {allow} becomes the line that allows this kind


class Refusal(NamedTuple):
    reason: Reason
    what: str  # the host, command, prompt or path


NETWORK = Reason(
    "network", NetworkRefused, errno.ENETDOWN, "use the network for", "A replay has no network. To allow it, {allow}."
)
PROGRAM = Reason(
    "programs", ProgramRefused, errno.ENOENT, "run", "A replay starts no other programs. To allow them, {allow}."
)
SIGNAL = Reason(
    "programs",
    PermissionError,
    errno.EPERM,
    "send a signal to",
    "A replay never signals processes that it did not start. Move that line to a cell of its own.",
)
INPUT = Reason(
    "input",
    EOFError,
    None,
    "read an answer to",
    "Nobody can type in a replay. Ask in an earlier cell and keep the answer in a variable.",
)
WRITE = Reason(
    "files",
    PermissionError,
    errno.EACCES,
    "make a direct change to",
    "A replay never changes your files, and this write could not be sent to a scratch copy. "
    "Move it to a cell of its own, or write under tempfile.gettempdir().",
)
SPACE = Reason(
    "files",
    OSError,
    errno.ENOSPC,
    "get write access to the large file",
    "A replay writes to a copy, and the disk has too little room for one. Open the file read-only, or free some space.",
)
_REASONS = {reason.attempt: reason for reason in (NETWORK, PROGRAM, SIGNAL, INPUT, WRITE, SPACE)}
# Refusals are recognised by their text, which is all that survives a DataLoader worker or `raise Other(str(error))`.
_MESSAGE = re.compile(rf"cudadoc does not let a replay ({'|'.join(_REASONS)}) `(.*?)`")
_HUB_MESSAGE = re.compile(
    r"(?i)offline ?mode ?is ?enabled|LocalEntryNotFound|outgoing traffic has been disabled"
    r"|couldn't connect to '.*' to load"
)
_DENIED = re.compile(r"Permission denied|attempt to write a readonly database|unable to open database")
_RECORD = "refusals.jsonl"
_PROBING_MODULES = {"platform", "ctypes.util", "uuid"}
_scratch = ""  # of this process's sandbox


def refuse(reason: Reason, what: str) -> Exception:
    """Records a refusal and returns the exception to raise."""
    if not _library_is_probing():
        record(_scratch, reason, what)
    message = f"cudadoc does not let a replay {reason.attempt} `{_quotable(what)}`"
    return reason.error(message) if reason.number is None else reason.error(reason.number, message)


def record(scratch: str, reason: Reason, what: str) -> None:
    """Adds to the record of refusals. It is a file, so that forked processes and the supervisor can add to it."""
    # If the disk is full, the error that the cell gets still tells.
    with contextlib.suppress(OSError), real.open_file(os.path.join(scratch, _RECORD), "ab") as lines:
        lines.write(json.dumps([reason.attempt, _quotable(what)]).encode() + b"\n")


def _quotable(what: str) -> str:
    return " ".join(what.replace("`", "'").encode(errors="replace").decode().split())[:300]


def _library_is_probing() -> bool:
    """Says whether the caller is a library that tries ldconfig, git or IPv6 as it loads, and then does without."""
    libraries = sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module, file = frame.f_globals.get("__name__"), frame.f_code.co_filename
        if module in _PROBING_MODULES:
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
        return list(dict.fromkeys(_recorded()))

    def explain(self, exception: BaseException) -> str | None:
        """Says why containment stopped the replay and what to do about it. None if nothing shows that it did."""
        chain = [(error, "".join(traceback.format_exception_only(error))) for error in faults.chain(exception)]
        for _, text in chain:
            if match := _MESSAGE.search(text):
                return self._explanation(_REASONS[match[1]], match[2])
        paths = [what for reason, what in reversed(_recorded()) if reason is WRITE]
        for error, text in chain:
            if "network" not in self._allow:
                if _HUB_MESSAGE.search(text):
                    return f"The cell needs a Hugging Face Hub file that is not cached. {self._advice(NETWORK)}"
                if os.strerror(errno.ENETDOWN) in text:
                    return f"A library tried to use the network. {self._advice(NETWORK)}"
            if path := _refused_path(error, text, paths):
                return self._explanation(WRITE, path)
        return None

    def _explanation(self, reason: Reason, what: str) -> str:
        return f"The cell tried to {reason.attempt} `{what}`. {self._advice(reason)}"

    def _advice(self, reason: Reason) -> str:
        allowed = json.dumps(sorted({*self._allow, reason.kind}))
        return reason.advice.format(allow=f"run `%config CudaDoc.replay_allow = {allowed}` and replay again")


def _recorded() -> list[Refusal]:
    with real.open_file(os.path.join(_scratch, _RECORD), encoding="ascii") as lines:
        entries = [json.loads(line) for line in lines if line.endswith("\n")]
    return [Refusal(_REASONS[attempt], what) for attempt, what in entries]


def _refused_path(error: BaseException, text: str, paths: list[str]) -> str | None:
    """Returns the refused path that a library's error names, or else the latest, which comes first in `paths`."""
    if isinstance(error, OSError | RuntimeError) or type(error).__module__ != "builtins":
        for path in dict.fromkeys(paths):
            if re.search(rf"(?<![\w.-]){re.escape(os.path.basename(path))}(?![\w/-]|\.\w)", text):
                return path
    return paths[0] if paths and _DENIED.search(text) and not getattr(error, "filename", None) else None
