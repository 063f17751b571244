import pytest
from hypothesis import given
from hypothesis import strategies as st

from cudadoc.program.source.cell import Cell

NAMES = st.sampled_from("abcd")
SHAPES = [
    "{0} = {1}",
    "{0} += {1}",
    "if {0}:\n    {1} = {2}",
    "if {0}:\n    {1} = 1\nelse:\n    {1} = {2}",
    "for {0} in range({1} % 2):\n    {2} = {0}",
    "{0} = sum([{1} for {1} in range({2} % 3)])",
    "def f({0}={1}):\n    return {0} + {2}\nf()",
    "class K:\n    {0} = 1\n    def m(self):\n        return {1}\nK().m()",
    "try:\n    {0} = 1 // {1}\nexcept ZeroDivisionError:\n    {2} = {0}",
]
STATEMENTS = st.builds(str.format, st.sampled_from(SHAPES), NAMES, NAMES, NAMES)


@given(st.lists(STATEMENTS, max_size=5).map("\n".join), st.tuples(*[st.integers(0, 1)] * 4))
def test_a_cell_runs_the_same_with_only_the_names_that_it_reads(text, values):
    found = Cell(text).usage
    everything = dict(zip("abcd", values, strict=True))
    reached = {name: value for name, value in everything.items() if name in found.reads}

    exec(text, everything)
    exec(text, reached)

    assert all(reached[name] == everything[name] for name in "abcd" if name in reached)
    assert found.binds <= reached.keys()


@pytest.mark.parametrize(
    ("text", "reads"),
    [
        ("model = build()\nmodel(x)", {"build", "x"}),
        ("def f(model):\n    return model.data", set()),
        ("del model", set()),
        ("%%time\n!ls\n%time y = x", {"x"}),
        ("globals()['x']", {"globals", "x"}),
    ],
)
def test_what_a_cell_does_not_read_is_left_out(text, reads):
    assert Cell(text).usage.reads == reads
