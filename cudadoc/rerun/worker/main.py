"""The entry point of the replay's process. It contains itself before it imports torch or any of the user's code."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import pickle
import sys
import threading
import time
import traceback
import types
from pathlib import Path

import psutil

from ... import sandbox
from ...support import children, faults
from ..job import JOB, Job, Message, Outcome
from .channel import Channel


class _Discarded(io.TextIOWrapper):
    def __init__(self) -> None:
        super().__init__(open(os.devnull, "wb"), encoding="utf-8", errors="replace")  # noqa: SIM115


def main(folder: str, kernel_pid: str) -> None:
    scratch = Path(folder)
    job: Job = pickle.loads((scratch / JOB).read_bytes())
    channel = Channel(scratch)
    faults.forward = lambda fault: channel.send(Message(fault=fault))
    if sys.platform == "linux":
        children.end_with(int(kernel_pid))
        children.make_expendable()
    sys.path[:] = job.path
    with contextlib.suppress(OSError):
        os.chdir(job.folder)
    try:
        containment = sandbox.install(scratch, job.allow)
    except sandbox.NotEnforced as error:
        channel.finish(Outcome("declined", detail=str(error)))
    channel.containment = containment.level
    channel.send(Message(pid=os.getpid()))  # the process that the kernel started may now be its supervisor
    if sys.platform != "linux":
        threading.Thread(target=_die_with, args=(int(kernel_pid),), daemon=True).start()
    sys.stdout, sys.stderr, sys.argv = _Discarded(), _Discarded(), [""]
    module = types.ModuleType("__main__")
    kept, sys.modules["__main__"] = sys.modules["__main__"], module  # noqa: F841
    try:
        gc.disable()  # collecting while torch is imported finds nothing, and takes a good part of the time
        from .attempt import Attempt

        gc.freeze()
        gc.enable()
        channel.finish(Attempt(job, channel, containment, vars(module)).outcome())
    except Exception as error:
        faults.record("the replay", error)
        where = traceback.extract_tb(error.__traceback__)[-1]
        detail = f"cudadoc met a fault of its own: {error!r:.300} ({os.path.basename(where.filename)}:{where.lineno})."
        channel.finish(Outcome("error", detail=detail))


def _die_with(kernel: int) -> None:
    while os.getppid() == kernel if os.name == "posix" else psutil.pid_exists(kernel):
        time.sleep(0.5)
    os._exit(1)
