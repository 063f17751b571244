"""Small failing notebooks, in examples/. They are model-written.

`#### NAME: CAUSE...` starts one, and names the advice that it must get: "nothing" for a near miss that must get none.
`# says: TEXT` must be in the advice, `# limit: TEXT` is the limit's setting, and `# needs: PACKAGE` may skip it.
`# %%` separates cells. The fix is pasted in place of the line that ends in `# <- fix`, and of any just before it that
end in `# <- old`. Then every cell must pass.
"""

import importlib.util
import re
import textwrap
from pathlib import Path

import pytest

from tests.kernel import Result

PREAMBLE = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\ntorch.manual_seed(0)\ndevice = 'cuda'"
_FIX = re.compile(r"^( *)(?:.*# <- old\n)*.*# <- fix\n?", re.MULTILINE)


class Example:
    def __init__(self, text):
        header, _, body = text.partition("\n")
        self.name, _, causes = header.partition(": ")
        self.causes = [] if causes == "nothing" else causes.split()
        self.says, self.limit, self.needs = (
            re.findall(rf"^# {key}: (.*)$", body, re.MULTILINE) for key in ("says", "limit", "needs")
        )
        self.body = re.sub(r"^# (says|limit|needs): .*\n", "", body, flags=re.MULTILINE)

    def __repr__(self):
        return self.name

    def cells(self, fixes=()):
        waiting = list(fixes)
        body = _FIX.sub(lambda old: textwrap.indent(waiting.pop(0), old[1]) + "\n", self.body) if fixes else self.body
        return [PREAMBLE, *(cell.strip("\n") for cell in re.sub(r" *# <- (fix|old)", "", body).split("# %%\n"))]

    def fail(self, notebook):
        """Runs it up to its report."""
        for package in self.needs:
            if not importlib.util.find_spec(package):
                pytest.skip(f"needs {package}")
        result = Result()
        for cell in self.cells():
            result = notebook.run(cell)
            if result.error or result.reports:
                break
        assert result.reports, "\n".join(result.tracebacks)
        return result.reports[-1]

    def check(self, report):
        assert [advice["cause"] for advice in report["advice"]] == self.causes, report["advice"]
        said = " ".join(f"{advice['text']} {advice['fix']}" for advice in report["advice"])
        for words in self.says:
            assert words in said
        assert not re.search("clamp|clip", said)
        assert all(advice["fix"] or advice["text"].endswith(".") for advice in report["advice"])
        assert not said or re.search("probably|likely", said)
        for setting in self.limit:
            assert str((report["finding"]["limit"] or {}).get("setting")) == setting

    def mend(self, notebook, report):
        """Pastes the report's fixes, and runs it again."""
        if self.causes:
            assert len(_FIX.findall(self.body)) == len(self.causes)
            for cell in self.cells([advice["fix"] for advice in report["advice"]]):
                assert not notebook.ok(cell).reports


def load(path):
    return [Example(text) for text in path.read_text().split("#### ")[1:]]


FOLDER = Path(__file__).parent / "examples"
EXAMPLES = {each.name: each for path in sorted(FOLDER.glob("*.cells")) for each in load(path)}
