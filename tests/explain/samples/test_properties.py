"""Tracking and naming over generated loaders, on the CPU and in this process."""

import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

from cudadoc.explain.samples import scan, targets, tracking
from cudadoc.explain.samples.identify import identify
from cudadoc.report import Finding, Site, TensorInfo, Valid


@pytest.fixture
def tracked():
    tracking.install()
    yield
    tracking.remove()


def epochs_of(loader, count=2):
    torch.manual_seed(0)
    seen = []
    for _ in range(count):
        for batch in loader:
            seen.append(batch.tolist())
            if epochs := tracking.recent():
                assert epochs[0].batches[-1] == seen[-1]
    return seen, torch.get_rng_state().tolist()


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}, {"num_workers": 1, "in_order": False}],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_last_batch_is_known_and_nothing_changes(options):
    plain = epochs_of(DataLoader(range(23), 4, shuffle=True, **options))
    tracking.install()
    try:
        assert epochs_of(DataLoader(range(23), 4, shuffle=True, **options)) == plain
        assert tracking.recent()
    finally:
        tracking.remove()


def test_tracking_holds_neither_data_nor_iterator(tracked):
    array, dataset = np.zeros(8), TensorDataset(torch.zeros(8))
    iterator = iter(DataLoader(dataset, 2))
    held = [weakref.ref(each) for each in (dataset, iterator, next(iterator)[0])]
    list(DataLoader(array, 2))

    del dataset, iterator
    gc.collect()

    assert [each() for each in held] == [None] * 3
    assert not weakref.getweakrefcount(array)


def finding_for(argument, classes):
    bad = argument[argument >= classes].unique().tolist()
    tensors = [TensorInfo("target", list(argument.shape), "int64")]
    valid = Valid("label", 0, classes - 1)
    return Finding("", "", "guarded", Site("", 1), bad_values=bad, tensors=tensors, valid=valid)


@settings(max_examples=25)
@given(
    size=st.integers(8, 40),
    batch_size=st.integers(1, 9),
    shape=st.sampled_from([(), (5,), (3, 4)]),
    strays=st.dictionaries(st.integers(0, 7), st.integers(3, 9), min_size=1, max_size=3),
    wrap=st.sampled_from(["none", "subset", "concat"]),
    seed=st.integers(0, 99),
)
def test_exactly_the_guilty_samples_are_named_and_scanned(size, batch_size, shape, strays, wrap, seed):
    torch.manual_seed(seed)
    labels, decoys = torch.randint(0, 3, (size, *shape)), torch.randint(0, 10, (size, *shape, 2))
    for index, value in strays.items():
        labels.view(size, -1)[index, -1] = value
    data = TensorDataset(torch.arange(100, 100 + size), decoys, labels)
    wrapped = {"none": data, "subset": Subset(data, torch.randperm(size)), "concat": ConcatDataset([data])}[wrap]
    tracking.install()
    try:
        loader = DataLoader(wrapped, batch_size, shuffle=True)
        numbers, _, argument = next(batch for batch in loader if (batch[2] >= 3).any())
        finding = finding_for(argument, 3)

        finding.origin = identify(finding, argument, {"data": data}, alive=True, contained=True)
        *_, result = scan.scan(targets.sources(tracking.recent(), {"data": data}), finding)
    finally:
        tracking.remove()

    assert finding.origin.samples == sorted(strays.keys() & set((numbers - 100).tolist()))
    assert (finding.origin.dataset, finding.origin.sample_field) == ("data", "[2]")
    assert {each.index: each.values for each in result.offenders} == {n: {str(v): 1} for n, v in strays.items()}
