import pytest
from hypothesis import given
from hypothesis import strategies as st

from cudadoc.program.source.cell import Cell
from cudadoc.program.source.slicing import Program

NAMES = st.sampled_from("abcd")
SHAPES = ["{0} = [{1}[0] + 1]", "{0} = {1} + {2}", "{0}[0] += {1}[-1]", "{0}.append(len({1}))"]


@given(st.lists(st.builds(str.format, st.sampled_from(SHAPES), NAMES, NAMES, NAMES), max_size=8))
def test_a_slice_alone_gives_the_same_value(texts):
    cells = [Cell(text) for text in ["a = [1]\nb = [2]", "c = [3]\nd = [4]", *texts]]
    everything, sliced = {}, {}

    exec("\n".join(cell.text for cell in cells), everything)
    exec("\n".join(reversed([statement.text for statement, _ in Program(cells).behind(["a"])])), sliced)

    assert sliced["a"] == everything["a"]


@pytest.mark.parametrize(
    ("text", "line", "expected"),
    [
        ("y = 0\ny = z\nz = 1\nuse(y)\ny = 2", 4, ["y = z"]),
        ("y = 0\nif c:\n    y = 1\nuse(y)", 4, ["y = 1", "y = 0"]),
        ("for x, y in loader:\n    use(y)", 2, ["for x, y in loader:"]),
        ("def f(y):\n    y = y + shift\n    use(y)\ny = 5\nshift = 1", 3, ["y = y + shift", "shift = 1"]),
    ],
)
def test_the_statements_behind_y(text, line, expected):
    cell = Cell(text)

    assert [statement.text for statement, _ in Program([cell]).behind(["y"], cell.statement_at(line))] == expected
