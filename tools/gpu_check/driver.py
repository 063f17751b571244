"""What the recorder and the snapshot assume of the driver, and what the simulated GPU imitates."""

from __future__ import annotations

import collections
import contextlib
import gc
import mmap
import os
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

from cudadoc.capture import context
from cudadoc.selfcheck import row
from cudadoc.selfcheck.trials import PINNED_LOOP, Shell, error_of

from .forks import first_line, forked

_COPIES = 64
_QUEUE = """
with torch.cuda.stream(torch.cuda.Stream() if side else torch.cuda.current_stream()):
    for _ in range(busy):
        square @ square
    for number, landing in enumerate(host):
        if number == len(host) // 2:
            F.embedding(bad, table)
        landing.copy_(ones, non_blocking=True)
        F.embedding(good if number < len(host) // 2 or number % 2 else later_bad, table)
"""


def after_a_failure() -> None:
    """Plain PyTorch."""
    error = forked(_exception)
    row("The exception", None, error.value or error.ending())
    for name, (ids, bad) in {"One bad token id": (1000, 1), "1,000 bad token ids": (1000, 1000)}.items():
        ran = forked(_bad_tokens, ids, bad, lambda: None)
        row(f"{name} of width 768", None, f"{len(ran.errors):,} bytes: {ran.assertion_text()}")
    asks: dict[str, Callable[[], object]] = {
        "`Stream.query`": lambda: torch.cuda.current_stream().query(),
        "`is_current_stream_capturing`": torch.cuda.is_current_stream_capturing,
        "`Event.record`": lambda: torch.cuda.Event().record(),
        "a launch": lambda: torch.ones(1, device="cuda"),
    }
    for name, ask in asks.items():
        ran = forked(_bad_tokens, 1000, 1000, ask)
        row(f"Who prints that text, with {name}", None, ran.value or ran.ending())


def _exception() -> str:
    with contextlib.suppress(RuntimeError):
        torch.zeros(3, device="cuda").gather(0, torch.tensor([3], device="cuda"))
    error = context.failure()
    return f"{' < '.join(each.__name__ for each in type(error).__mro__[:-3])}, {vars(error)}, {str(error)!r}"


def _bad_tokens(count: int, bad: int, ask: Callable[[], object]) -> str:
    table, ids = torch.zeros(50, 768, device="cuda"), torch.tensor([0] * (count - bad) + [50] * bad, device="cuda")
    ask()
    error_of(lambda: F.embedding(ids, table))
    time.sleep(0.5)
    unasked = os.fstat(2).st_size
    answer = error_of(ask)
    asked = os.fstat(2).st_size
    context.failure()
    return f"{unasked:,} bytes come unasked, {asked - unasked:,} during the call, which {answer}"


def order_of_copies(failures: int) -> None:
    for side in (False, True):
        seen = [forked(_fail_amid_copies, side, 3 * number) for number in range(failures // 2)]
        counts = collections.Counter(ran.value or ran.ending() for ran in seen)
        good = set(counts) == {f"{_COPIES // 2} earlier and 0 later copies landed, and the finding is [9]"}
        row(f"Failures amid queued calls, on {'a side' if side else 'the default'} stream", good, _tally(counts))


def _fail_amid_copies(side: bool, busy: int) -> str:
    shell = Shell(protect=False, snapshot=False)
    host = torch.frombuffer(mmap.mmap(-1, _COPIES * 4096), dtype=torch.int64).view(_COPIES, -1)
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 1))
    shell.variables.update(side=side, busy=busy, host=host, ones=torch.ones_like(host[0], device="cuda"))
    shell.ok(
        "good, bad, later_bad = torch.tensor([[1, 2], [1, 9], [77, 1]], device='cuda')",
        "table, square = torch.zeros(9, 4, device='cuda'), torch.zeros(2048, 2048, device='cuda')",
        "F.embedding(good, table);",
    )
    shell.run(_QUEUE)
    earlier, later = host.chunk(2)
    found = shell.finding and shell.finding.bad_values
    return f"{earlier.all(1).sum()} earlier and {later.any(1).sum()} later copies landed, and the finding is {found}"


def pinned_loops(failures: int, loaded: bool) -> None:
    seen = [forked(_fail_in_pinned_loop, loaded, number % 2) for number in range(failures)]
    counts = collections.Counter(ran.value or ran.ending() for ran in seen)
    good = set(counts) == {"survived"} if loaded else None
    row(f"Failures in a `pin_memory=True` loop, {'with' if loaded else 'without'} cudadoc", good, _tally(counts))


def _fail_in_pinned_loop(loaded: bool, workers: int) -> str:
    shell = Shell(protect=False, snapshot=False)
    if not loaded:
        shell.ok("%unload_ext cudadoc")
    shell.run(PINNED_LOOP.replace("pin_memory=True", f"pin_memory=True, num_workers={workers}"))
    failed = context.failure()
    shell.run("del scores, target")
    gc.collect()
    return "survived" if failed else "the GPU did not fail"


def misaligned_storage() -> None:
    shell = Shell()
    shell.ok("borrowed = torch.from_dlpack(torch.zeros(1_000_001, device='cuda')[1:])")
    offset = shell.variables["borrowed"].untyped_storage().data_ptr() % 8
    errors = [shell.run("borrowed += 1") for _ in range(3)]
    error = next(filter(None, errors), context.failure())
    row(f"Snapshots of a storage at {offset} modulo 8", error is None, first_line(error) or "the GPU lives")


def _tally(counts: collections.Counter[str]) -> str:
    return "; ".join(f"{count} x {what}" for what, count in counts.most_common())
