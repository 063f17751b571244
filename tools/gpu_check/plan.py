"""What is checked, in which order, and with how much of the time."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cudadoc import selfcheck
from cudadoc.selfcheck import GpuTrial, row
from tests.case import CASES

SIMULATED_EVERY = 30
SECTIONS = {
    "self-check": "The self-check",
    "protection": "Protection, replay and restore in real kernels",
    "calls": "One bad call for each rule",
    "compiled": "Compiled code",
    "native": "The native path",
    "cases": "The cases, in real kernels",
    "steps": "Step times",
    "driver": "The driver after a failure",
    "samples": "Valid samples",
    "edges": "Calls at the edges of the rules",
    "waiting": "Snapshot and replay times",
}
_TINY_BERT = {"vocab_size": 1000, "hidden_size": 12, "num_hidden_layers": 1, "intermediate_size": 8}
_SHARDS = 8
# On the simulator these take long, and show nothing that the tests do not.
_LEFT_OUT_OF_A_SAMPLE = {"after_a_failure", "blocking", "replay_time", "restore_after_a_real_assert"}


class Stage(NamedTuple):
    name: str
    share: float  # of the time
    alone: bool  # its trials are timed, so they run one by one


ESSENTIAL = Stage("essential", 0.3, alone=False)
STEPS = Stage("steps", 0.25, alone=True)
BROAD = Stage("broad", 0.3, alone=False)
WAITS = Stage("waits", 0.15, alone=True)


class Check(NamedTuple):
    stage: Stage
    section: str
    name: str
    trial: GpuTrial
    needs: tuple[str, ...] = ()  # packages, without which it is left out


def checks(simulated: bool, every: int, scratch: Path) -> list[Check]:
    """The most valuable first. Of each long list, every `every`th entry is taken."""
    native = {"CUDADOC_NATIVE": "now", "CUDADOC_NATIVE_CACHE": str(scratch / "native")}
    found = [
        *_essential(simulated, every, native),
        *_steps(simulated, scratch, native),
        *_broad(simulated, every, native),
        *_waits(simulated),
    ]
    if simulated and every > 1:
        found = [check for check in found if check.trial.function.partition(":")[2] not in _LEFT_OUT_OF_A_SAMPLE]
    # The simulator's times mean nothing, so there no trial needs to wait for another.
    return [check._replace(stage=ESSENTIAL) for check in found] if simulated else found


def self_check() -> None:
    for each in selfcheck.rows():
        row(*each)


def _essential(simulated: bool, every: int, native: dict[str, str]) -> Iterator[Check]:
    yield Check(ESSENTIAL, "self-check", "The self-check", _trial("plan:self_check"))
    yield Check(ESSENTIAL, "native", "The native path", _trial("calls:native", **native))
    yield Check(ESSENTIAL, "protection", "Training after a stop", _trial("kernels:training_goes_on"))
    yield Check(ESSENTIAL, "protection", "Replay and restore", _trial("kernels:restore_after_a_real_assert"))
    yield Check(ESSENTIAL, "driver", "A long text", _trial("kernels:long_text", "the recorder"))
    ways: list[tuple[str, dict[str, object]]] = [
        ("embedding", {}),
        ("cross_entropy", {}),
        ("embedding", {"dynamic": True}),
        ("embedding", {"mode": "reduce-overhead"}),
    ]
    for name, options in ways[::every]:
        yield Check(ESSENTIAL, "compiled", f"Compiled {name} {options}", _trial("compiled:check", name, options))
    yield from _shards(ESSENTIAL, "calls", "calls:rules", simulated, every)
    yield from _cases(ESSENTIAL, "protection", every)


def _steps(simulated: bool, scratch: Path, native: dict[str, str]) -> Iterator[Check]:
    arguments = not simulated, 2 if simulated else 11, str(scratch / "plain.json")
    needs = "transformers", "torch_geometric"
    yield Check(STEPS, "steps", "Step times", _trial("timing:steps", *arguments, **native), needs)
    blocking = _trial("timing:blocking", *arguments, CUDA_LAUNCH_BLOCKING="1")
    yield Check(STEPS, "steps", "Step times with blocking launches", blocking, needs)


def _waits(simulated: bool) -> Iterator[Check]:
    yield Check(WAITS, "waiting", "Snapshots", _trial("kernels:snapshot_times", 256 if simulated else 4096))
    replays = [("protection", 0.1)] if simulated else [("protection", 8), ("the recorder", 2), ("the recorder", 8)]
    for mode, seconds in replays:
        trial = _trial("kernels:replay_time", mode, seconds, 30, _TINY_BERT if simulated else {})
        yield Check(WAITS, "waiting", f"A replay after {seconds} s under {mode}", trial, ("transformers",))


def _broad(simulated: bool, every: int, native: dict[str, str]) -> Iterator[Check]:
    yield from _shards(BROAD, "edges", "calls:edges", simulated, every)
    yield Check(BROAD, "driver", "PyTorch after a failure", _trial("driver:after_a_failure"))
    yield Check(BROAD, "driver", "The order of copies", _trial("driver:order_of_copies", max(2, 20 // every)))
    yield Check(BROAD, "driver", "A misaligned storage", _trial("driver:misaligned_storage"))
    if not simulated:
        yield Check(BROAD, "compiled", "A Triton kernel", _trial("compiled:triton_kernel"), ("triton",))
    for options, deterministic in [({}, False), ({}, True), ({"guard": True}, False), ({"guard": True}, True)][::every]:
        trial = _trial("samples:never_stopped", options, deterministic, every)
        yield Check(BROAD, "samples", f"OpInfo's samples, {options}, {deterministic=}", trial, ("numpy",))
    yield from _cases(BROAD, "the recorder", every)
    for loaded, failures in [(True, 25), (False, 4), (True, 25)][::every]:
        yield Check(BROAD, "driver", "Pinned loops", _trial("driver:pinned_loops", max(2, failures // every), loaded))
    if every == 1:
        trial = _trial("samples:never_stopped", {}, False, every, **native)
        yield Check(BROAD, "native", "OpInfo's samples on the native path", trial, ("numpy",))
        yield Check(BROAD, "driver", "A long text without cudadoc", _trial("kernels:long_text", "plain PyTorch"))
        names = (
            "gather",
            "index",
            "index_select",
            "index_add",
            "one_hot",
            "embedding_bag",
            "cut rows",
            "label smoothing",
        )
        for name in names:
            yield Check(BROAD, "compiled", f"Compiled {name}", _trial("compiled:check", name, {}))


def _shards(stage: Stage, section: str, function: str, simulated: bool, every: int) -> Iterator[Check]:
    count = max(1, _SHARDS // every)
    for shard in range(count):
        trial = _trial(function, shard * every, count * every, simulated)
        yield Check(stage, section, f"{SECTIONS[section]}, part {shard + 1} of {count}", trial)


def _cases(stage: Stage, mode: str, every: int) -> Iterator[Check]:
    for case in CASES[::every]:
        trial = _trial("kernels:case", case.name, mode)
        yield Check(stage, "cases", f"{case.name}, under {mode}", trial, tuple(case.expect["needs"]))


def _trial(function: str, *arguments: object, **variables: str) -> GpuTrial:
    return GpuTrial(f"{__package__}.{function}", arguments, 240, {"CUDADOC_NATIVE": "0", **variables})
