"""The command `cudadoc explain [--json] [LOG]`."""

from __future__ import annotations

import argparse
import json
import sys

from ..report.render.safe import printable
from . import Explanation, explain_stream


def add_arguments(parser: argparse.ArgumentParser) -> None:
    formats = "a log, .gz, .xz or .ipynb (default: standard input)"
    parser.add_argument("log", nargs="?", default="-", metavar="LOG", help=formats)
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def run(arguments: argparse.Namespace) -> int:
    """Prints the explanation. Returns 0 if the log shows a CUDA error, 1 if it shows none, 2 if it cannot be read."""
    try:
        explanation = _read(arguments.log)
    except OSError as error:
        print(printable(f"cudadoc: cannot read {arguments.log}: {error.strerror or error}"), file=sys.stderr)
        return 2
    print(json.dumps(explanation.to_dict(), indent=1) if arguments.json else explanation.to_text())
    return 0 if explanation.found else 1


def _read(path: str) -> Explanation:
    if path != "-":
        with open(path, "rb") as file:
            return explain_stream(file)
    if sys.stdin is None:
        raise OSError("standard input is closed")
    if sys.stdin.isatty():
        keys = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
        print(f"Paste the log, then press {keys}.", file=sys.stderr)
    return explain_stream(sys.stdin.buffer)
