"""Changes that cells made to imported packages are found, and can be made again on a fresh copy of the package."""

import sys
import types

import pytest

from cudadoc.program.source.cell import Cell
from cudadoc.rerun.settings import Settings, imports_of

LIBRARY = """
LIMIT, table, hooks, calls = 1, {}, [], []
environ = {}
class Layer:
    strict = True
def set_level(level):
    calls.append(level)
set_seed = download = register_opener = set_level
"""


def fresh_library(monkeypatch):
    monkeypatch.setitem(sys.modules, "a", library := types.ModuleType("a"))
    exec(LIBRARY, vars(library))
    return library


@pytest.mark.parametrize(
    ("text", "expression", "expected"),
    [
        ("a.LIMIT = None", "LIMIT", None),
        ("own = 5\na.LIMIT = own\nown = 6", "LIMIT", 5),
        ("a.table['key'] = a.LIMIT", "table", {"key": 1}),
        ("from a import Layer as L\nL.strict = False", "Layer.strict", False),
        ("def setup(n):\n    a.LIMIT = n\nsetup(7)", "LIMIT", 7),
        ("def never():\n    a.LIMIT = 7", "LIMIT", 1),
        ("for n in range(3):\n    a.LIMIT = n", "LIMIT", 2),
        ("a.download = lambda: 'patched'", "download()", "patched"),
        ("a.set_level(2)\nlevel = 3\na.set_level(level)\na.register_opener(4)", "calls", [2, 3, 4]),
        ("from a import set_level\nset_level(2)", "calls", [2]),
        ("fast = False\nif fast:\n    a.set_level(1)\nelse:\n    a.set_level(2)", "calls", [2]),
        ("try:\n    a.set_level(1)\nexcept OSError:\n    a.set_level(2)", "calls", [1]),
        ("def setup():\n    a.set_level(1)\ndef never():\n    a.set_level(2)\nsetup()", "calls", [1]),
        ("a.hooks.append(3)", "hooks", [3]),
        ("a.download(1)\na.set_seed(2)", "calls", []),
        ("a.environ['CUDA_VISIBLE_DEVICES'] = '0'", "environ", {}),
        ("a = a.Layer()\na.LIMIT = 2", "LIMIT", 1),
    ],
)
def test_a_setting_holds_in_a_fresh_copy_of_the_package(monkeypatch, text, expression, expected):
    fresh_library(monkeypatch)
    exec(f"import a\n{text}", variables := {})
    settings = Settings([Cell("import a"), Cell(text)], variables)

    library = fresh_library(monkeypatch)
    for setting in settings.found:
        assert setting.package == "a"
        exec(setting.code, dict(settings.values))

    assert eval(expression, vars(library)) == expected


def test_the_imports_are_listed_once():
    assert imports_of([Cell("import a"), Cell("!pip install c\nfrom c import *\nimport a")]) == [
        "import a",
        "from c import *",
    ]
