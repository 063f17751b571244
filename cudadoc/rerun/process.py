"""Runs one worker and watches over it: its time, its memory, and the user's patience."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from .. import sandbox
from ..report.codec import decode
from ..support import faults, interrupts, memory
from .job import JOB, LOG, MESSAGES, Job, Message, Outcome

MORE_TIME = "`%config CudaDoc.replay_seconds` sets how long the button and `%cudadoc` may take."
_PACKAGE_PARENT = str(Path(__file__).resolve().parents[2])
_START = "import sys; sys.path[0] = sys.argv[1]; from cudadoc.rerun.worker.main import main; main(*sys.argv[2:])"
_TICK_SECONDS = 0.5


@dataclass
class Limits:
    deadline: float  # by time.monotonic()
    memory: float | None
    allow: list[str] = field(default_factory=list)
    unasked: bool = False
    stop: threading.Event = field(default_factory=threading.Event)


Listener = Callable[[Message], Outcome | None]


def run(job: Job, scratch: Path, limits: Limits, on_message: Listener) -> Outcome:
    """However this ends, the worker and its children are gone afterwards.

    `on_message` is called at least twice a second, with an empty message if need be. It can end the worker.
    """
    (scratch / JOB).write_bytes(pickle.dumps(job))
    (scratch / MESSAGES).touch()
    # On Windows, an empty value would hide no device.
    variables = os.environ | sandbox.environment(scratch, job.allow) | {"CUDA_VISIBLE_DEVICES": "-1"}
    command = [sys.executable, "-c", _START, _PACKAGE_PARENT, str(scratch), str(os.getpid())]
    with contextlib.ExitStack() as stack:
        with interrupts.deferred(), open(scratch / LOG, "wb") as log:
            worker = subprocess.Popen(
                command, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
            stack.callback(_kill, worker)
        return _watch(worker, scratch, limits, on_message)


def _watch(worker: subprocess.Popen[bytes], scratch: Path, limits: Limits, on_message: Listener) -> Outcome:
    pid, told, unread = worker.pid, -_TICK_SECONDS, b""
    with open(scratch / MESSAGES, "rb") as file:
        while True:
            status = worker.poll()
            *lines, unread = (unread + file.read()).split(b"\n")
            messages = [decode(Message, json.loads(line)) for line in lines]
            if not messages and time.monotonic() - told >= _TICK_SECONDS:
                messages = [Message()]
            for message in messages:
                pid, told = message.pid or pid, time.monotonic()
                if message.fault:
                    faults.add(message.fault)
                elif outcome := message.outcome or on_message(message):
                    return outcome
            if status is not None:
                return Outcome("crashed", detail=_ending(status, scratch / LOG))
            if too_much := _memory_problem(pid, limits.memory):
                return Outcome("crashed", detail=too_much)
            if time.monotonic() > limits.deadline:
                return Outcome("timed_out")
            if limits.stop.wait(0.04):
                return Outcome("cancelled")


def _memory_problem(pid: int, limit: float | None) -> str | None:
    with contextlib.suppress(psutil.Error):  # it may just have ended
        return memory.overuse(memory.private_bytes(psutil.Process(pid)), limit)
    return None


def _ending(status: int, log: Path) -> str:
    if status < 0:
        with contextlib.suppress(ValueError):
            return f"Its process crashed with {signal.Signals(-status).name}."
    with open(log, "rb") as file:
        file.seek(max(0, log.stat().st_size - 300))
        last = file.read().decode(errors="replace").strip().rpartition("\n")[2]
    return f"Its process exited with status {status}." + (f" The last thing it printed: {last}" if last else "")


def _kill(worker: subprocess.Popen[bytes]) -> None:
    with interrupts.deferred():
        sandbox.dismiss(worker.pid)
        with contextlib.suppress(OSError, psutil.Error):
            if hasattr(os, "killpg"):
                os.killpg(worker.pid, signal.SIGKILL)
            else:
                for child in psutil.Process(worker.pid).children(recursive=True):
                    child.kill()
        worker.kill()
        worker.wait()
