"""What the recorder and the guard add to a step. It must run on the GPU; `python -m bench steps` sees to that."""

from __future__ import annotations

import ctypes
import gc
import statistics
import sys
import time
from dataclasses import dataclass, field
from typing import Any

import torch

from cudadoc.capture.watcher import Watcher

from . import workloads
from .tables import TARGET_COLUMNS, Row, spread, table

SIDES = ("plain", "recorder", "guard")
FLOOR = "empty kernels"  # Python is entered for each covered operator, and does nothing there
COUNTERS = ("launches", "syncs", "bytes_to_host")
ROUNDS = 160  # many short ones, as a shared machine's speed drifts within seconds
SAMPLE_SECONDS = 0.02
CLOCK = time.process_time if "--cpu-time" in sys.argv else time.perf_counter


@dataclass
class Measured:
    seconds: dict[str, list[float]] = field(default_factory=dict)  # for each step, by side; the lists line up
    counts: dict[str, list[int]] = field(default_factory=dict)
    bare: list[float] = field(default_factory=list)  # for one small index_select, in the same rounds
    calls: int = 0  # that were checked in one step

    def ratio(self, side: str) -> str:
        return spread([on / off for on, off in zip(self.seconds[side], self.seconds["plain"], strict=True)], "x", 3)

    def added_to_each_call(self, side: str) -> str:
        added = [(on - off) / self.calls for on, off in zip(self.seconds[side], self.seconds["plain"], strict=True)]
        times_bare = statistics.median(each / bare for each, bare in zip(added, self.bare, strict=True))
        return f"{spread([each * 1e6 for each in added], ' µs')}, or {times_bare:.1f}x"

    def costs(self, side: str) -> list[object]:
        counts = [f"{count:,}" for count in self.counts[side]] or ["not counted"] * len(COUNTERS)
        return [spread([each * 1e3 for each in self.seconds[side]], " ms", 3), self.calls * (side != "plain"), *counts]


def _time(step: workloads.Step, repeats: int) -> float:
    step()
    torch.cuda.synchronize()
    began = CLOCK()
    for _ in range(repeats):
        step()
    torch.cuda.synchronize()
    return (CLOCK() - began) / repeats


def _count(step: workloads.Step) -> list[int]:
    """Only the simulated GPU has counters."""
    counter = getattr(ctypes.CDLL(None), "simcuda_counter", None)
    if counter is None:
        return []
    counter.restype = ctypes.c_long
    before = [counter(name.encode()) for name in COUNTERS]
    step()
    return [counter(name.encode()) - earlier for name, earlier in zip(COUNTERS, before, strict=True)]


def compare(watcher: Watcher, step: workloads.Step, sides: tuple[str, ...] = SIDES[:2]) -> Measured:
    measured, bare = Measured(), workloads.index_select()

    def switch(side: str) -> None:  # on the plain side, nothing is registered with PyTorch
        watcher.switch(record=side in ("recorder", FLOOR), guard=side == "guard")
        if side == FLOOR:
            watcher.devices = frozenset()

    def counting(*arguments: Any) -> Any:
        measured.calls += 1
        return Watcher.before(watcher, *arguments)

    for side in sides:
        switch(side)
        step()
        if side != FLOOR:
            measured.counts[side] = _count(step)
    vars(watcher)["before"] = counting
    switch("recorder")
    step()
    del watcher.before
    repeats = max(1, round(SAMPLE_SECONDS / _time(step, 3)))
    gc.collect()
    gc.freeze()  # or a pass over all of torch and transformers would land in some samples
    for number in range(ROUNDS):
        for side in sides[:: 1 if number % 2 else -1]:
            switch(side)
            measured.seconds.setdefault(side, []).append(_time(step, repeats))
            if side == "plain":
                measured.bare.append(_time(bare, 200))
    return measured


def main() -> None:
    torch.manual_seed(0)
    workloads.transformers.logging.set_verbosity_error()
    watcher = Watcher("bench")
    bert = compare(watcher, workloads.bert(), SIDES)
    sides = ("plain", "recorder", FLOOR)
    calls = {
        "100-node graph network, training step": compare(watcher, workloads.graph_network(), sides),
        "GPT-2 of width 32, generating 8 tokens": compare(watcher, workloads.generation(), sides),
        "One small `index_select`": (single := compare(watcher, workloads.index_select(), sides)),
    }
    full_size = {} if bert.counts["plain"] else workloads.FULL_SIZE  # the simulated GPU would take hours
    large = {name: compare(watcher, build(), SIDES) for name, build in full_size.items()}
    no_rule, epoch = compare(watcher, workloads.no_rule()), compare(watcher, workloads.cpu_epoch())
    watcher.close()

    rows: list[Row] = [
        (
            "Training step of a 2-layer, width-32 BERT on 8 x 32 tokens, recorder on",
            "at most 1.03x",
            bert.ratio("recorder"),
        ),
        ("The same under the guard", "at most 1.10x", bert.ratio("guard")),
    ]
    for name, measured in calls.items():
        result = "; with empty kernels ".join(measured.added_to_each_call(side) for side in sides[1:])
        target = f"at most 5x a bare `index_select` ({statistics.median(measured.bare) * 1e6:.1f} µs)"
        rows.append((f"{name}: host time added to each recorded call", target, result))
        if measured is not single:
            rows.append((f"{name}: the whole step", "", measured.ratio("recorder")))
    rows += [(f"{name}, {side} on", "", each.ratio(side)) for name, each in large.items() for side in SIDES[1:]]
    rows.append(("Operators without a rule", "1.00x", no_rule.ratio("recorder")))
    rows.append(("A CPU-only DataLoader epoch", "at most 1.02x", epoch.ratio("recorder")))
    print(table(TARGET_COLUMNS, rows), end="\n\n")

    columns = ("Step", "Side", "Time", "Checked calls", "Launches", "Synchronisations", "Bytes to the host")
    steps = [
        (name, side, *measured.costs(side))
        for name, measured in {"BERT, training step": bert, **calls, **large}.items()
        for side in measured.counts
    ]
    print(table(columns, steps))


if __name__ == "__main__":
    main()
