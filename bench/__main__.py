"""Measures cudadoc on the real GPU if there is one, else on the simulated one, and prints Markdown tables."""

from __future__ import annotations

import argparse
import os
import platform
import sys
import time
from importlib import metadata

from tests import gpu

from . import dry_run, latency, logs, snapshots, startup
from .tables import TARGET_COLUMNS, table

ABOUT = "import torch; print(f'{torch.cuda.get_device_name()}, torch {torch.__version__}')"


def on_gpu(*arguments: str) -> str:
    done = gpu.run_python(*arguments, timeout=3600)
    if done.returncode:
        raise RuntimeError(f"{' '.join(arguments)} failed:\n{done.stderr[-3000:]}")
    return str(done.stdout).strip()


SECTIONS = {
    "steps": ("Cost of leaving it on", lambda: on_gpu("-m", "bench.steps")),
    "latency": ("Time to an answer", lambda: table(TARGET_COLUMNS, latency.measure())),
    "trials": ("Time to a tried fix", lambda: table(TARGET_COLUMNS, latency.trial_rows())),
    "dry-run": ("A dry run", lambda: table(dry_run.COLUMNS, dry_run.measure())),
    "cases": ("What each method tells", lambda: on_gpu("-m", "bench.cases")),
    "snapshots": ("Cost of snapshots", lambda: table(TARGET_COLUMNS, snapshots.measure())),
    "loaders": ("Cost of tracking loaders", lambda: on_gpu("-m", "bench.loaders")),
    "startup": ("Cost of `cudadoc enable`", lambda: table(TARGET_COLUMNS, startup.measure())),
    "logs": ("Reading logs", lambda: table(TARGET_COLUMNS, logs.measure())),
}


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__, allow_abbrev=False)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; by default all")
    options = parser.parse_args()
    chosen = options.sections or list(SECTIONS)
    if unknown := [name for name in chosen if name not in SECTIONS]:
        parser.error(f"no section is called {unknown[0]!r}")
    if gpu.kind() == "none":
        parser.exit(2, "This needs a GPU, or a CUDA build of torch and g++ for the simulated one.\n")
    which = "a **real GPU**" if gpu.kind() == "real" else "the **simulated GPU**, where only the host's costs are real"
    stack = f"Python {platform.python_version()}, IPython {metadata.version('ipython')}, {os.cpu_count()} cores"
    print(f"Measured on {which}: {on_gpu('-c', ABOUT)}, {stack}.")
    print("A figure is a median, with the middle half of the samples in brackets, or their range if there are few.")
    failed = False
    for name in chosen:
        title, measure = SECTIONS[name]
        began = time.monotonic()
        try:
            text = measure()
        except Exception as error:  # the other sections are still worth having
            failed, text = True, f"Not measured: {type(error).__name__}: {error}"
        print(f"\n## {title}\n\n{text}", flush=True)
        print(f"({name} took {time.monotonic() - began:.0f} s)", file=sys.stderr)
    return failed


if __name__ == "__main__":
    sys.exit(main())
