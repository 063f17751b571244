"""The entry point of the replay's process. It contains itself before it imports torch or any of the user's code."""

import contextlib
import gc
import json
import os
import pickle
import sys
import threading
import time
import types
from pathlib import Path

import psutil

from ... import sandbox
from ...report.codec import encode
from ...support import children, faults
from ..job import JOB, MESSAGES, DryTarget, FixTarget, Job, Message, Outcome, own_fault


def main(folder: str, kernel_pid: str) -> None:
    scratch = Path(folder)
    job: Job = pickle.loads((scratch / JOB).read_bytes())
    messages = os.open(scratch / MESSAGES, os.O_WRONLY | os.O_APPEND)

    def send(message: Message) -> None:
        """After an outcome the process leaves at once, so that no `except` or `finally` of the user's gets a say."""
        os.write(messages, json.dumps(encode(message)).encode() + b"\n")
        if message.outcome:
            os._exit(0)

    faults.forward = lambda fault: send(Message(fault=fault))
    if sys.platform == "linux":
        children.end_with(int(kernel_pid))
        children.make_expendable()
    sys.path[:] = job.path
    with contextlib.suppress(OSError):
        os.chdir(job.folder)
    try:
        containment = sandbox.install(scratch, job.allow)
        send(Message(pid=os.getpid()))  # the process that the kernel started may now be its supervisor
        if sys.platform != "linux":
            threading.Thread(target=_die_with, args=(int(kernel_pid),), daemon=True).start()
        sys.stdout = sys.stderr = open(os.devnull, "w", encoding="utf-8", errors="replace")  # noqa: SIM115
        sys.argv = [""]
        module = types.ModuleType("__main__")
        kept, sys.modules["__main__"] = sys.modules["__main__"], module  # noqa: F841
        gc.disable()  # collecting while torch is imported finds nothing, and takes a good part of the time
        from .attempt import Attempt
        from .dry.run import DryAttempt
        from .non_finite import NonFiniteAttempt
        from .trial import FixAttempt

        gc.freeze()
        gc.enable()
        kind = {FixTarget: FixAttempt, DryTarget: DryAttempt}.get(type(job.target), Attempt)
        kind = NonFiniteAttempt if job.target and job.expected and job.expected.is_nan_stop else kind
        kind(job, scratch, send, containment, vars(module)).run()
    except sandbox.NotEnforced as error:
        send(Message(outcome=Outcome("not_run", str(error))))
    except Exception as error:
        send(Message(outcome=own_fault(error)))


def _die_with(kernel: int) -> None:
    while os.getppid() == kernel if os.name == "posix" else psutil.pid_exists(kernel):
        time.sleep(0.5)
    os._exit(1)
