"""Scans the data as it is now: in a fork of the kernel, where open handles work, or plain tensors in the kernel."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import NoReturn

import psutil
import torch

from ...program.objects.peek import is_a
from ...program.objects.walk import contents
from ...program.source import frames
from ...report import Finding, Scan
from ...sandbox import Sandbox, forked
from ...support import faults, memory, torch_internals
from .scan import needs_gpu, scan
from .targets import Target

_MAX_WALKED = 20_000
_COPIED_BYTES = 256 * memory.MB


class _GpuRefused(BaseException):
    """The dataset tried to start CUDA in a fork. It is no Exception, so that the dataset does not catch it."""


def can_scan_here(targets: list[Target], alive: bool) -> bool:
    """Says whether `scan_now` is worth a try. `alive` says that the GPU can still be read."""
    return _is_read_in_kernel(targets, alive) or (forked.can_contain() and not any(map(_holds_gpu_tensors, targets)))


def scan_now(
    targets: list[Target],
    finding: Finding,
    alive: bool,
    deadline: float,
    stop: threading.Event,
    allow: list[str],
    most_bytes: float | None = None,
) -> Generator[Scan, None, None]:
    """Yields the result so far, in the state "running", and last of all the final one.

    That is "not_run" if the dataset turned out to use the GPU, so that only a worker can read it.
    """
    objection = functools.partial(_memory_problem, memory.private_bytes(psutil.Process()), most_bytes)
    terms = forked.Terms(deadline, stop, allow, copied_bytes=_COPIED_BYTES, objection=objection)
    if _is_read_in_kernel(targets, alive):
        scans = _in_kernel(targets, finding, terms)
    else:
        scans = forked.stream(functools.partial(_in_fork, targets, finding), terms)
    latest = Scan("running")
    try:
        with contextlib.closing(scans):
            for latest in scans:
                yield replace(latest, state="running")
    except forked.CutShort as ending:
        latest = replace(latest, state=ending.state, detail=ending.detail, conclusive=False)
    yield latest


def _is_read_in_kernel(targets: list[Target], alive: bool) -> bool:
    return all(target.source.is_read_in_kernel(alive) for target in targets)


def _holds_gpu_tensors(target: Target) -> bool:
    with torch_internals.DisableTorchFunction():
        held = contents((target.source.dataset, target.source.collate), {}, _MAX_WALKED)
        return any(is_a(part, torch.Tensor) and part.is_cuda for part in held)


def _in_kernel(targets: list[Target], finding: Finding, terms: forked.Terms) -> Generator[Scan, None, None]:
    scans = scan(targets, finding, in_sandbox=False)
    while not terms.stop.is_set() and time.monotonic() < terms.deadline:
        try:
            with torch_internals.DisableTorchFunction(), torch_internals.DisableTorchDispatch():
                found = next(scans, None)
        except RuntimeError as error:  # another cell may have killed the GPU
            raise forked.CutShort("failed", _raised(error)) from None
        if found is None:
            return
        yield found
    raise forked.CutShort("cancelled" if terms.stop.is_set() else "timed_out")


def _in_fork(targets: list[Target], finding: Finding, sandbox: Sandbox) -> Iterator[Scan]:
    def refuse_gpu() -> NoReturn:
        raise _GpuRefused

    torch.cuda._lazy_init = refuse_gpu  # a dataset could catch torch's own error, and give another sample instead
    found = Scan()
    try:
        with torch_internals.DisableTorchDispatch():
            for found in scan(targets, finding):
                yield found
    except (Exception, SystemExit, _GpuRefused) as error:
        faults.note("the scan", error)
        if is_a(error, _GpuRefused) or needs_gpu(error):
            yield Scan("not_run")
        else:
            yield replace(found, state="failed", detail=sandbox.explain(error) or _raised(error), conclusive=False)


def _raised(error: BaseException) -> str:
    site, text = frames.traceback_site(error.__traceback__), str(error).strip().partition("\n")[0][:300]
    summary = f"{type(error).__name__}: {text}".rstrip(":. ")
    return f"Reading the dataset raised an error{f' at {site.where}' if site else ''}: {summary}."


def _memory_problem(inherited: int, limit: float | None, child: int) -> str | None:
    if limit is None and memory.available() >= memory.RESERVE:
        return None  # listing the child's family takes a while
    with contextlib.suppress(psutil.Error):  # it may just have ended
        family = [leader := psutil.Process(child), *leader.children(recursive=True)]
        return memory.overuse(max(0, max(map(memory.private_bytes, family)) - inherited), limit)
    return None
