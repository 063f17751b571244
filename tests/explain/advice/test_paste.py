"""A line to paste reads only names that exist where it goes."""

import ast

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cudadoc.explain.advice.facts import Facts
from cudadoc.explain.advice.fixes.pasting import missing_names, pasteable
from cudadoc.program.source import document
from cudadoc.program.source.edits import Edit, with_keywords
from cudadoc.report import Error, Finding, Report, TensorInfo

PROGRAM = """import torch
early = 1
def step(batch):
    inside = batch
    loss = inside
    below = loss
late = 2
"""


@pytest.fixture
def program(tmp_path):
    (path := tmp_path / "train.py").write_text(PROGRAM)
    source = document.file(str(path))
    finding = Finding("", "", "", source.site(5, "step"), tensors=[TensorInfo("target", [1], "int64")])
    variables = {"torch": None, "early": 1, "late": 2, "step": None, "from_elsewhere": 3}
    return Facts(Report(Error("", ""), finding), finding, None, variables, [source]), source


@pytest.mark.parametrize(
    ("placement", "line", "missing"),
    [
        ("before", 2, {"early", "late", "batch", "inside", "below"}),
        ("after", 2, {"late", "batch", "inside", "below"}),
        ("before", 4, {"inside", "below"}),
        ("before", 5, {"below"}),
    ],
)
def test_a_name_exists_only_in_its_scope_and_after_it_is_set(program, placement, line, missing):
    facts, source = program
    code = "print(torch, from_elsewhere, early, late, batch, inside, below, [n for n in range(3)])"
    assert missing_names(facts, Edit(code, placement, source.statement_at(line))) == missing


def test_a_missing_import_is_added_and_any_other_name_withholds_the_whole_fix(program):
    facts, source = program
    sort, lower, unknown, broken = (
        Edit(code, "before", source.statement_at(7))
        for code in ("np.sort(early)", "early - 1", "labels - 1", "early -")
    )
    assert pasteable(facts, [sort])[0].code == "import numpy as np\nnp.sort(early)"
    assert pasteable(facts, [lower, unknown]) == pasteable(facts, [broken]) == []


@given(
    keywords=st.dictionaries(st.sampled_from("abcd"), st.sampled_from(["1", "'é, )'", "f(x, k=2)"])),
    changes=st.dictionaries(st.sampled_from("abcd"), st.sampled_from([None, "7"])),
    separator=st.sampled_from([", ", ",  # why\n        "]),
)
def test_changing_keywords_keeps_every_other_argument(keywords, changes, separator):
    arguments = separator.join(["'ü'", *(f"{name}={code}" for name, code in keywords.items())])
    statement = document.SourceFile("cell", f"if x:\n    y = loss({arguments})").statement_at(2)
    call = ast.parse(with_keywords(statement, statement.node.value, **changes).code).body[0].value
    wanted = {name: code for name, code in (keywords | changes).items() if code}
    assert {each.arg: ast.unparse(each.value) for each in call.keywords} == wanted
    assert [each.value for each in call.args] == ["ü"]
