"""Who a watched process is, within its job. Ranks learn this from their launcher, and never talk to each other."""

from __future__ import annotations

import dataclasses
import os
import socket
import sys
import time
from dataclasses import dataclass

from ..support import home

_NAMES_THE_JOB = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT")


@dataclass
class Process:
    key: str  # names the recorder's ring. Workers share their parent's
    job: str  # the same on every rank, but a launcher may use it again
    pid: int
    host: str
    started: float
    script: str = ""
    report_dir: str | None = None
    rank: int | None = None
    world_size: int | None = None
    device: str | None = None

    @classmethod
    def this(cls, report_dir: str | os.PathLike[str] | None, script: str | None = None) -> Process:
        pid, host, started = os.getpid(), socket.gethostname(), time.time()
        key = home.key_of(f"script {host} {pid} {started}")
        job = key if _number("RANK") is None else " ".join(os.environ.get(name, "") for name in _NAMES_THE_JOB)
        folder = None if report_dir is None else os.path.abspath(os.path.expanduser(report_dir))
        return cls(key, job, pid, host, started, script or "".join(sys.argv[:1]), folder).now()

    def now(self) -> Process:
        """A worker has its own pid, and a script may set its rank itself."""
        return dataclasses.replace(self, pid=os.getpid(), rank=_number("RANK"), world_size=_number("WORLD_SIZE"))


def _number(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else None
