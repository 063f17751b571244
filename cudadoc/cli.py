"""The `cudadoc` command. Nothing here imports torch: `run` leaves that to the script, and the others rarely need it."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence

from . import __version__
from .logs import command as explain
from .notebook import enabling
from .script import run, show


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="cudadoc",
        description="Turns 'CUDA error: device-side assert triggered' into the operator, the line and the bad values.",
        epilog="In a notebook, run `%load_ext cudadoc` instead.",
    )
    parser.add_argument("--version", action="version", version=f"cudadoc {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    parsers = {}
    for name, module, purpose in (
        ("run", run, "run a script as python would, and report a GPU failure"),
        ("show", show, "show the newest report or a given one, or sum up a job's"),
        ("explain", explain, "explain the log of a run that died on the GPU"),
    ):
        parsers[name] = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        module.add_arguments(parsers[name])
    commands.add_parser("enable", help="load cudadoc in all of your notebooks, without %%load_ext")
    commands.add_parser("disable", help="undo enable")

    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] == ["run"]:
        return run.run(run.parse(parsers["run"], words[1:]))
    arguments = parser.parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a Windows console or a C locale cannot show every character
        sys.stdout.reconfigure(errors="backslashreplace")
    if arguments.command in ("enable", "disable"):
        return enabling.enable() if arguments.command == "enable" else enabling.disable()
    try:
        status = show.run(arguments) if arguments.command == "show" else explain.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`. Python would fail again when it flushes on exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    return status
