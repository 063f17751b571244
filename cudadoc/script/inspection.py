"""Starts the watcher for a script or a `watch` block. When that ends, looks at the GPU and reports what went wrong."""

import builtins
import contextlib
import re
import time
import traceback

import torch

from ..capture import context, runtime
from ..capture.errors import BadValueError
from ..capture.watcher import Watcher
from ..explain import diagnose
from ..explain.samples import tracking
from ..program.source import frames
from ..report import latest
from ..report.render.words import counted
from ..support import faults, interrupts
from . import rescue, store
from .store import Process, is_success

_PATIENCE = 10.0  # seconds
_ONLY_RECORDS = "With several ranks, protection could deadlock, so calls are only recorded and no weights are rescued."
# What gloo, NCCL and the rendezvous store say when another rank has gone.
_LOST_PEER = re.compile(
    r"(?i)(?:closed|reset) by (?:remote )?peer|connection was likely closed|remote process exited|ncclRemoteError"
    r"|communicator was aborted|collective operation timeout|gloo.*(?:timed out|broken pipe)"
)


def start(process: Process) -> Watcher:
    switch_on(watcher := Watcher(process.key), process)
    tracking.install()
    for limitation in watcher.limitations:
        store.tell(f"cudadoc: {limitation}")
    return watcher


def switch_on(watcher: Watcher, process: Process) -> None:
    """Adds the modes that the process asks for to those that are on."""
    if protect := process.protect and (process.now().world_size or 1) == 1 and not context.has_other_ranks():
        rescue.prepare()
    elif process.protect and not process.now().rank:
        store.tell(f"cudadoc: {_ONLY_RECORDS}")
    watcher.switch(record=True, guard=process.guard or watcher.guard, protect=protect or watcher.protect)


def stop(watcher: Watcher) -> None:
    tracking.remove()
    watcher.close(exiting=_in_a_job())  # otherwise it waits for the GPU


def conclude(
    watcher: Watcher, process: Process, raised: BaseException | None, variables: dict[str, object], quiet: bool = False
) -> Exception | None:
    """Reports a GPU failure or a stop, and returns an error if the run is to fail. `quiet` only saves the report."""
    failure = None
    with store.telling_of_faults("could not make its report"):
        failure = _gpu_failure(0 if isinstance(raised, KeyboardInterrupt) else _PATIENCE)
        passed, found = is_success(raised), watcher.stops.found
        raised = raised.__context__ if isinstance(raised, (SystemExit, KeyboardInterrupt)) else raised
        escaped = None if passed else raised
        variables = _reachable(variables, raised) if failure or found.stopped else {}
        diagnosis = diagnose.lost(watcher, failure, raised, variables) if failure else diagnose.stopped(found, raised)
        finding = diagnosis.report.finding if diagnosis else None
        ending = raised if found.in_traceback(raised) else None  # also if its handler ends with `sys.exit(0)`
        # On CPU tensors PyTorch raises too, so a program that catches the error is correct.
        if diagnosis is None or (not (failure or (ending and escaped)) and finding and finding.device == "cpu"):
            if escaped is not None and not quiet and (process := _identify(process)).rank is not None:
                lost = any(isinstance(it, RuntimeError) and _LOST_PEER.search(str(it)) for it in faults.chain(escaped))
                store.note_ending(process, diagnose.error_of(escaped), store.PEER if lost else store.ERROR)
            return None
        process, notes = _identify(process), diagnosis.report.notes
        with interrupts.deferred() as deferral:
            if failure and process.protect:
                notes.append(_ONLY_RECORDS if (process.world_size or 1) > 1 else "The GPU died, so nothing is rescued.")
            elif ending and not failure and rescue.is_prepared():  # first, as it matters more than the advice
                places = store.places_for_weights(process, diagnosis.report)
                with store.telling_of_faults("could not rescue the weights"):
                    deferral.attempt(lambda: notes.extend(rescue.save_once(ending, places)))
            elif not failure and rescue.is_prepared():
                notes.append(f"The script went on after {counted(found.stop_count, 'stop')}, so nothing is rescued.")
            if finding and finding.evidence == "guarded":
                failure = failure or BadValueError("The guard stopped a call, and its error was caught")
            report = diagnose.complete(diagnosis, variables, deferral)
            if not hasattr(builtins, "__IPYTHON__"):
                report.context = "ended"  # there is no kernel to restart
            store.publish(process, report, quiet=quiet)
            if not quiet:
                latest.report = report
                watcher.stops.take()
                watcher.reported()
    return failure


def _in_a_job() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def _gpu_failure(patience: float) -> Exception | None:
    """Returns the GPU's error, if any. In a job it only polls, since a collective whose peer has gone never ends."""
    if patience and not _in_a_job():
        return context.failure()
    deadline = time.monotonic() + patience
    try:
        for device in context.used_devices():
            while not runtime.is_idle(device) and time.monotonic() < deadline:
                time.sleep(0.01)
    except RuntimeError:
        return context.failure()  # a dead context answers at once
    return None


def _reachable(variables: dict[str, object], raised: BaseException | None) -> dict[str, object]:
    """Adds the variables of the user's frames in the traceback, since scripts often keep their model in a function."""
    found = dict(variables)
    for frame, _ in traceback.walk_tb(raised.__traceback__ if raised else None):
        if frames.is_users(frame):
            found |= {name: value for name, value in frame.f_locals.items() if name != "self" or name not in found}
    return found


def _identify(process: Process) -> Process:
    process = process.now()
    if process.rank is None and _in_a_job():  # started by torch.multiprocessing.spawn
        process.rank, process.world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    with contextlib.suppress(RuntimeError):
        if devices := context.used_devices():
            process.device = f"cuda:{torch.cuda.current_device() if devices[1:] else devices[0]}"
    return process
