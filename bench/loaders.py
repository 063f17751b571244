"""What remembering each batch's indices costs an epoch on the CPU. Run it as `python -m bench.loaders`."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

import torch
from torch.utils.data import DataLoader, TensorDataset

from cudadoc.explain.samples import tracking

from .tables import TARGET_COLUMNS, Row, spread, table

PAIRS = 60
BATCHES = 100


def epoch_of(batch_size: int, workers: int, trains: bool) -> Callable[[], None]:
    """The data is in memory and the model is tiny, so that the loader's own cost is as large a share as it can be."""
    size = BATCHES * batch_size
    data = TensorDataset(torch.randn(size, 16), torch.randint(0, 4, (size,)))
    loader = DataLoader(data, batch_size, shuffle=True, num_workers=workers, persistent_workers=workers > 0)
    model = torch.nn.Linear(16, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def epoch() -> None:
        for x, y in loader:
            if trains:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()

    return epoch


def ratios(epoch: Callable[[], None], pairs: int) -> Iterator[float]:
    """Of the main process's CPU time, with and without tracking, in alternating order."""

    def seconds(tracked: bool) -> float:
        if tracked:
            tracking.install()
        began = time.process_time()
        epoch()
        spent = time.process_time() - began
        tracking.remove()
        return spent

    epoch()
    for pair in range(pairs):
        timed = {tracked: seconds(tracked) for tracked in ((True, False) if pair % 2 else (False, True))}
        yield timed[True] / timed[False]


def measure(pairs: int = PAIRS) -> list[Row]:
    torch.set_num_threads(1)
    cases = {
        "A CPU epoch of a linear model, batches of 32": (32, 0, True),
        "The same with batches of 1": (1, 0, True),
        "The same with batches of 32 and two workers": (32, 2, True),
        "The loader alone, batches of 32": (32, 0, False),
    }
    return [(name, "1.02x", spread(list(ratios(epoch_of(*case), pairs)), "x", 3)) for name, case in cases.items()]


if __name__ == "__main__":
    print(table(TARGET_COLUMNS, measure()))
