"""A dataset that changes as it is read is neither cleared nor blamed, and one that only augments or caches is both."""

import itertools
import random

import numpy as np
import pytest
import torch

from cudadoc.explain.samples.rereading import Rereader
from cudadoc.explain.samples.source import Source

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


DATA = """
class Data(Dataset):
    def __init__(self):
        self.y, self.reads = (np.arange(64) % 3 + 1).reshape(64, 1), 0
        self.y[40] = 0
        self.rows = [{{"y": y}} for y in self.y[:, 0].tolist()]
    def __len__(self):
        return 64
    def __getitem__(self, n):
        {}
def collate(rows):
    for row in rows:
        row["y"] -= 1
    return torch.tensor([row["y"] for row in rows])
ds = Data()
"""
IN_PLACE = "y = self.y[n]; y -= 1; return y"


def train(options=""):
    return f"for y in DataLoader(ds, 8, {options}):\n    classify(y.flatten())"


@pytest.mark.parametrize(
    ("read", "options"),
    [
        (IN_PLACE, ""),
        ("return self.rows[n].pop('y') - 1", ""),
        ("self.reads += 1; return self.y[(self.reads - 1) % 64] - 1", ""),
        ("return self.rows[n]", "collate_fn=collate"),
    ],
)
def test_nothing_is_built_on_second_reads(protected, origin_of, read, options):
    origin = origin_of(DATA.format(read), train(options))

    assert (origin["changes_when_read"], origin["dataset"]) == (True, "ds")
    assert not any(origin[key] for key in ("samples", "came_with", "conversion", "made_by", "surveyed"))
    assert [advice["cause"] for advice in protected.report()["advice"]] == ["dataset_changes_when_read"]


@pytest.mark.colab
def test_with_workers_the_first_read_names_the_sample_and_a_scan_does_not_clear_it(origin_of, scan_of):
    origin = origin_of(DATA.format(IN_PLACE), train("num_workers=1"))

    assert (origin["changes_when_read"], origin["samples"], origin["conversion"]) == (True, [40], None)
    assert not (origin["shown_samples"] or origin["surveyed"])
    scan = scan_of()
    assert (scan["conclusive"], scan["offenders"]) == (False, []) and "changes as it is read" in scan["detail"]


def test_a_change_in_another_field_leaves_the_sample_named(origin_of, scan_of):
    data = DATA.format("self.reads += 1; return self.reads, self.y[n] - 1")

    origin = origin_of(data, train().replace("for y", "for _, y"))

    assert (origin["changes_when_read"], origin["samples"], origin["shown_samples"][0]["parts"]) == (False, [40], {})
    assert [offender["index"] for offender in scan_of()["offenders"]] == [40]
