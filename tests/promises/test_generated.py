"""Two promises, on generated notebooks: a healthy one cannot tell that cudadoc is there, and a restore is true."""

import ast
import itertools
import random
import re
from pathlib import Path

import pytest

from tests.kernel import LOAD_PROTECTED
from tests.promises.notebooks import PRELUDE, generate, hands

pytestmark = pytest.mark.colab
SEED = 13
STOP = "\nnn.functional.embedding(torch.tensor([9]).cuda(), torch.ones(2, 2).cuda())"
EVERYTHING = """print(
    hash(random.getstate()[1]), np.random.get_state()[1].sum(), np.random.get_state()[2],
    torch.get_rng_state().sum(), torch.cuda.get_rng_state().sum(), library.calls,
    sorted((name, pathlib.Path(name).read_bytes()) for name in os.listdir()),
)"""


@pytest.fixture(scope="module", autouse=True)
def quick_resets(living_kernel):
    """`%reset` and a restore collect garbage, which need not walk all that the libraries have imported."""
    living_kernel.ok("import gc, pandas, torch._dynamo\ngc.freeze()")


@pytest.fixture
def start(living_kernel, tmp_path):
    """Empties the shared kernel and puts it in a new folder, with cudadoc or without."""
    numbers = itertools.count()

    def start(loaded):
        (folder := tmp_path / str(next(numbers))).mkdir()
        paths = f"import os, sys; sys.path.append({str(Path(__file__).parents[2])!r}); os.chdir({str(folder)!r})"
        living_kernel.ok("%unload_ext cudadoc", "%reset -f", paths, *[LOAD_PROTECTED] if loaded else [], PRELUDE)
        return living_kernel

    return start


def test_a_healthy_notebook_runs_the_same_with_and_without_cudadoc(start):
    dice = random.Random(SEED)
    for number, things in enumerate(hands(dice, size=11, rounds=1)):
        notebook = generate(dice, things)
        cells = [f"{cell}\npass" for cell in notebook.cells] + notebook.shows
        outputs = []
        for loaded in (False, True):
            kernel = start(loaded)
            shown = [kernel.ok(cell).text for cell in cells]
            if loaded and number % 2:  # a stop saves the variables, which must not change them either
                assert kernel.run(STOP).reports
            shown += [kernel.ok(cell).text for cell in ("\n".join(notebook.shows), EVERYTHING)]
            outputs.append([re.sub(r"\S+\.py:\d+|<ipython-input-\S+", "", text) for text in shown])

        assert outputs[1] == outputs[0], "\n".join(cells)


@pytest.mark.parametrize("rounds", [1, pytest.param(3, marks=pytest.mark.thorough)])
def test_each_restored_variable_is_as_it_was_at_the_stated_moment(start, rounds):
    dice, counts = random.Random(SEED), {"before": 0, "late": 0, "not restored": 0}
    for things in hands(dice, size=8, rounds=rounds):
        notebook = generate(dice, things)
        source = "\n".join(notebook.cells)
        names = sorted(
            {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name) and node.id[-1].isdigit()}
        )
        describe = f"__import__('tests.promises.truth').promises.truth.describe(globals(), {names})"
        kernel = start(loaded=True)
        kernel.ok(*notebook.cells[:-1])
        before = kernel.value(describe)
        assert kernel.run(notebook.cells[-1] + STOP).reports
        after = kernel.value(describe)

        told = kernel.ok("%unload_ext cudadoc", "%reset -f", LOAD_PROTECTED, "%cudadoc restore").text

        restored, context = kernel.value(describe), f"{source}\n{told}"
        late = listed(told, "As they were when the cell failed")
        assert set(before) - set(restored) <= listed(told, "Not restored"), context
        assert set(notebook.required) <= set(restored) - late, context
        for name, found in restored.items():
            assert found["value"] == (after if name in late else before)[name]["value"], f"{name}\n{context}"
        ties = [ties_in(moment, restored) for moment in (before, after, restored)]
        early = {tie for tie in ties[0] if not late & {path.partition("/")[0] for path in tie}}
        assert early | (ties[0] & ties[1]) <= ties[2] <= ties[0] | ties[1], context
        counts["before"] += len(restored) - len(late)
        counts["late"] += len(late)
        counts["not restored"] += len(before) - len(restored)

    assert counts["before"] > 5 * counts["not restored"] > 0 < counts["late"], counts


def listed(told, start):
    lines = [
        line.partition(": ")[2].partition(", which")[0] for line in told.splitlines() if line.strip().startswith(start)
    ]
    return set(re.findall(r"\w+", " ".join(lines)))


def ties_in(variables, names):
    """The pairs of paths that lead to one object, or to memory that overlaps."""
    places = [place for name in names if name in variables for place in variables[name]["places"].items()]
    objects = sorted((place, path) for path, place in places if isinstance(place, str))
    groups = ([path for _, path in group] for _, group in itertools.groupby(objects, key=lambda pair: pair[0]))
    ties = {pair for group in groups for pair in itertools.combinations(group, 2)}
    spans = sorted((path, place) for path, place in places if isinstance(place, list))
    return ties | {
        (a, b) for (a, one), (b, other) in itertools.combinations(spans, 2) if one[0] <= other[1] and other[0] <= one[1]
    }
