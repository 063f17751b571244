"""Reading twice tells a dataset that changes as it is read from one that only augments or caches."""

import itertools
import random

import numpy as np
import pytest
import torch

from cudadoc.explain.samples.rereading import Rereader
from cudadoc.explain.samples.source import Source

pytestmark = pytest.mark.colab  # it profiles frames
SHARED = np.random.default_rng(0)


class Items:
    def __init__(self, read):
        self.read, self.reads, self.cache = read, 0, {}
        self.y, self.rows = np.arange(8).reshape(4, 2) + 1, [{"y": 1} for _ in range(4)]
        self.generators = [np.random.RandomState(0), random.Random(0), torch.Generator()]

    def __getitem__(self, n):
        self.reads += 1
        return self.read(self, n)


def less_one(y):
    y -= 1
    return y


def changed_paths(read):
    rereader = Rereader(Source(Items(read), None))
    batch, others = [rereader.read(0), rereader.read(1)], map(rereader.read, (2, 3))
    return {path for read in itertools.chain(batch, others) for path in rereader.changes(read)}


@pytest.mark.parametrize(
    "read",
    [
        lambda self, n: (torch.rand(2), np.random.rand(2), random.random()),
        lambda self, n: (self.generators[0].rand(), self.generators[1].random()),
        lambda self, n: torch.rand(2, generator=self.generators[2]),
        lambda self, n: SHARED.random(2),
        lambda self, n: (np.random.default_rng().random(2), random.SystemRandom().randrange(2)),
        lambda self, n: self.cache.setdefault(n, torch.rand(2)) + SHARED.random(),
        lambda self, n: less_one(self.y[n].copy()),
    ],
)
def test_chance_and_caches_are_no_change(read):
    assert changed_paths(read) == set()


@pytest.mark.parametrize(
    "read",
    [
        lambda self, n: (1, less_one(self.y[n])),
        lambda self, n: (1, self.reads),
        lambda self, n: (1, self.rows[n].pop("y", 0)),
        lambda self, n: (torch.rand(2), less_one(self.y[n])),
        lambda self, n: (SHARED.random(2), less_one(self.y[n])),
        lambda self, n: (np.random.default_rng().random(2), less_one(self.y[n])),
    ],
)
def test_only_the_field_that_reading_changes_is_given(read):
    assert changed_paths(read) == {"[1]"}
