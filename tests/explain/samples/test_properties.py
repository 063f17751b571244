"""Tracking and naming over generated loaders, on the CPU and in this process."""

import gc
import sys
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

from cudadoc.explain.samples import scan, targets, tracking
from cudadoc.explain.samples.cutting import identify_in_arrays
from cudadoc.explain.samples.identify import identify
from cudadoc.program.source import frames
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


def scanned(rows, classes):
    """Returns the origin and the final scan for rows of labels, of which the first batch has a bad one."""
    loader = DataLoader(rows, 4, collate_fn=torch.cat)
    argument = next(iter(loader))
    finding = finding_for(argument, classes)
    finding.origin = identify(finding, argument, {"rows": rows}, alive=True, contained=True)
    *_, result = scan.scan(targets.sources(tracking.recent(), {"rows": rows}), finding)
    return finding.origin, result


@given(order=st.permutations(range(3)), seed=st.integers(0, 99))
@settings(max_examples=18)
def test_the_label_is_found_wherever_a_collator_puts_it(order, seed):
    """The tokens and the group hold the bad value too."""
    rng = np.random.default_rng(seed)
    parts = [([0, 1, 2, 3, *rng.integers(0, 9, 2).tolist()], 3 if n == 2 else n % 3, 3 - n % 2) for n in range(8)]
    rows = [tuple(row[place] for place in order) for row in parts]

    def collate(batch):
        return [torch.tensor([row[order.index(place)] for row in batch]) for place in range(3)]

    tracking.install()
    try:
        loader = DataLoader(rows, 8, collate_fn=collate)
        _, labels, _ = next(iter(loader))
        origin = identify(finding_for(labels, 3), labels, {"rows": rows}, alive=True, contained=True)
    finally:
        tracking.remove()

    assert (origin.samples, origin.sample_field, origin.batch_field) == ([2], f"[{order.index(1)}]", "[1]")


def test_a_sample_without_the_field_is_counted_too(tracked):
    origin, result = scanned([torch.tensor(labels).long() for labels in ([0, 1], [7, 1], [], [2]) * 2], 3)

    assert (origin.affected, origin.surveyed) == (result.offender_count, result.scanned) == (2, 8)
    assert (result.value_counts, result.valid_counts) == ({"7": 2}, {"0": 2, "1": 4, "2": 2})


def test_of_very_many_values_only_some_are_counted(tracked):
    _, result = scanned(list(torch.arange(1200).view(12, 100)), 3)

    assert (result.offender_count, len(result.offenders), result.valid_counts) == (12, 12, {})
    assert 200 <= len(result.value_counts) < 400  # the GPU's own bad values are always counted


def test_without_a_known_field_the_scan_chooses_one_and_says_what_it_could_not_read(tracked):
    class Labels(torch.utils.data.Dataset):
        def __len__(self):
            return 6

        def __getitem__(self, n):
            return torch.tensor([7, n]), [0, 7, 1, 2, 9][n]

    variables = {"first": TensorDataset(torch.zeros(2, 2).long(), torch.tensor([0, 1])), "second": Labels()}
    next(iter(loader := DataLoader(ConcatDataset(variables.values()), 2)))
    found = targets.sources(tracking.recent(), variables | {"loader": loader})

    *_, result = scan.scan(found, finding_for(torch.tensor([0, 7]), 3))

    assert [(each.index, each.within) for each in result.offenders] == [(3, "second[1]"), (6, "second[4]")]
    assert (result.field_name, result.scanned, result.conclusive) == ("[1]", 8, False)
    assert "not seen to become" in result.detail and "1 of `loader.dataset` could not be read" in result.detail


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    shape=st.sampled_from([(), (5,), (3, 4)]),
    batch_size=st.integers(1, 24),
    classes=st.integers(1, 3),
    strays=st.dictionaries(st.integers(0, 47), st.integers(3, 4), min_size=1, max_size=6),
    batch=st.sampled_from(["y[i : i + n]", "y[order[i : i + n]]", "y.split(n)[i // n]", "y[order.split(n)[i // n]]"]),
    seed=st.integers(0, 99),
)
def test_only_guilty_rows_of_an_array_are_named(tmp_path_factory, shape, batch_size, classes, strays, batch, seed):
    torch.manual_seed(seed)
    labels, order = torch.randint(0, classes, (48, *shape)), torch.randperm(48)
    for index, value in strays.items():
        labels.view(48, -1)[index, -1] = value
    path = tmp_path_factory.mktemp("cut") / "train.py"
    path.write_text(f"for i in range(0, 48, n):\n    check({batch})\n")
    found = []

    def check(argument):
        if (argument >= 3).any() and not found:
            finding, frame = finding_for(argument, 3), sys._getframe(1)
            finding.site = frames.site_of(frame)
            finding.origin = identify_in_arrays(finding, argument, variables, [frame], alive=True)
            found.extend([finding, eval(batch, variables | {"y": torch.arange(48)}).tolist()])

    variables = {"y": labels, "order": order, "n": batch_size, "check": check}
    exec(compile(path.read_text(), path, "exec"), variables)
    finding, rows = found
    *_, result = scan.scan(targets.sources([], variables, finding.origin), finding, in_sandbox=False)

    guilty = sorted(strays.keys() & set(rows))
    assert finding.origin.samples == guilty or ("split" in batch and len(strays) > 1 and not finding.origin.samples)
    assert {each.index: each.values for each in result.offenders} == {n: {str(v): 1} for n, v in strays.items()}
