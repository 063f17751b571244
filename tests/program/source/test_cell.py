"""A cell's Python is what IPython makes of it, on the editor's lines."""

import ast
import pickle
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st
from IPython.core.inputtransformer2 import TransformerManager

from cudadoc.program.source.cell import Cell

pytestmark = pytest.mark.colab
# IPython 7 cannot run this line on Python 3.12 or newer.
SHELL_ASSIGNMENT = "cfg.files = !ls" if "getoutput" in TransformerManager().transform_cell("a = !b") else "cfg.x = %ls"
PIECES = [
    "a = b",
    "!ls",
    "!ls \\\n  -l",
    SHELL_ASSIGNMENT,
    "model?",
    "%time c = d",
    "e = %timeit -o -n 3 f(g)",
    "%env A=1 \\\n B",
    "text = '''\n!not a magic \\\n%nor this\n'''",
    "h = (1\n  % 2)",
    "if i:\n    !echo",
    "",
]


@given(st.lists(st.sampled_from(PIECES), max_size=6), st.sampled_from(["", "\n", "%%time\n", "%%cudadebug\n\n"]))
def test_every_compiled_line_maps_to_the_editors(pieces, head):
    body = "\n".join(["first = 1", *pieces, "last = wanted"])
    cell = Cell(head + body)

    compiled = ast.parse(cell.body)

    assert ast.dump(compiled) == ast.dump(ast.parse(TransformerManager().transform_cell(body)))
    assert [cell.editor_line(node.lineno) for node in compiled.body] == [node.lineno for node in cell.tree.body]
    assert cell.statement_at(len(cell.lines)).text == "last = wanted"


@pytest.mark.parametrize(
    ("text", "reads"),
    [
        (">>> y = model(x)\n>>> y", {"model", "x"}),
        ("In [1]: y = model(x)", {"model", "x"}),
        ("other?\nmodel(x)", {"model", "x"}),
        (f"{SHELL_ASSIGNMENT}\nmodel(x)", {"cfg", "model", "x"}),
        ("  model(x)\n  z", {"model", "x", "z"}),
        ("y = %time model(x)", {"model", "x"}),
        ("%time !ls\nx", {"x"}),
        ("if x:\n    y\n  z", set()),
        ("%%bash\nx", set()),
    ],
)
def test_what_ipython_can_run_is_read(text, reads):
    assert Cell(text).usage.reads == reads


def test_parsing_neither_warns_nor_makes_an_old_warning_show_again():
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        for _ in range(2):
            warnings.warn("once", stacklevel=1)
            assert Cell(r"pattern = '\d' + x").usage.reads == {"x"}

    assert [str(warning.message) for warning in shown] == ["once"]


def test_a_statement_gives_its_text_and_place():
    cell = Cell("def f(é):\n    for a in g(é,\n               2):  \n        # note\n        b = 'é'; c = 1", 4)

    loop, first = cell.statement_at(3), cell.statement_at(5)

    assert loop.text.rstrip() == "for a in g(é,\n           2):"
    assert (first.text, first.code(first.node.value), first.site.where) == ("b = 'é'", "'é'", "In [4], line 5, in f")
    assert pickle.loads(pickle.dumps(cell)).statement_at(5).text == "b = 'é'"
