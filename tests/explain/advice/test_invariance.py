"""Renaming variables, splitting cells and adding bystanders changes no cause."""

import ast
import copy
import importlib.util
import random

import pytest

from tests.explain.advice.example import EXAMPLES

pytestmark = pytest.mark.kernel

MISLEADING = ["pos", "mask", "edge", "labels", "temp", "classes", "vocab", "lengths", "test", "train", "pad", "tok"]
BYSTANDERS = [
    "spare_net = nn.DataParallel(nn.Sequential(nn.Embedding(977, 3), nn.Linear(3, 61)))",
    "spare_labels, spare_edge_index = torch.arange(77) % 5 + 1, torch.arange(14).view(2, 7)",
    "def spare_generate(ids):\n    ids[ids == 0] = -100\n    return torch.multinomial((ids - 1).softmax(-1) / 1e-9, 1)",
    "def spare_collate(mask):\n    return F.interpolate(mask, size=9, mode='bilinear').round().long() + 1",
    "SPARE_PAD_ID, SPARE_IGNORE_INDEX, spare_num_classes = -1, 255, 1000",
]
if importlib.util.find_spec("pandas"):
    columns = {"label": [1, 2, 3, 4, 5], "stars": [5, 4, 3, 2, 1], "price": [None, 2.5, 3, 4, 5], "town": list("abcde")}
    BYSTANDERS.append(f"spare_table = __import__('pandas').DataFrame({columns})")
QUICK = random.Random(0).sample(sorted(name for name, each in EXAMPLES.items() if not each.needs), 14)


def renamed(trees, chance):
    """Gives every variable, parameter, function, class and attribute of the program a name that suggests a role."""
    nodes = [node for tree in trees for node in ast.walk(tree)]
    own = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    own |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    selves = {"self", *(node.name for node in nodes if isinstance(node, ast.ClassDef))}
    of_self = {node.attr for node in attributes if ast.unparse(node.value) in selves}
    of_others = {node.attr for node in attributes if ast.unparse(node.value) not in selves}
    own |= {node.name for node in nodes if isinstance(node, (ast.FunctionDef, ast.ClassDef))} - of_others
    own = (own | of_self) - {node.arg for node in nodes if isinstance(node, ast.keyword)} - {"self", "forward"}
    names = {old: f"{chance.choice(MISLEADING)}_{n}" for n, old in enumerate(sorted(own)) if not old.startswith("__")}
    for node in nodes:
        for field in ("id", "arg", "name", "attr"):
            old = getattr(node, field, None)
            if old in names and not isinstance(node, ast.alias) and (field != "attr" or old in of_self - of_others):
                setattr(node, field, names[old])


def disguised(example, chance):
    trees = [ast.parse(cell) for cell in example.cells]
    renamed(trees, chance)
    cells = chance.sample(BYSTANDERS, 3)
    for tree in trees:
        cut = chance.randrange(len(tree.body))
        cells += [ast.unparse(ast.Module(part, [])) for part in (tree.body[:cut], tree.body[cut:]) if part]
    cells.insert(chance.randrange(3, len(cells)), chance.choice(BYSTANDERS))
    changed = copy.copy(example)
    changed.cells = cells
    return changed


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.thorough) for name in EXAMPLES]
)
def test_a_disguise_changes_no_cause(protected, name):
    example = disguised(EXAMPLES[name], random.Random(name))
    advice = example.fail(protected)["advice"]
    assert list(dict.fromkeys(each["cause"] for each in advice)) == example.causes, example.cells
    assert "spare" not in " ".join(each["fix"] or "" for each in advice)
