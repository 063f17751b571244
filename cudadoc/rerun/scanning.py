"""The kernel's side of "Find all bad samples": a fork reads the data if it can, and a worker if it cannot."""

import contextlib
import functools
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import replace
from typing import NoReturn

import psutil
import torch

from ..explain.samples import scan as reading
from ..explain.samples.targets import Target, sources
from ..program.objects.peek import is_a
from ..program.objects.walk import contents
from ..report import Finding, Scan
from ..sandbox import Sandbox, forked
from ..support import faults, memory, torch_internals
from . import merge, process
from .inputs import ReplayInputs
from .job import LOADERS, Message, Outcome, raised
from .process import Declined, Request

_AS_SAVED = "The GPU is lost, so this is the data as it was saved at the failure. Later changes may be missing."
_READING = "Reading the dataset"
_MAX_WALKED = 20_000
COPIED_BYTES = 256 * memory.MB  # of the files that a fork finds open for update


class _GpuRefused(BaseException):
    """The dataset tried to start CUDA in a fork. It is no Exception, so that the dataset does not catch it."""


def scan(inputs: ReplayInputs, request: Request) -> None:
    """Scans the dataset behind the report's finding, and publishes the result, or as much of it as there is."""
    before, found = request.report, Scan()
    finding, alive = before.finding, before.context == "alive"

    def note(so_far: Scan | None) -> None:
        nonlocal found
        found = so_far or found
        total = "" if found.total is None else f" of {found.total:,}"
        request.tell(f"Scanning the dataset: {found.scanned:,}{total} samples read, {found.offender_count:,} bad")

    def run() -> None:
        if not (finding and (datasets := sources(inputs.loaders, inputs.namespace, finding.origin))):
            raise Declined("The data no longer exists.")
        objection = functools.partial(memory.overuse, request.memory, memory.private_bytes(psutil.Process()))
        terms = forked.Terms(request.deadline, request.stop, request.allow, (), COPIED_BYTES, objection)
        with contextlib.closing(scan_live(datasets, finding, alive, terms, inputs.namespace)) as scans:
            for so_far in scans:
                note(so_far)
        if found.state == "not_run":
            outcome = _in_worker({LOADERS: datasets}, inputs, request, lambda told: note(told.scan))
            if outcome.state != "not_reproduced":  # which says that it ran to its end
                note(_cut_short(found, outcome))
            elif not alive:
                note(_with_detail(found, _AS_SAVED))

    request.publish(replace(before, scan=replace(before.scan or Scan(), state="running", detail=None)))
    if ending := request.attempt(run):
        found = _cut_short(found, ending)
    report = merge.with_scan(before, _with_detail(found, process.MORE_TIME) if found.state == "timed_out" else found)
    if not ending:
        inputs.revise_advice(report)
    request.publish(report)


def scan_live(
    targets: list[Target], finding: Finding, alive: bool, terms: forked.Terms, variables: Mapping[str, object]
) -> Generator[Scan, None, None]:
    """Scans the data as it is now: in a fork, where open handles work, or plain tensors in the kernel.

    Yields the result so far, and last the final one. That is "not_run" if only a worker can read the dataset.
    `alive` says that the GPU can still be read.
    """
    if all(target.source.is_read_in_kernel(alive) for target in targets):
        scans = _in_kernel(reading.scan(targets, finding, variables, in_sandbox=False), terms)
    elif forked.can_contain() and not any(map(_holds_gpu_tensors, targets)):
        scans = forked.stream(functools.partial(_in_fork, reading.scan(targets, finding, variables)), terms)
    else:
        yield Scan("not_run")
        return
    latest = Scan("running")
    try:
        with contextlib.closing(scans):
            for latest in scans:
                yield replace(latest, state="running")
    except forked.CutShort as ending:
        latest = replace(latest, state=ending.state, detail=ending.detail, conclusive=False)
    yield latest


def _holds_gpu_tensors(target: Target) -> bool:
    with torch_internals.DisableTorchFunction():
        held = contents((target.source.dataset, target.source.collate), {}, _MAX_WALKED)
        return any(is_a(part, torch.Tensor) and part.is_cuda for part in held)


def _in_kernel(scans: Iterator[Scan], terms: forked.Terms) -> Generator[Scan, None, None]:
    while not terms.stop.is_set() and time.monotonic() < terms.deadline:
        try:
            with torch_internals.DisableTorchFunction(), torch_internals.DisableTorchDispatch():
                found = next(scans, None)
        except RuntimeError as error:  # another cell may have killed the GPU
            raise forked.CutShort("failed", raised(_READING, error)) from None
        if found is None:
            return
        yield found
    raise forked.CutShort("cancelled" if terms.stop.is_set() else "timed_out")


def _in_fork(scans: Iterator[Scan], sandbox: Sandbox) -> Iterator[Scan]:
    def refuse_gpu() -> NoReturn:
        raise _GpuRefused

    torch.cuda._lazy_init = refuse_gpu  # a dataset could catch torch's own error, and give another sample instead
    found = Scan()
    try:
        with torch_internals.DisableTorchDispatch():
            for found in scans:
                yield found
    except (Exception, SystemExit, _GpuRefused) as error:
        faults.note("the scan", error)
        if is_a(error, _GpuRefused) or reading.needs_gpu(error):
            yield Scan("not_run")
        else:
            detail = sandbox.explain(error) or raised(_READING, error)
            yield replace(found, state="failed", detail=detail, conclusive=False)


def _in_worker(
    roots: dict[str, object], inputs: ReplayInputs, request: Request, on_message: Callable[[Message], None]
) -> Outcome:
    """Saves the datasets, and has a worker read them. A lost GPU leaves only the state from before the cell."""
    alive = request.report.context == "alive"
    saved = inputs.save_for_scan(roots) if alive else inputs.before_cell
    if saved is None:
        raise Declined("This dataset can be scanned only from a copy of the variables, and none was made.")
    with contextlib.closing(saved) if alive else contextlib.nullcontext():
        job = inputs.job(None, saved, request, **({} if alive else roots))
        return process.run(job, inputs.scratch.folder, request, on_message)


def _cut_short(found: Scan, ending: Outcome) -> Scan:
    state = ending.state if ending.state in ("cancelled", "timed_out") else "failed"
    return replace(found, state=state, detail=ending.detail)


def _with_detail(found: Scan, sentence: str) -> Scan:
    return replace(found, detail=" ".join(filter(None, [found.detail, sentence])))
