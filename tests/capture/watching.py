"""What the tests of protection, the recorder and the guard share."""

import contextlib

import pytest
import torch

from cudadoc.capture import context
from cudadoc.capture.errors import BadValueError, StoppedCallError
from cudadoc.capture.watcher import Watcher

MODES = ["recorder", "protection", "guard"]
in_each_mode = pytest.mark.parametrize("mode", MODES)


def cuda(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device="cuda")


def zeros(*shape, **options):
    return torch.zeros(shape, **{"device": "cuda"} | options)


def watching(mode):
    return Watcher("test", guard=mode == "guard", protect=mode == "protection")


def recorded(watcher, call=lambda: None):
    """Makes a call that kills the context, and returns the recorder's finding, if it has one."""
    with contextlib.suppress(RuntimeError):
        call()
    error = context.failure()
    assert error is not None, "the GPU did not fail"
    evidence = watcher.verdict(error).evidence
    return evidence and evidence.finding


def stopped(watcher, call):
    """Makes a call that protection or the guard must stop, and returns its finding."""
    with pytest.raises(BadValueError if watcher.guard else StoppedCallError):
        call()
    assert context.failure() is None
    return watcher.stops.found.stopped.finding


def caught(watcher, call):
    return (stopped if watcher.guard or watcher.protect else recorded)(watcher, call)


def suspect(watcher):
    """Whom the recorder would accuse if an unseen kernel failed now."""
    torch.cuda.synchronize()
    return watcher.verdict(RuntimeError("illegal memory access")).evidence
