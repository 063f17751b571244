"""Runs one worker and watches over it: its time, its memory, and the Stop button."""

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch

from .. import sandbox
from ..report import Report
from ..report.codec import decode
from ..snapshot import StateError, Stopped
from ..support import children, faults, interrupts, memory
from .job import JOB, LOG, MESSAGES, Job, Message, Outcome, own_fault

MORE_TIME = "`%config CudaDoc.replay_seconds` sets how long the button and `%cudadoc` may take."
_PACKAGE_PARENT = str(Path(__file__).resolve().parents[2])
_START = "import sys; sys.path[0] = sys.argv[1]; from cudadoc.rerun.worker.main import main; main(*sys.argv[2:])"
_TICK_SECONDS = 0.5


class Declined(Exception):
    """A replay or a scan cannot start. The text is a sentence for the user."""


@dataclass
class Request:
    """One replay or scan: its limits, and its ways back to the notebook."""

    report: Report  # as it was when the work began
    seconds: float
    memory: float | None
    allow: list[str]
    unasked: bool
    stop: threading.Event
    deferral: interrupts.Deferral
    publish: Callable[[Report], None]
    show_progress: Callable[[str], None]
    began: float = field(default_factory=time.monotonic)

    @property
    def deadline(self) -> float:
        return self.began + self.seconds

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.began

    def tell(self, progress: str) -> None:
        self.show_progress(f"{progress} ({self.elapsed:.0f} s)")

    def attempt(self, work: Callable[[], None]) -> Outcome | None:
        """Runs work that an interrupt may end. Returns what kept it from its end, if anything did."""
        try:
            self.tell("Preparing")
            return None if not self.stop.is_set() and self.deferral.attempt(work) else Outcome("cancelled")
        except Stopped:
            return Outcome("cancelled")
        except (Declined, StateError) as reason:
            return Outcome("failed", str(reason))
        except Exception as error:
            return own_fault(error)


def run(job: Job, parent_folder: Path, request: Request, on_message: Callable[[Message], None]) -> Outcome:
    """Runs a worker. However that ends, the worker, its children and its scratch folder are gone afterwards.

    `on_message` is called at least twice a second, with an empty message if need be.
    """
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=parent_folder, ignore_cleanup_errors=True)))
        (scratch / JOB).write_bytes(pickle.dumps(job))
        (scratch / MESSAGES).touch()
        # On Windows, an empty value would hide no device.
        variables = os.environ | sandbox.environment(scratch, job.allow) | {"CUDA_VISIBLE_DEVICES": "-1"}
        command = [sys.executable, "-c", _START, _PACKAGE_PARENT, str(scratch), str(os.getpid())]
        with interrupts.deferred(), open(scratch / LOG, "wb") as log:
            worker = subprocess.Popen(
                command, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
            stack.callback(_kill, worker)
        return _watch(worker, scratch, request, on_message)


def _watch(
    worker: subprocess.Popen[bytes], scratch: Path, request: Request, on_message: Callable[[Message], None]
) -> Outcome:
    """Passes on the worker's messages until it sends its outcome, dies, or exceeds a limit."""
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
                if (found := message.outcome or message.found) and found.values:
                    found.values = torch.load(scratch / found.values, "cpu", weights_only=True)
                if message.outcome:
                    return message.outcome
                on_message(message)
            if status is not None:
                return Outcome("failed", _ending(status, scratch / LOG))
            if too_much := memory.overuse(request.memory, 0, pid):
                return Outcome("failed", too_much)
            if time.monotonic() > request.deadline:
                return Outcome("timed_out")
            if request.stop.wait(0.04):
                return Outcome("cancelled")


def _ending(status: int, log: Path) -> str:
    """Says how a worker that sent no outcome ended."""
    with open(log, "rb") as file:
        file.seek(max(0, log.stat().st_size - 300))
        last = file.read().decode(errors="replace").strip().rpartition("\n")[2]
    printed = f" The last thing it printed: {last}" if last and status >= 0 else ""
    return f"Its process {children.how_it_ended(status)}.{printed}"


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
