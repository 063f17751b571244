"""In these notebooks, `|` parts the cells, `;` parts a cell's lines, and the counts start at 1."""

import random
import re

import pandas as pd
import pytest
import torch
from torch import nn

from cudadoc.program.source.cell import Cell
from cudadoc.program.source.rerun import cells_after_fix, pasted
from cudadoc.report import Advice

MODEL = nn.Linear(1, 3)
VARIABLES = {
    "model": MODEL,
    "opt": torch.optim.SGD(MODEL.parameters()),
    "criterion": nn.CrossEntropyLoss(),
    "df": pd.DataFrame({"label": [1], "stars": [2]}),
    "y": torch.zeros(1),
    "loader": torch.utils.data.DataLoader([0]),
    "val_loader": torch.utils.data.DataLoader([0]),
    "pd": pd,
    "SIZE": 3,
    "losses": [],
    "steps": 0,
}
TRAIN = "for xb, yb in loader:;    criterion(model(xb), yb).backward();    opt.step()"
BUILD = "model = Net()|opt = SGD(model.parameters())"


def notebook(text, failed=(), ids=""):
    texts = enumerate(text.replace(";", "\n").split("|"), 1)
    return [Cell(each, n, ids[n - 1 : n] or None, failed=n in failed) for n, each in texts]


def fix(cell, code, placement="after", line=1):
    return Advice("cause", "", code, placement=placement, site=cell.site(line), last_line=line)


def plan(text, count, code, placement="after", line=1, **options):
    cells = notebook(text, **options)
    return cells_after_fix([fix(cells[count - 1], code, placement, line)], cells[:-1], cells[-1], VARIABLES)


def counts(rerun):
    return [cell.count for cell in rerun.cells]


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        ("val_loader = DataLoader(df)", True),
        ("val_loader = DataLoader(df);show(next(iter(val_loader)))", True),
        ("df.drop(columns='id', inplace=True)", True),
        ("for part in [df]:;    part['a'] = 0", True),
        ("sets = {};sets['val'] = df", True),
        ("print(df.describe())", False),
        ("df.boxplot()", False),
        ("df.label.value_counts().plot.bar()", False),
        ("fig, ax = plt.subplots();ax.hist(df.label)", False),
        ("first, second = next(iter(df));print(first)", False),
        ("for row in df:;    print(row)", False),
        ("def rows():;    return df", False),
        ("class Rows(Dataset):;    def __len__(self):;        return len(df)", False),
        ("print(len(df));other = Net()", False),
        ("other = Net(df.shape[1])", False),
        ("other = Net(SIZE, pd.NA)", False),
        ("model.eval();print(model(df))", False),
        ("import pandas as pd;SIZE = 3", False),
        ("SIZE = 4", True),
        ("model = Net();opt = SGD(model);noise = randn(3);more = noise + 1", False),
    ],
)
def test_a_fix_of_the_labels_reaches(between, expected):
    text = f"df = read();import pandas as pd;SIZE = 3|model = Net()|{between}|loader = DataLoader(df)|opt = SGD(model)"

    rerun = plan(f"{text}|{TRAIN}", 1, "df['label'] -= 1")

    assert rerun[1:] == ({}, [], True, [])
    assert counts(rerun) == [1, *[3] * expected, 4, 6]


@pytest.mark.parametrize(
    ("line", "is_safe"),
    [
        ("y = y // 10", False),
        ("y -= 1", False),
        ("y, rest = split(y)", False),
        ("y.sub_(1)", False),
        ("y[y > 0] -= 1", False),
        ("y[y == 1] = 0;y[y == 2] = 1", False),
        ("df.drop(columns='id', inplace=True)", False),
        ("df['label'] = df.label - 1", False),
        ("del df['id']", False),
        ("rows.append(1)", False),
        ("z = y;del y", False),
        ("for part in (df, other):;    part['label'] -= 1", False),
        ("df['label'] = df['stars'] - 1", True),
        ("df['label'] = df.stars - 1;df['b'] = df['a']", True),
        ("model = model.to(device)", True),
        ("X, y = X.to(device), y.to(device)", True),
        ("y[57] = 255", True),
        ("y[y == 5] = 0", True),
    ],
)
@pytest.mark.parametrize("is_failing", [False, True])
def test_a_cell_that_cannot_run_twice_needs_the_one_that_made_its_variable(line, is_safe, is_failing):
    text = f"X, y, df, other, rows, model = read()|n = 1;{line}{';' if is_failing else '|'}use(n)"

    rerun = plan(text, 2, "n = 2", "replace")

    assert (1 not in counts(rerun), rerun.rebuilt == {}, rerun.is_repeatable) == (is_safe, is_safe, True)


