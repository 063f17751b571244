"""Runs the tour in a real kernel up to its first failure, replays that, and shows the diagnosis."""

import json
import re
from pathlib import Path

from cudadoc.render import to_page, to_text
from cudadoc.report import Report
from tests import gpu
from tests.kernel import Notebook

ROOT = Path(__file__).parents[1]
_WHERE = {"real": "on this machine's GPU", "simulated": "on the simulated GPU", "none": "under the guard, on the CPU"}


def main() -> None:
    cells = json.loads((ROOT / "notebooks" / "tour.ipynb").read_text())["cells"]
    print(f"Running notebooks/tour.ipynb {_WHERE[gpu.kind()]}.")
    with Notebook() as notebook:
        for source in ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"):
            if (result := notebook.run(source)).error:
                break
        if not result.reports:
            raise SystemExit(f"The tour gave no report: {result.error}")
        traceback = re.sub(r"\x1b\[[0-9;]*m", "", result.tracebacks[0])
        print("\nThe error, and the lines that its traceback points at:\n")
        print(*(f"  {line}" for line in re.findall(r"^-+> .*", traceback, re.MULTILINE)[:2]), sep="\n")
        print(f"  {result.error.splitlines()[0]}\n\nWhat cudadoc says, after a replay on CPU:\n", flush=True)
        report = Report.from_dict(notebook.report("replay"))
    print(to_text(report))
    page = ROOT / "build" / "demo.html"
    page.parent.mkdir(exist_ok=True)
    page.write_text(to_page(report), encoding="utf-8")
    print(f"\nThe report with its pictures is in {page.relative_to(ROOT)}.")


if __name__ == "__main__":
    main()
