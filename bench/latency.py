"""How long the user waits for the recorded report, and for the replay's finding, in real kernels."""

from __future__ import annotations

import time

from tests import gpu
from tests.kernel import LOAD, Notebook

from .tables import Row, spread

REPEATS = 5

# It runs before cudadoc is loaded, so its hook is called ahead of cudadoc's, just after the traceback.
STOPWATCH = """
import time, torch
import torch.nn.functional as F
times, shell = {}, get_ipython()
shell.events.register("post_run_cell", lambda _: times.update(traceback=time.perf_counter()))
publish = shell.display_pub.publish
def timed_publish(data, *args, **kwargs):
    publish(data, *args, **kwargs)
    if any("cudadoc.report" in kind for kind in data):
        times.setdefault("report", time.perf_counter())
shell.display_pub.publish = timed_publish
"""
LATE_FAILURE = """
scores, good = torch.zeros(32, 10, device="cuda"), torch.arange(32, device="cuda") % 10
for step in range(1, {steps} + 1):
    if step == {steps}:
        good, times["failure"] = good + 1, time.perf_counter()
    F.cross_entropy(scores, good)
torch.cuda.synchronize()
"""
MODEL = """
import time, torch
from torch import nn
device = "cuda" if torch.cuda.is_available() else "cpu"
net = nn.Sequential({layers}).to(device)
optimizer = torch.optim.Adam(net.parameters())
features, labels = torch.randn({steps} * 64, {sample}), torch.arange({steps} * 64) % 10
labels[-1] = 10
"""
CONVOLUTIONS = (
    "nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), "
    "nn.Linear(32, 10)"
)
MODELS = {
    "500 steps of a two-layer perceptron": MODEL.format(
        layers="nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 10)", steps=500, sample=256
    ),
    "100 steps of a two-layer convolutional network": MODEL.format(layers=CONVOLUTIONS, steps=100, sample="3, 32, 32"),
}
TRAINING = """
for x, y in zip(features.split(64), labels.split(64)):
    optimizer.zero_grad()
    nn.functional.cross_entropy(net(x.to(device)), y.to(device)).backward()
    optimizer.step()
"""


def to_report(steps: int) -> tuple[float, float]:
    """Milliseconds from the bad call to the end of IPython's traceback, and from there to the report."""
    with Notebook() as notebook:
        notebook.ok(STOPWATCH, LOAD)
        notebook.run(LATE_FAILURE.format(steps=steps))
        if notebook.report()["finding"]["runs"] != steps - 1:
            raise RuntimeError("the wrong call was reported")
        times = notebook.value("times")
    return (times["traceback"] - times["failure"]) * 1e3, (times["report"] - times["traceback"]) * 1e3


def to_plain_traceback() -> float:
    """The same wait without cudadoc."""
    with Notebook() as notebook:
        notebook.ok(STOPWATCH)
        notebook.run(LATE_FAILURE.format(steps=1))
        times = notebook.value("times")
    return float(times["traceback"] - times["failure"]) * 1e3


def to_replayed_finding(model: str) -> float:
    with Notebook() as notebook:
        notebook.ok(LOAD, "%config CudaDoc.record = False", model)
        notebook.run(TRAINING + "torch.cuda.synchronize()")
        began = time.perf_counter()
        notebook.click("Replay on CPU")
        unfinished = ("not_run", "running")
        result = notebook.until(
            lambda seen: any(each["finding"] or each["replay"]["state"] not in unfinished for each in seen.reports)
        )
        seconds = time.perf_counter() - began
    if not result.reports[-1]["finding"]:
        raise RuntimeError(f"the replay found nothing: {result.reports[-1]['replay']}")
    return seconds


def on_plain_cpu(model: str) -> tuple[float, float, float]:
    """Seconds for a new process to import torch, for the cell to fail on CPU, and for all of it."""
    program = f"""
import sys, time
print(time.time())
import torch
print(time.time())
{model}
print(time.time())
sys.excepthook = lambda *_: print(time.time())
{TRAINING}"""
    start, imported, ready, failed = map(float, gpu.run_python("-c", program, CUDA_VISIBLE_DEVICES="").stdout.split())
    return imported - start, failed - ready, failed - start


def _report_rows() -> list[Row]:
    reports: dict[int, list[tuple[float, float]]] = {1: [], 100_000: []}
    tracebacks, rows = [], []
    for _ in range(REPEATS):
        for steps, samples in reports.items():
            samples.append(to_report(steps))
        tracebacks.append(to_plain_traceback())
    for steps, samples in reports.items():
        total, own = spread([sum(each) for each in samples], " ms"), spread([each[1] for each in samples], " ms")
        result = f"{total}, of which cudadoc takes {own} after IPython's traceback"
        rows.append((f"From the failure to the recorded report, at step {steps:,}", "at most 100 ms", result))
    return [*rows, ("From the failure to IPython's traceback, without cudadoc", "", spread(tracebacks, " ms"))]


def _replay_row(name: str, model: str) -> Row:
    replays, plain = zip(*[(to_replayed_finding(model), on_plain_cpu(model)) for _ in range(REPEATS)], strict=True)
    imports, cells, totals = (spread(samples, " s", 1) for samples in zip(*plain, strict=True))
    allowed = spread([imported + 1.5 * cell for imported, cell, _ in plain], " s", 1)
    target = f"at most {allowed}: a torch import, {imports}, plus 1.5x the cell, {cells}"
    result = f"{spread(replays, ' s', 1)}; the whole notebook as a script on CPU takes {totals}"
    return f"From the click to the replayed finding, after {name}", target, result


def measure() -> list[Row]:
    return _report_rows() + [_replay_row(name, model) for name, model in MODELS.items()]