@pytest.mark.parametrize(
    ("text", "count", "code", "placement", "expected"),
    [
        ("y = read()|z = 1|use(y)", 2, "y = y - 1", "after", [1, 2, 3]),
        ("y = read()|y -= 1|use(y)", 2, "pass", "replace", [1, 2, 3]),
        ("y = read()|y[57] = 255|use(y)", 2, "y[57] = 0", "replace", [2, 3]),
        ("y = read()|y[57] = 255|use(y)", 2, "y[58] = 255", "replace", [1, 2, 3]),
        ("y = read()|a = f(y)|y = other()|use(a, y)", 2, "a = g(y)", "replace", [1, 2, 3, 4]),
        ("y = read()|loader = f(y)|for x, y in loader:;    use(y)", 2, "loader = g(y)", "replace", [1, 2, 3]),
        ("y = read()|ds = Set(y)|z = 1|use(ds)", 3, "y -= 1", "after", [1, 2, 3, 4]),
        ("n = 1;a, b = random_split(d)|c = f(a)|use(c, n)", 1, "n = 2", "before", [1, 2, 3]),
        ("n = 1;a, b = train_test_split(d, random_state=0)|c = f(a)|use(c, n)", 1, "n = 2", "before", [1, 3]),
        ("def f(): return 1|def g(): return f()|a = g()|b = 2|use(a)", 1, "def f(): return 0", "replace", [1, 3, 5]),
        ("class A: n = 1|class B(A): pass|b = B()|use(b)", 1, "class A: n = 0", "replace", [1, 2, 3, 4]),
        ("n = 1|def f(): return n|a = f()|use(a)", 1, "n = 0", "replace", [1, 3, 4]),
        ("y = read()|def f(v): v -= 1|f(y);n = 1|use(y)", 3, "n = 2", "after", [1, 3, 4]),
    ],
)
def test_the_cells_to_run(text, count, code, placement, expected):
    assert counts(plan(text, count, code, placement)) == expected


def test_a_model_in_the_edited_cell_is_rebuilt_with_its_optimizer_and_trained_again():
    text = f"y = read()|y = y // 10;{BUILD}|{TRAIN}|loader = DataLoader(y)|model = model.cuda();{TRAIN}"

    rerun = plan(text, 2, "y = y // 10 - 1", "replace")

    assert (counts(rerun), rerun.rebuilt, rerun.retrains) == ([1, 2, 3, 4, 5, 6], {"model": 2}, [4])
    assert rerun.cells[1].text == "y = y // 10 - 1\nmodel = Net()"


@pytest.mark.parametrize("line", ["losses.append(1)", "steps += 1", "if steps < 3: steps = 3", "model = keep(model)"])
def test_the_records_of_a_training_loop_go_on_with_its_model(line):
    text = f"y = read()|losses = [];steps = 0;{BUILD}|loader = f(y)|{TRAIN};    {line}"

    assert counts(plan(text, 1, "y = y - 1")) == [1, 4, 5]


def test_a_fix_inside_a_loop_needs_no_earlier_cell_for_the_loops_own_names():
    assert counts(plan(f"model = Net();xb = 1|{TRAIN}", 2, "yb = yb - 1", "before", 2)) == [2]


def test_an_unknown_first_cell_cannot_be_repeated():
    assert not plan("y -= 1|use(y)", 1, "y -= 2", "replace").is_repeatable


def test_a_cell_that_ran_twice_is_named_once_after_the_one_that_made_its_variable():
    cells = notebook("y = read()|y -= 1|z = f(y)|y -= 1|use(z)")

    assert counts(cells_after_fix([], cells[:-1], cells[-1], VARIABLES, also=[cells[3]])) == [1, 4, 3, 5]


@pytest.mark.parametrize("ids", ["", "abcdacd"])
def test_a_second_fix_finds_the_cells_that_the_first_did_not_reach(ids):
    text = "n = 3;y = read()|m = f(n)|d = g(y)|use(m, d)|n = 3;y = read();y = y - 1|d = g(y)|use(m, d)"

    assert counts(plan(text, 5, "n = 4", "replace", failed=[4], ids=ids)) == [5, 2, 7]


def test_a_cell_that_was_inserted_later_keeps_its_place():
    text = "y = read()|d = g(y)|use(d)|y = y[y < 5]|d = g(y)|use(d)"

    assert counts(plan(text, 1, "y = y - 1", failed=[3])) == [1, 4, 5, 6]


def test_a_line_in_a_file_cannot_be_mended_by_running_cells():
    line = fix(Cell("y = 1"), "y = 0", "replace")

    assert not cells_after_fix([line], [], Cell("use(y)", 1), {}).is_repeatable


@pytest.mark.parametrize("failing", ["use(y);model = wrap(model)", "model = tune(model, y)"])
def test_what_the_failing_cell_never_reached_needs_no_undoing(failing):
    cells = notebook(f"model = Net()|y = pd.read_csv('y')|{failing}")
    cells[-1].failed_line = 1

    rerun = cells_after_fix([fix(cells[1], "y = y - 1")], cells[:-1], cells[-1], VARIABLES)

    assert (counts(rerun), rerun.rebuilt, rerun.is_repeatable) == ([2, 3], {}, True)


