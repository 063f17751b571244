"""Step times. Each of these trials has the GPU to itself."""

from __future__ import annotations

import functools
import gc
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from bench import workloads
from cudadoc.selfcheck import row
from cudadoc.selfcheck.trials import Shell

PLAIN = "plain"
SIDES: dict[str, dict[str, bool]] = {
    PLAIN: {"record": False},
    "plain again (the noise)": {"record": False},
    "protection": {"record": True, "protect": True, "native": True},
    "protection in Python alone": {"record": True, "protect": True, "native": False},
    "the recorder": {"record": True, "protect": False},
}


def _workloads(full_size: bool) -> dict[str, Callable[[], workloads.Step]]:
    bert, gpt = ("BERT-base training, 32 x 128", "GPT-2") if full_size else ("Width-32 BERT training", "Width-32 GPT-2")
    return {
        bert: lambda: workloads.bert(full_size),
        f"{gpt} generating 8 tokens": lambda: workloads.generation(full_size),
        "100-node graph network training": workloads.graph_network,
        "A small mixture of experts generating 8 tokens": workloads.experts,
    }


def steps(full_size: bool, rounds: int, plain_times: str) -> None:
    """Leaves the plain times in a file, for `blocking`."""
    shell, plain, built = Shell(snapshot=False), {}, {}
    for name, build in _workloads(full_size).items():
        built[name] = step = build()
        repeats = _repeats(step)
        plain[name] = _compare(shell, name, functools.partial(_time, step, repeats), rounds)
        Path(plain_times).write_text(json.dumps(plain))
    name, step = next(iter(built.items()))
    size = 2**30 if full_size else 2**20
    _compare(shell, f"{name}, while a side stream downloads {size >> 20} MiB", _beside_a_download(step, size), rounds)
    if full_size:  # the profiler slows all that follows it
        for name, step in built.items():
            busy = {side: _in_cell(shell, side, functools.partial(_busy_share, step)) for side in SIDES}
            shares = ", ".join(f"{side} {share:.0%}" for side, share in busy.items())
            row(f"{name}: the share of a profiled step in which the GPU is busy", None, shares)


def blocking(full_size: bool, rounds: int, plain_times: str) -> None:
    """CUDA reads CUDA_LAUNCH_BLOCKING only when it starts, so this takes a process of its own."""
    plain = json.loads(Path(plain_times).read_text()) if Path(plain_times).exists() else {}
    for name, build in _workloads(full_size).items():
        step = build()
        repeats = _repeats(step)
        seconds = statistics.median(_time(step, repeats) for _ in range(rounds))
        ratio = f", {seconds / plain[name]:.2f}x" if name in plain else ""
        row(f"{name}: `CUDA_LAUNCH_BLOCKING=1`", None, f"{seconds * 1e3:.2f} ms{ratio}")


def _compare(shell: Shell, name: str, measure: Callable[[], float], rounds: int) -> float:
    """Many short rounds in alternating order, since a machine's speed drifts. Returns the plain time."""
    times: dict[str, list[float]] = {side: [] for side in SIDES}
    for number in range(rounds):
        for side in list(SIDES)[:: 1 if number % 2 else -1]:
            times[side].append(_in_cell(shell, side, measure))
    for side, seconds in times.items():
        ratios = [each / plain for each, plain in zip(seconds, times[PLAIN], strict=True)]
        low, middle, high = statistics.quantiles(ratios, method="inclusive")
        ratio = "" if side == PLAIN else f", {middle:.3f}x (quartiles {low:.3f} and {high:.3f})"
        row(f"{name}: {side}", None, f"{statistics.median(seconds) * 1e3:.2f} ms{ratio}")
    return statistics.median(times[PLAIN])


def _in_cell(shell: Shell, side: str, measure: Callable[[], float]) -> float:
    shell.variables["measure"] = measure
    shell.ok("\n".join(f"%config CudaDoc.{option} = {value}" for option, value in SIDES[side].items()))
    shell.ok("measured = measure()")
    return shell.variables["measured"]


def _repeats(step: workloads.Step) -> int:
    """Warms the step up, and returns how many make a sample of 50 ms."""
    _time(step, 2)
    gc.collect()
    gc.freeze()  # or a pass over all of torch and transformers would land in some samples
    return max(1, round(0.05 / _time(step, 2)))


def _time(step: workloads.Step, repeats: int) -> float:
    step()
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(repeats):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / repeats


def _beside_a_download(step: workloads.Step, size: int) -> Callable[[], float]:
    source, side = torch.zeros(size, dtype=torch.uint8, device="cuda"), torch.cuda.Stream()
    host = torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def measure() -> float:
        step()
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            host.copy_(source, non_blocking=True)
        began = time.perf_counter()
        step()
        torch.cuda.current_stream().synchronize()
        return time.perf_counter() - began

    return measure


def _busy_share(step: workloads.Step) -> float:
    """How much of three steps the GPU spends on kernels and copies."""
    step()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiled:
        began = time.perf_counter()
        step(), step(), step()
        torch.cuda.synchronize()
        seconds = time.perf_counter() - began
    on_gpu = [event for event in profiled.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return sum(event.time_range.elapsed_us() for event in on_gpu) / 1e6 / seconds
