import pytest

from cudadoc.program.source.cell import Cell
from cudadoc.rerun.replay import cells_behind


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["x = 1", "y = 2", "x = y"], [1, 2]),
        (["x = []", "print(x)", "x.append(1)", "plot(x)", "x.head()"], [0, 2]),
        (["x = 1", "if y:\n    x = 2"], [0, 1]),
        (["def f():\n    return z", "z = 1", "x = f()"], [0, 1, 2]),
        (["x = []", "def fill():\n    x.append(1)", "fill()"], [0, 1, 2]),
        (["x = []", "def fill(rows):\n    rows[:] = [1]", "fill(x)"], [0, 1, 2]),
        (["import torch", "torch.save(1, 'f')", "torch.manual_seed(0)", "x = torch.rand(1)"], [0, 2, 3]),
        (["x = Net()", "o = SGD(x.parameters())", "x(1).backward()\no.step()"], [0, 1, 2]),
        (["seed(1)\nx = 1", "%reset -f", "if y:\n    x = 2"], [2]),
        (["from a import *", "from b import *", "y = 1", "x = f()"], [0, 1, 3]),
        (["%%bash\nx=1", "!pip install y\n%time x = 2"], [1]),
    ],
)
def test_the_cells_behind_x(texts, expected):
    history = [Cell(text, count) for count, text in enumerate(texts)]

    assert [cell.count for cell in cells_behind(["x"], history)] == expected


def test_reading_an_iterator_counts_as_changing_it():
    history = [Cell("x = make()", 0), Cell("for _ in x:\n    break", 1), Cell("y = 1", 2)]

    assert [cell.count for cell in cells_behind(["x"], history, consumed=["x"])] == [0, 1]
