"""Runs the tour in a real kernel, and shows its first failure twice: stopped and resumed, and killing the GPU."""

import json
import re
from pathlib import Path

from cudadoc.report import Report
from cudadoc.report.render import to_page, to_text
from tests import gpu
from tests.kernel import Notebook, Result

ROOT = Path(__file__).parents[1]
_WHERE = {"real": "on this machine's GPU", "simulated": "on the simulated GPU", "none": "under the guard, on the CPU"}


def main() -> None:
    cells = json.loads((ROOT / "notebooks" / "tour.ipynb").read_text())["cells"]
    sources = iter("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    print(f"Running notebooks/tour.ipynb {_WHERE[gpu.kind()]}.")
    with Notebook() as notebook:
        result = next(result for source in sources if (result := notebook.run(source)).error)
        _print_error("1. With %load_ext cudadoc, the bad call raises at its own line:", result)
        report = Report.from_dict(notebook.report("replay"))
        print(f"\nThe report, after a replay on CPU:\n\n{to_text(report)}")
        page = ROOT / "build" / "demo.html"
        page.parent.mkdir(exist_ok=True)
        page.write_text(to_page(report), encoding="utf-8")

        resumed = notebook.ok(next(source for source in sources if source == "%cudadoc resume"))
        print(f"\n2. %cudadoc resume skips that batch, and finishes the stopped cell:\n\n{resumed.text}", end="")
        notebook.ok(next(source for source in sources if "masks == 255" in source))

        if gpu.kind() != "none":
            result = notebook.run(next(source for source in sources if "protect = False" in source))
            _print_error("3. With protection off the GPU dies, and the traceback points at another line:", result)
            print(f"\nThe report, from the recorder:\n\n{to_text(Report.from_dict(notebook.report()))}")
            notebook.restart()
            print(f"\n4. After a restart:\n\n{notebook.ok('%load_ext cudadoc', '%cudadoc restore').text}", end="")
    print(f"\nThe first report, with its pictures, is in {page.relative_to(ROOT)}.")


def _print_error(title: str, result: Result) -> None:
    if not (result.error and result.reports):
        raise SystemExit(f"The tour gave no report: {result.error}")
    traceback = re.sub(r"\x1b\[[0-9;]*m", "", result.tracebacks[0])
    lines = [*re.findall(r"^-+> .*", traceback, re.MULTILINE)[:2], result.error.splitlines()[0]]
    print(f"\n{title}\n", *(f"  {line}" for line in lines), sep="\n", flush=True)


if __name__ == "__main__":
    main()
