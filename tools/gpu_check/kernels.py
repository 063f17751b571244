"""Trials in real Jupyter kernels."""

from __future__ import annotations

import os
import time

from cudadoc.selfcheck import row
from tests.case import CASES
from tests.kernel import LOAD, LOAD_PROTECTED, KernelDied, Notebook

_SETUP = {"protection": LOAD_PROTECTED, "the recorder": LOAD, "plain PyTorch": "pass"}
_GPU_WORKS = "__import__('torch').ones(1, device='cuda').item()"
_LONG_TEXT = """
import time, torch
table, ids = torch.zeros(50, 768, device="cuda"), torch.zeros(400, 125, dtype=torch.int64)
ids[160:168] = 50
for (batch,) in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(ids), 8, pin_memory=True):
    torch.nn.functional.embedding(batch.cuda(non_blocking=True), table)
    time.sleep(0.01)
torch.cuda.synchronize()
"""
_MODEL = """
import torch, torch.nn.functional as F
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4)).cuda()
optimizer = torch.optim.Adam(model.parameters())
labels = torch.arange(4000) % 4
data = torch.utils.data.TensorDataset(torch.randn(4000, 8), labels)
def train():
    global weights
    for features, target in torch.utils.data.DataLoader(data, 8, pin_memory=True):
        weights = model[0].weight.detach().clone()
        optimizer.zero_grad()
        F.cross_entropy(model(features.cuda(non_blocking=True)), target.cuda(non_blocking=True)).backward()
        optimizer.step()
steps = lambda: int(optimizer.state[model[0].weight]["step"])
"""
_BERT = """
import time, torch, transformers
model = transformers.BertForSequenceClassification(transformers.BertConfig(**{sizes})).cuda()
optimizer, ids = torch.optim.AdamW(model.parameters()), torch.randint(1000, (16, 128), device="cuda")
def step(wrong):
    optimizer.zero_grad()
    loss = model(ids, labels=ids[:, 0] % 2 + 2 * wrong).loss
    loss.backward()
    optimizer.step()
    return loss.item()
step(False)
began = time.monotonic()
step(False), step(False)
each = (time.monotonic() - began) / 2
"""


def case(name: str, mode: str) -> None:
    chosen = next(each for each in CASES if each.name == name)
    with Notebook() as notebook:
        notebook.ok(_SETUP[mode])
        result = chosen.run(notebook)
        finding = result.reports[-1]["finding"] if result.reports else None
        wrong = chosen.differences(finding)
        if (notebook.run(_GPU_WORKS).error is None) != (mode == "protection"):
            wrong.append("the GPU died" if mode == "protection" else "the GPU did not die")
        row(f"{name}, under {mode}", not wrong, "; ".join(wrong) or f"{finding['call']}: {finding['bad_values']}")


def training_goes_on() -> None:
    with Notebook() as notebook:
        notebook.ok(LOAD_PROTECTED, _MODEL, "labels[3001] = 4")
        result = notebook.run("train()")
        found = [report["finding"]["bad_values"] for report in result.reports[:1] if report["finding"]]
        row(
            "A bad label in batch 376 is stopped",
            found == [[4]] and notebook.run(_GPU_WORKS).error is None,
            str(result.error).partition("\n")[0],
        )
        kept = notebook.value("[steps(), torch.equal(weights, model[0].weight)]")
        row("The optimizer's steps and the weights are kept", kept == [375, True], kept)
        notebook.ok("%cudadoc resume")
        row("A resume takes the remaining steps", notebook.value("steps()") == 499, notebook.value("steps()"))


def restore_after_a_real_assert() -> None:
    with Notebook() as notebook:
        notebook.ok(_SETUP["the recorder"], _MODEL, "model.eval(); labels[3001] = 4")
        before = notebook.value("model[0].weight.tolist()")
        notebook.run("model.train(); train()")
        replay = notebook.report("replay")["replay"]
        row("A real assert is replayed on CPU", replay["state"] == "reproduced", replay)
        notebook.restart()
        said = notebook.ok(LOAD, "%cudadoc restore").shown
        row("Restore brings back the weights", notebook.value("model[0].weight.tolist()") == before, said)


def long_text(mode: str) -> None:
    check = f"1,000 bad token ids in a `pin_memory=True` loop, under {mode}"
    with Notebook() as notebook:
        notebook.ok(_SETUP[mode], _GPU_WORKS)
        try:
            result = notebook.run(_LONG_TEXT, timeout=40)
        except (TimeoutError, KernelDied) as error:
            row(check, None if mode == "plain PyTorch" else False, error)
        else:
            row(check, "device-side assert" in str(result.error), f"raises, after {len(result.text):,} characters")


def snapshot_times(width: int) -> None:
    with Notebook() as notebook:
        layers = f"[torch.nn.Linear({width}, {width}, device='cuda') for _ in range(30)]"
        notebook.ok(LOAD_PROTECTED, f"import psutil, torch\nmodel = torch.nn.Sequential(*{layers})")
        size = notebook.value("torch.cuda.memory_allocated()")
        host = notebook.value("psutil.Process().memory_info().rss")
        seconds = []
        for _ in range(3):
            began = time.monotonic()
            notebook.ok("model;")
            seconds.append(f"{time.monotonic() - began:.2f} s")
        row(f"Three cells that name a model of {size / 1e6:,.0f} MB", None, ", ".join(seconds))
        on_gpu = notebook.value("torch.cuda.max_memory_allocated()") - size
        on_host = notebook.value("psutil.Process().memory_info().rss") - host
        row("Memory that they took", None, f"{on_gpu / 1e6:,.0f} MB at most on the GPU, {on_host / 1e6:,.0f} MB here")


def replay_time(mode: str, gpu_seconds: float, limit: float, sizes: dict[str, int]) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    with Notebook(OMP_NUM_THREADS=2) as notebook:
        notebook.ok(f"{_SETUP[mode]}\n%config CudaDoc.replay_seconds = {limit}", _BERT.format(sizes=sizes))
        steps = max(1, round(gpu_seconds / notebook.value("each")))
        notebook.run(f"for number in range({steps + 1}):\n    model.train(), optimizer, step(number == {steps})")
        began = time.monotonic()
        replay = notebook.report("replay")["replay"]
        seen = f"{replay['state']} after {time.monotonic() - began:.0f} s. {replay['detail'] or ''}"
        row(f"A replay on two cores, of BERT failing after {gpu_seconds} s ({steps} steps), under {mode}", None, seen)