@pytest.mark.parametrize(
    ("between", "kind", "expected", "run_on"),
    [
        ("model = Net()|opt = SGD(model)|schedule = Decay(opt)", "ExponentialLR", [1, 2, 4, 5, 6], []),
        ("model = Net()|opt = SGD(model)|schedule = Decay(opt)", "LambdaLR", [1, 2, 5, 6], []),
        ("model = Net();opt = SGD(model)|schedule = Decay(opt)", "ExponentialLR", [1, 2, 5], ["schedule"]),
        ("model = Net()|opt = SGD(model);schedule = Decay(opt)|schedule.step()", "ExponentialLR", [1, 2, 6], []),
    ],
)
def test_a_schedule_that_has_run_on_is_made_anew_unless_that_costs_the_model(between, kind, expected, run_on):
    opt = torch.optim.SGD(MODEL.parameters())
    schedule = getattr(torch.optim.lr_scheduler, kind)(opt, 0.5 if kind == "ExponentialLR" else lambda n: 0.5**n)
    opt.step()
    schedule.step()
    cells = notebook(f"y = read()|loader = DataLoader(y)|{between}|{TRAIN};    schedule.step()")
    variables = VARIABLES | {"opt": opt, "schedule": schedule}

    rerun = cells_after_fix([fix(cells[0], "y[57] = 0")], cells[:-1], cells[-1], variables)

    assert (counts(rerun), rerun.run_on, rerun.rebuilt) == (expected, run_on, {})


def test_lines_are_pasted_with_the_cells_own_indentation():
    cell = Cell("if a:\n\tb = 1\nc = 2", 4, "id", random_state=b"state")
    lines = [fix(cell, "if d:\n    e()", "before", 2), fix(cell, "b = 0", "replace", 2), fix(cell, "f()", "after", 3)]

    assert pasted(cell, lines) == Cell("if a:\n\tif d:\n\t    e()\n\tb = 0\nc = 2\nf()", 4, "id", random_state=b"state")


def test_a_chain_of_a_thousand_cells():
    text = "|".join(["y = read()", *(f"y = y + {n}" for n in range(1000)), "use(y)"])

    assert counts(plan(text, 1001, "y = y - 1")) == list(range(1, 1003))


SHAPES = [
    "A = [N, N]",
    "A = [B[0] + N, C[1]]",
    "A = [each + N for each in A]",
    "A = B + C",
    "A[0] = N",
    "A[1] += B[0]",
    "A[B[0] % 2] = N",
    "A.append(B[-1])",
    "A, B = list(B), list(A)",
    "def f(): return [A[0], N]",
    "A = f()",
    "def g(v): v[0] += N",
    "g(A)",
    "d = {'x': list(A), 'y': [N, N]}",
    "d['x'] = d['y'] + A",
    "d['y'] = d['y'] + [N]",
    "A = list(d['x'])",
    "for part in (A, B): part[0] += N",
    "if A[0] % 2: B = [N, N]",
    "print(A)",
]
START = [
    "a = [1, 2]",
    "b = [3, 4]\nc = [5, 6]",
    "def f(): return [0, 0]\ndef g(v): pass",
    "d = {'x': [1, 1], 'y': [2, 2]}",
]


def final_values(cells, variables):
    for cell in cells:
        exec(cell.text, variables)
    return {name: variables[name] for name in "abcd"}


@pytest.mark.parametrize("seed", range(3))
def test_the_listed_cells_give_what_a_fresh_run_gives(seed):
    draw = random.Random(seed)

    def line():
        names = dict(zip("ABC", draw.sample("abc", 3), strict=True))
        return re.sub("[ABCN]", lambda match: names.get(match[0], str(draw.randrange(99))), draw.choice(SHAPES))

    for _ in range(150):
        texts = [*START, *("\n".join(line() for _ in range(draw.randint(1, 3))) for _ in range(draw.randint(2, 6)))]
        cells = [Cell(text, n, str(n)) for n, text in enumerate(texts)]
        edited = draw.choice(cells[len(START) :])
        placement = draw.choice(["replace", "before", "after"])
        lines = [fix(edited, line(), placement, draw.randint(1, len(edited.lines)))]
        final_values(cells, variables := {})

        rerun = cells_after_fix(lines, cells[:-1], cells[-1], variables)

        fresh = final_values([pasted(cell, lines) for cell in cells], {})
        assert rerun.is_repeatable
        assert final_values(rerun.cells, variables) == fresh, f"{texts}, {lines}, {counts(rerun)}"


def test_cells_from_before_a_reset_are_not_run_again():
    earlier = "y = load()|y -= 1|other = DataLoader(y)|%reset -f"
    assert counts(plan(f"{earlier}|y = read()|y += 1|loader = DataLoader(y)|{TRAIN}", 6, "y -= 1")) == [5, 6, 7, 8]
    assert not plan(f"{earlier}|loader = DataLoader(y)|{TRAIN}", 1, "y -= 1").is_repeatable


def test_a_reset_that_runs_again_brings_every_later_cell():
    assert counts(plan(f"%reset -f;y = load()|loader = DataLoader(y)|{BUILD}|{TRAIN}", 1, "y -= 1", line=2)) == [
        1,
        2,
        3,
        4,
        5,
    ]
