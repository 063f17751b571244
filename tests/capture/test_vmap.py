"""Under vmap, a finding has the user's own call, values and limit, and positions in the tensor that was passed."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap

from tests.capture.forks import on_gpu
from tests.capture.watching import cuda, recorded, stopped, watching, zeros

pytestmark = pytest.mark.colab


def total(ids, table):
    return F.embedding(ids, table).sum()


def pick(row, at):
    return row[at]


def ids():
    return cuda([[0, 1, 2], [3, 12, 4]])


# A call -> its name, bad values, their positions, and the shapes of the checked argument and of one table.
CALLS = {
    "tables": (lambda: vmap(total)(ids(), zeros(2, 10, 4)), "embedding", [12], [[1, 1]], [[2, 3], [10, 4]]),
    "one table": (lambda: vmap(total, (0, None))(ids(), zeros(10, 4)), "embedding", [12], [[1, 1]], [[2, 3], [10, 4]]),
    "same ids": (
        lambda: vmap(total, (None, 0))(ids(), zeros(5, 10, 4)),
        "embedding",
        [12],
        [[1, 1]],
        [[2, 3], [10, 4]],
    ),
    "in_dims": (lambda: vmap(pick, (1, 1))(zeros(10, 2), ids().t()), "index", [12], [[1, 1]], [[3, 2], [10]]),
    "nested": (
        lambda: vmap(vmap(total), (1, 0))(ids()[:, None], zeros(1, 2, 10, 4)),
        *("embedding", [12], [[1, 0, 1]], [[2, 1, 3], [10, 4]]),
    ),
    "grad inside": (
        lambda: vmap(grad(total, 1))(ids(), zeros(2, 10, 4)),
        "embedding",
        [12],
        [[1, 1]],
        [[2, 3], [10, 4]],
    ),
    "grad outside": (
        lambda: grad(lambda tables: vmap(total)(ids(), tables).sum())(zeros(2, 10, 4)),
        *("embedding", [12], [[1, 1]], [[2, 3], [10, 4]]),
    ),
    "loss": (
        lambda: vmap(F.cross_entropy)(zeros(2, 3, 10), ids()),
        "cross_entropy",
        [12],
        [[1, 1]],
        [[2, 3], [3, 10]],
    ),
    "sequences": (
        lambda: vmap(grad(F.cross_entropy), (0, 1))(zeros(2, 1, 10, 3), ids()[None]),
        *("cross_entropy", [12], [[0, 1, 1]], [[1, 2, 3], [1, 10, 3]]),
    ),
    "index_select": (
        lambda: vmap(lambda rows, at: rows.index_select(0, at))(zeros(2, 10, 4), ids()),
        *("index_select", [12], [[1, 1]], [[2, 3], [10, 4]]),
    ),
    "in a loop": (lambda: vmap(torch.take)(zeros(2, 10), ids()), "take", [12], [[1, 1]], [[2, 3], [10]]),
    "draw": (
        lambda: vmap(lambda row: row.multinomial(1), 1, randomness="different")(cuda([[1.0, 1], [1, 1], [-1, 1]])),
        *("multinomial", [-1], [[2, 0]], [[3, 2]]),
    ),
}


def assert_matches(finding, name):
    if name != "draw" or hasattr(torch.library, "get_kernel"):
        shapes = [tensor.shape for tensor in finding.tensors]
        assert (finding.call, finding.bad_values, finding.bad_positions, shapes) == CALLS[name][1:], name
        assert finding.bound == (None if name == "draw" else 10) and finding.site.file == __file__


@pytest.mark.parametrize("mode", ["protection", "guard"])
@on_gpu
def test_a_stop(mode):
    watcher = watching(mode)
    for name, (call, *_) in CALLS.items():
        assert_matches(stopped(watcher, call), name)


@pytest.mark.parametrize("name", ["tables", "loss"])
@on_gpu
def test_the_recorder(name):
    assert_matches(recorded(watching("recorder"), CALLS[name][0]), name)


@on_gpu
def test_a_bad_id_that_lands_in_another_examples_table():
    watcher, tables = watching("protection"), torch.arange(20.0, device="cuda").view(2, 10, 1)
    assert (
        vmap(total)(cuda([[12], [-1]]), tables).tolist() == [12, 9] and watcher.stops.found.stopped is None
    )  # the GPU survives
    assert stopped(watcher, lambda: vmap(total)(cuda([[12], [10]]), tables)).bad_values == [10, 12]
    watcher.switch(record=True, guard=True)
    assert stopped(watcher, lambda: vmap(total)(cuda([[12], [-1]]), tables)).bad_values == [-1, 12]
