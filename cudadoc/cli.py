"""The `cudadoc` command. Nothing here imports torch: `run` leaves that to the script, and the others rarely need it."""

import argparse
import io
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from . import __version__
from .logs import explain_stream
from .script import run, show, store

# `cudadoc enable` writes this into the user's IPython profile. An entry in `InteractiveShellApp.extensions` would have
# to share a list with the user's, and would warn in every environment that lacks cudadoc.
_STARTUP = """\
# Written by `cudadoc enable`, and removed by `cudadoc disable`. It does nothing where cudadoc is not installed.
if getattr(__import__("importlib.util").util.find_spec("cudadoc"), "origin", None):
    __import__("cudadoc.notebook.extension").notebook.extension.load_at_startup(get_ipython())
"""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="cudadoc",
        description="Turns 'CUDA error: device-side assert triggered' into the operator, the line and the bad values.",
        epilog="In a notebook, run `%load_ext cudadoc` instead.",
    )
    parser.add_argument("--version", action="version", version=f"cudadoc {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def add(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)

    running = add("run", "run a script as python would, and report a GPU failure")
    running.usage = "%(prog)s [--protect] [--guard] [--report-dir DIR] (SCRIPT | -m MODULE) [ARG ...]"
    running.add_argument("--protect", action="store_true", help="stop a bad call, and save the weights as rescued.pt")
    running.add_argument("--guard", action="store_true", help="check each risky call before it is launched (slower)")
    running.add_argument("--report-dir", metavar="DIR", help="also write the report here, one for each failed rank")
    running.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    showing = add("show", "show the newest report or a given one, or sum up a job's")
    showing.add_argument("path", nargs="?", metavar="REPORT|DIR", help="a report, or a folder (default: the newest)")
    showing.add_argument("--json", action="store_true", help="print a JSON list of the reports instead of text")
    explaining = add("explain", "explain the log of a run that died on the GPU")
    formats = "a log, .gz, .xz or .ipynb (default: standard input)"
    explaining.add_argument("log", nargs="?", default="-", metavar="LOG", help=formats)
    explaining.add_argument("--json", action="store_true", help="print JSON instead of text")
    commands.add_parser("enable", help="load cudadoc in all of your notebooks, without %%load_ext")
    commands.add_parser("disable", help="undo enable")

    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] == ["run"]:
        return run.run(run.parse(running, words[1:]))
    arguments = parser.parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a Windows console or a C locale cannot show every character
        sys.stdout.reconfigure(errors="backslashreplace")
    command = {"show": show.run, "explain": _explain, "enable": _switch, "disable": _switch}[arguments.command]
    try:
        status = command(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`. Python would fail again when it flushes on exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    return status


def _explain(arguments: argparse.Namespace) -> int:
    """Prints the explanation. Returns 0 if the log shows a failure, 1 if it shows none, 2 if it cannot be read."""
    try:
        if arguments.log == "-" and os.isatty(0):
            store.tell(f"Paste the log, then press {'Ctrl-Z and Enter' if sys.platform == 'win32' else 'Ctrl-D'}.")
        with open(0 if arguments.log == "-" else arguments.log, "rb") as file:
            explanation = explain_stream(file)
    except OSError as error:
        store.tell(f"cudadoc: cannot read {arguments.log}: {error.strerror or error}")
        return 2
    print(json.dumps(explanation.to_dict(), indent=1) if arguments.json else explanation.to_text())
    return 0 if explanation.found else 1


def _switch(arguments: argparse.Namespace) -> int:
    """Writes the start-up file for `cudadoc enable`, or deletes it for `cudadoc disable`."""
    from IPython.paths import get_ipython_dir

    try:
        # The name sorts first, so that the user's own start-up files can set options or import torch.
        path = Path(get_ipython_dir(), "profile_default", "startup", "00-cudadoc.py")
        if arguments.command == "enable":
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(_STARTUP, encoding="utf-8")
            print(f"cudadoc will load in every kernel that you start from now on, where it is installed ({path}).")
            print("`cudadoc disable` undoes this.")
        elif os.path.lexists(path):
            path.unlink()
            print("cudadoc will no longer load by itself. Kernels that are running keep it until they restart.")
        else:
            print("cudadoc was not enabled.")
    except OSError as error:
        store.tell(f"cudadoc: cannot {arguments.command}: {error}")
        return 2
    return 0
