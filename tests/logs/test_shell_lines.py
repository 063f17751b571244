"""A program that a cell runs prints a device-side assert."""

import os
import sys

import pytest

from tests.kernel import LOAD
from tests.logs.samples import ERROR, LABELS, TRACEBACK
from tests.report.render.hostile import Page

pytestmark = pytest.mark.colab
MARKUP = "<i>x</i>"
FAILS = f"import sys\nsys.exit({LABELS + TRACEBACK.replace('loss.item()', MARKUP) + ERROR!r})"
REAL = "import torch\nids = torch.tensor([9]).cuda()\ntorch.nn.Embedding(3, 2).cuda()(ids).sum().item()"
WRAPPERS = """
def wrappers(stream):
    "How many calls a write takes to reach ipykernel."
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_filename))
    stream.write("")
    sys.setprofile(None)
    return next(number for number, file in enumerate(calls) if file.endswith("iostream.py"))"""
WRITES = "[wrappers(sys.stdout), wrappers(sys.stderr)]"


def explanations(result):
    return [bundle["text/plain"] for bundle in result.bundles]


def test_shell_lines(needs_gpu, start_notebook):
    notebook = start_notebook(PATH=os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])
    for name, text in {"fit.py": FAILS, "prepare.py": "print('ready')", "real.py": REAL}.items():
        (notebook.folder / name).write_text(text)
    notebook.ok(LOAD, "import sys", WRAPPERS)
    before = notebook.value(WRITES)

    for healthy in ("!python prepare.py", f"print({LABELS + ERROR!r})"):
        assert not notebook.ok(healthy).bundles
    assert "Nothing has failed" in notebook.ok("%cudadoc").text

    result = notebook.ok("!python prepare.py\nrate = 3\n!python fit.py --rate {rate}")
    [text] = explanations(result)
    assert text.startswith("A class label is negative") and "reported 5 times" in text
    assert "!cudadoc run fit.py --rate {rate}" in text and "prepare.py" not in text
    page = Page(result.bundles[0]["text/html"])
    assert MARKUP in page.text and "i" not in page.tags
    for magic in ("%cudadoc", "%cudadoc replay"):
        said = notebook.ok(magic).text
        assert "!cudadoc run fit.py" in said and "othing has failed" not in said
    assert not notebook.ok("!python prepare.py").bundles

    for cell, line in {
        "%%bash\npython fit.py": "!cudadoc run fit.py",
        "%%sh\ncd .\npython -u fit.py": "    python -u -m cudadoc run fit.py",
        "%%time\n!python fit.py": "!cudadoc run fit.py",
        "!python fit.py 2> log; tail -n 20 log": "!cudadoc run fit.py 2> log",
    }.items():
        [text] = explanations(notebook.run(cell))
        assert line in text, cell
    assert notebook.value(WRITES) == before

    [text] = explanations(notebook.ok(f"!{sys.executable} real.py"))
    assert "nn.Embedding" in text
    result = notebook.ok(text.rpartition("in this way:")[2].split("\n")[1].strip())
    assert "cudadoc: embedding got id 9" in result.text and not result.bundles
    assert "!cudadoc show" in notebook.ok("%cudadoc").text
    assert notebook.value("__import__('cudadoc').status()") == "watching"

    # The kernel's own failure has a report, and no explanation beside it.
    result = notebook.run(f"!true\n{REAL}")
    assert len(result.reports) == 1 and "process of its own" not in result.shown
