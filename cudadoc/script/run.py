"""`cudadoc run` runs a script as `python` would, and reports a GPU failure."""

from __future__ import annotations

import argparse
import os
import threading

from . import program, supervisor
from .store import Process
from .watching import ProcessWatcher


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--guard] [--report-dir DIR] (SCRIPT | -m MODULE) [ARG ...]"
    parser.add_argument("--guard", action="store_true", help="check each risky call before it is launched (slower)")
    parser.add_argument("--report-dir", metavar="DIR", help="also write the report here, one for each failed rank")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """Parses the words before the script's name. The rest are kept from argparse, which would take out a `--`."""
    own = 0
    while own < len(words) and words[own].startswith("-") and words[own] != "--":
        own += 2 if words[own] == "--report-dir" else 1
    arguments = parser.parse_args(words[:own])
    command = words[own + 1 :] if words[own : own + 1] == ["--"] else words[own:]
    if not command:
        parser.error("name a script, or a module after -m")
    if command[0] in ("python", "python3") and not os.path.exists(command[0]):
        parser.error(f"leave out `{command[0]}`: the script runs in the Python that cudadoc is installed in")
    arguments.target, *arguments.arguments = command
    return arguments


def run(arguments: argparse.Namespace) -> int:
    process = Process.this(arguments.report_dir, arguments.target)
    supervisor.start(process)
    watcher, main, pid = ProcessWatcher(process, arguments.guard), program.new_main(), os.getpid()
    raised: BaseException | None = None
    try:
        program.execute(main, arguments.target, arguments.is_module, arguments.arguments)
    except BaseException as error:
        raised = error
    passed = program.is_success(raised)
    try:
        if passed and os.getpid() == pid:
            threading._shutdown()  # type: ignore[attr-defined]  # Python's own next step: the threads may yet fail
        elif raised is not None and not isinstance(raised, SystemExit):
            program.print_uncaught(raised)
    finally:
        failed = watcher.conclude(raised, vars(main))
    if raised is not None and not passed:
        raise raised
    return int(failed)
