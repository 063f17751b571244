"""A library outside site-packages is still a library, and the user's own modules beside it are not."""

import importlib
import sys
import tempfile

import pytest

from cudadoc.program.source import frames

FRAME = "import sys\ndef frame():\n    return sys._getframe()\n"


@pytest.mark.parametrize(
    ("module", "files", "is_users"),
    [
        ("lib_a.x", {"lib_a/x.py": FRAME, "lib_a-1.dist-info/RECORD": "lib_a/x.py,,\n"}, False),
        ("lib_b", {"lib_b.py": FRAME, "b-1.dist-info/RECORD": "lib_b.py,,\n"}, False),
        ("mine_a", {"mine_a.py": FRAME, "other-1.dist-info/RECORD": "other/x.py,,\n"}, True),
        ("mine_b", {"mine_b/__init__.py": FRAME, "mine_b.egg-info/SOURCES.txt": "mine_b/__init__.py"}, True),
        ("detectron2", {"detectron2/__init__.py": FRAME + "__version__ = '1'"}, False),
        ("ultralytics", {"ultralytics.py": FRAME}, True),
    ],
)
def test_whose_code_it_is(tmp_path, monkeypatch, module, files, is_users):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)

    try:
        assert frames.is_users(importlib.import_module(module).frame()) is is_users
    finally:
        del sys.modules[module]


@pytest.mark.parametrize(
    ("location", "folder", "is_users"),
    [
        ("", "unsloth_compiled_cache", False),
        ("", "tmp/unsloth_compiled_cache", False),
        ("work/generated", "work/generated", False),
        ("work/generated", "tmp/generated", False),
        ("work/generated", "work", True),
        ("work/generated", "generated", True),
        (".", "", True),
    ],
)
def test_the_code_that_unsloth_generates_is_a_librarys(tmp_path, monkeypatch, location, folder, is_users):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("UNSLOTH_COMPILE_LOCATION", location)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    variables = {"__name__": "UnslothSFTTrainer"}
    exec(compile(FRAME, tmp_path / folder / "UnslothSFTTrainer.py", "exec"), variables)

    assert frames.is_users(variables["frame"]()) is is_users
