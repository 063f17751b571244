"""What protection adds to a step. It must run on the GPU; `python -m bench steps` sees to that."""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import gc
import os
import statistics
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from cudadoc.capture.watcher import Watcher

from . import workloads
from .tables import table

SIDES = ("plain", "native", "python", "recorder", "nan", "no-op")  # the last is plain again, and so shows the noise
SAMPLE_SECONDS = 0.02  # many short samples, as a machine's speed drifts within seconds
NAN_TARGET = "1.15x"  # for the guard and the check of each backward pass together
ANOMALY_ROUNDS = 8  # it is slow, and its cost is far above the noise
# The workload, and its targets on the native path and in Python.
SMALL: dict[str, tuple[Callable[[], workloads.Step], str, str]] = {
    "Width-32 BERT, training": (workloads.bert, "1.02x", "1.05x"),
    "100-node graph network, training": (workloads.graph_network, "1.08x", "1.50x"),
    "GPT-2 generation": (workloads.generation, "1.03x", "1.10x"),
    "A small mixture of experts, generation": (workloads.experts, "1.08x", ""),
}
# Only the simulated GPU has counters. On a real one the process spins while it waits, so the wall clock serves.
_counter = getattr(ctypes.CDLL(None), "simcuda_counter", None)
_clock = time.process_time if _counter else time.perf_counter


@dataclass
class Measured:
    seconds: float  # of a plain step
    ratios: dict[str, float]  # by side
    checks: dict[str, int]
    waits: dict[str, int]
    own_waits: int | None  # those of a plain step

    def ratio(self, side: str, target: str = "") -> str:
        return f"{self.ratios[side]:.3f}x" + (f" (target {target})" if target else "")


@contextlib.contextmanager
def _side(watcher: Watcher, side: str) -> Iterator[None]:
    """On the plain sides, nothing is registered with PyTorch."""
    watcher.native.allowed = side == "native"
    watcher.stop_at_nan(side == "nan")
    watcher.switch(record=side in ("native", "python", "recorder"), guard=side == "nan", protect=side != "recorder")
    if side == "native" and not watcher.native.in_use:
        raise RuntimeError(watcher.native.describe())
    with torch.autograd.set_detect_anomaly(side == "detect_anomaly"):
        yield


def _time(step: workloads.Step, repeats: int) -> float:
    step()
    torch.cuda.synchronize()
    began = _clock()
    for _ in range(repeats):
        step()
    torch.cuda.synchronize()
    return (_clock() - began) / repeats


def _totals(watcher: Watcher) -> list[int]:
    native = watcher.native.counts
    all_waits = _counter(b"syncs") if _counter else 0
    return [watcher.cost.checks + native.checks, watcher.cost.waits + native.waits, all_waits]


def compare(watcher: Watcher, step: workloads.Step, seconds: float) -> Measured:
    """Each ratio is the median over the rounds, in each of which every side is timed once."""
    counts = {}
    for side in SIDES:
        with _side(watcher, side):
            step()
            before = _totals(watcher)
            step()
            counts[side] = [after - earlier for after, earlier in zip(_totals(watcher), before, strict=True)]
    repeats = max(1, round(SAMPLE_SECONDS / _time(step, 3)))
    gc.collect()
    gc.freeze()  # or a pass over all of torch and transformers would land in some samples
    samples: dict[str, list[float]] = defaultdict(list)
    deadline, number = time.monotonic() + seconds, 0
    while number < ANOMALY_ROUNDS or time.monotonic() < deadline:
        turn = number % len(SIDES)
        order = (*SIDES[turn:], *SIDES[:turn], *(["detect_anomaly"] if number < ANOMALY_ROUNDS else []))
        for side in order[:: 1 if number % 2 else -1]:
            with _side(watcher, side):
                samples[side].append(_time(step, 1 if side == "detect_anomaly" else repeats))
        number += 1
    ratios = {
        side: statistics.median(on / off for on, off in zip(each, samples["plain"], strict=False))
        for side, each in samples.items()
    }
    checks, waits = ({side: each[column] for side, each in counts.items()} for column in (0, 1))
    return Measured(
        statistics.median(samples["plain"]), ratios, checks, waits, counts["plain"][2] if _counter else None
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=35, help="the time to spend on each workload")
    parser.add_argument("--only", default="", help="a part of a workload's name")
    options, _ = parser.parse_known_args()  # `python -m bench` passes its own on
    os.environ["CUDADOC_NATIVE"] = "now"
    torch.manual_seed(0)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    workloads.transformers.logging.set_verbosity_error()
    full_size = {} if _counter else workloads.FULL_SIZE  # the simulated GPU would take hours
    chosen = SMALL | {name: (build, "", "") for name, build in full_size.items()}
    watcher = Watcher("bench", record=False)
    rows, counts, noise = [], [], []
    for name, (build, native_target, python_target) in chosen.items():
        if options.only in name:
            each = compare(watcher, build(), options.seconds)
            ratios = each.ratio("native", native_target), each.ratio("python", python_target), each.ratio("recorder")
            nan = each.ratio("nan", NAN_TARGET if build is workloads.bert else "")
            rows.append((name, *ratios, nan, f"{each.ratios['detect_anomaly']:.2f}x"))
            own = "not counted" if each.own_waits is None else each.own_waits
            waits = each.waits["native"], each.waits["python"], own
            counts.append((name, f"{each.seconds * 1e3:.2f} ms", each.checks["python"], *waits))
            noise.append(each.ratios["no-op"])
    watcher.close()
    rows.append(("No-op: plain against plain, for the noise", f"{min(noise):.3f}x to {max(noise):.3f}x", *[""] * 4))
    clock = "Host cost of a step" if _counter else "Time of a step"
    columns = clock, "Native", "Python only", "The recorder instead", "`%%cudadebug --nan`", "`detect_anomaly`"
    print(table(columns, rows), end="\n\n")
    print(table(("One step", "Plain", "Checks", "Waits, native", "Waits, Python only", "The step's own waits"), counts))


if __name__ == "__main__":
    main()
