"""The time and the memory of a dry run, by the size of the dataset and the number of epochs."""

import contextlib
import threading
import time

import psutil

from tests.kernel import LOAD_PROTECTED, Notebook

COLUMNS = ("Samples", "Epochs", "Time", "Its process's own memory, at most", "Growth of the kernel")
SIZES = ((1_000, 1), (1_000, 1_000), (100_000, 1_000), (1_000_000, 1_000))
DATA = """
import torch
import torch.nn.functional as F
from torch import nn
ids = torch.arange({samples})
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(ids % 1000, ids % 10), 64)
model = nn.Sequential(nn.Embedding(1000, 16), nn.Linear(16, 10)).cuda()
optimizer = torch.optim.Adam(model.parameters())
"""
RUN = """%%cudadebug --dry-run
for epoch in range({epochs}):
    for x, y in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(x.cuda()), y.cuda()).backward()
        optimizer.step()
"""


def own_megabytes(process: psutil.Process) -> float:
    """Returns a process's memory without the files that it maps, such as libraries and the saved dataset."""
    with contextlib.suppress(psutil.Error):
        return float(((info := process.memory_info()).rss - getattr(info, "shared", 0)) / 2**20)
    return 0


def row(samples: int, epochs: int) -> tuple[str, ...]:
    with Notebook() as notebook:
        notebook.ok(LOAD_PROTECTED, DATA.format(samples=samples))
        kernel = psutil.Process(notebook.value("__import__('os').getpid()"))
        before, peaks, done = own_megabytes(kernel), [0.0], threading.Event()

        def watch() -> None:
            while not done.wait(0.2):
                peaks.extend(map(own_megabytes, kernel.children(recursive=True)))

        threading.Thread(target=watch, daemon=True).start()
        began = time.monotonic()
        notebook.run(RUN.format(epochs=epochs), timeout=3600)
        seconds = time.monotonic() - began
        done.set()
        scan = notebook.report()["scan"]
        if (scan["scanned"], scan["conclusive"]) != (samples, True):
            raise RuntimeError(f"the dry run did not clear the data: {scan}")
        growth = own_megabytes(kernel) - before
        return f"{samples:,}", f"{epochs:,}", f"{seconds:.1f} s", f"{max(peaks):.0f} MB", f"{growth:.0f} MB"


def measure() -> list[tuple[str, ...]]:
    return [row(*size) for size in SIZES]
