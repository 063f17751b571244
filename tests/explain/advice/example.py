"""Small failing notebooks, in examples/. They were written by a language model.

`#### NAME: CAUSE...` starts one, and names the advice that it must get, or "nothing" where no cause may be named.
`# says: TEXT` must be in the advice and `# never: PATTERN` must not, `# limit: TEXT` is the limit's setting, and
`# needs: PACKAGE` may skip it. `# %%` separates cells.

Each fix is pasted where the advice says, and the cells in the report's `rerun` run in the same kernel. Then the cell
after `# %% outcome` checks the labels, the accuracy or the shapes. An example without one must get no fix to paste.
"""

import importlib.util
import re
import textwrap
from pathlib import Path

import pytest

PREAMBLE = """import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
torch.manual_seed(0)
device = "cuda"
"""
REMEMBER_START = "_folder = __import__('os').getcwd(); _own = {*globals(), '_own', '_name'}"
START_AFRESH = f"""for _name in set(globals()) - _own: del globals()[_name]
del __import__("cudadoc.program.source.history").program.source.history.runs[:-1]
__import__("os").chdir(__import__("tempfile").mkdtemp(dir=_folder))
{PREAMBLE}"""
_HIDES_BUGS = r"clamp|clip\(|nan_to_num"


class Example:
    def __init__(self, text):
        header, _, body = text.partition("\n")
        self.name, _, causes = header.partition(": ")
        self.causes = [] if causes == "nothing" else causes.split()
        self.says, self.never, self.limit, self.needs = (
            re.findall(rf"^# {key}: (.*)$", body, re.MULTILINE) for key in ("says", "never", "limit", "needs")
        )
        body = re.sub(r"^# (says|never|limit|needs): .*\n", "", body, flags=re.MULTILINE)
        body, _, self.outcome = body.partition("# %% outcome\n")
        self.cells = [cell.strip("\n") for cell in body.split("# %%\n")]

    def __repr__(self):
        return self.name

    def fail(self, notebook):
        """Runs it up to its report, in a kernel that has run the preamble."""
        for package in self.needs:
            if not importlib.util.find_spec(package):
                pytest.skip(f"needs {package}")
        self.first_count = notebook.value("get_ipython().execution_count")
        for cell in self.cells:
            result = notebook.run(cell)
            if result.error or result.reports:
                break
        assert result.reports, "\n".join(result.tracebacks)
        return result.reports[-1]

    def check(self, report):
        advice = report["advice"]
        assert list(dict.fromkeys(each["cause"] for each in advice)) == self.causes, advice
        said = " ".join([*(f"{each['text']} {each['fix'] or ''}" for each in advice), *report["suggestions"]])
        assert said, "every finding gets a next step"
        for words in self.says:
            assert words in said
        may_clamp = {"rounding error", "clamp that one index"} & {*self.says}
        for pattern in self.never if may_clamp else [_HIDES_BUGS, *self.never]:
            assert not re.search(pattern, said), said
        assert all(each["text"].endswith(":" if each["fix"] else (".", ".)")) for each in advice), advice
        for setting in self.limit:
            assert str((report["finding"]["limit"] or {}).get("setting")) == setting

    def mend(self, notebook, report):
        """Pastes the report's fixes, runs the cells that it lists and any later ones, and checks the outcome."""
        fixes = [each for each in report["advice"] if each["fix"] and each["purpose"] == "fix"]
        assert bool(fixes) == bool(self.outcome), report["advice"]
        if fixes:
            cells, places = self.pasted(fixes), [count - self.first_count for count in report["rerun"]]
            for cell in [*(cells[place] for place in places), *cells[places[-1] + 1 :], self.outcome]:
                assert not notebook.ok(cell).reports

    def pasted(self, fixes):
        cells = [cell.split("\n") for cell in self.cells]
        placed = [each for each in fixes if each["site"]]
        for fix in sorted(placed, key=lambda each: (-each["site"]["line"], each["placement"] == "before")):
            lines, first, last = (
                cells[fix["site"]["cell"] - self.first_count],
                fix["site"]["line"] - 1,
                fix["last_line"],
            )
            indent = re.match(" *", lines[first])[0]
            span = {"replace": (first, last), "before": (first, first), "after": (last, last)}[fix["placement"]]
            lines[slice(*span)] = textwrap.indent(fix["fix"], indent).split("\n")
        return ["\n".join(lines) for lines in cells]


def load(path):
    return [Example(text) for text in path.read_text().split("#### ")[1:]]


FOLDER = Path(__file__).parent / "examples"
EXAMPLES = {each.name: each for path in sorted(FOLDER.glob("*.cells")) for each in load(path)}
