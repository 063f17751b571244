"""Explains a device-side assert in the output of a program that a cell runs, as in `!python train.py`."""

import re
from pathlib import PurePath
from typing import Any

from ..logs import Explanation, explain_text
from ..logs.diagnosis import RERUN_STEPS
from ..report.render.blocks import Block, Name, Section, Snippet, Table, say
from ..report.render.html import sections_html
from ..report.render.safe import clip, one_line, printable
from ..report.render.style import AMBER
from ..report.render.text import sections_text

_SHOWN_COMMANDS = 3
_OWN_REPORT = re.compile(r"^(?:\[\w+\]: ?)?cudadoc: ", re.MULTILINE)
_SHELL_CELL = re.compile(r"%%(?:bash|sh|shell|script\s+(?:\S*/)?(?:ba|z|da)?sh)\b")
_SHELL_LINE = re.compile(r"\s*(?:!|%shell\s)\s*(.*)", re.DOTALL)
_LOGICAL_LINE = re.compile(r"(?:.*\\\r?\n)*.+")
_GAP = r"(?:[ \t]|\\\r?\n)+"
# What may come before a program's name: the start, an operator or a wrapper, then variables.
_BEFORE = rf"(?:^|[;&|(]|\b(?:do|then|time|nohup|env){_GAP})(?:{_GAP})?(?:\w+=\S*{_GAP})*"
_PYTHON = r"(?:\S*/)?python[0-9.]*|\{sys\.executable\}"
_TARGET = rf"(?=(?:-m{_GAP})?(?P<target>\"[^\"]+\"|'[^']+'|[^\s\\'\"-]\S*))"
_LAUNCHER = rf"torchrun|accelerate{_GAP}launch|(?:{_PYTHON}){_GAP}-m{_GAP}torch\.distributed\.run"
_LAUNCHED = re.compile(rf"{_BEFORE}(?:{_LAUNCHER}){_GAP}(?:[^\s;&|]+{_GAP})*?(?=(?P<target>[^\s=;&|]+\.py)(?:\s|$))")
_DIRECT = re.compile(rf"{_BEFORE}(?P<python>{_PYTHON}){_GAP}(?P<options>(?:-[uBO]+{_GAP})*){_TARGET}")
_NOT_TRAINING = ("pip", "venv", "cudadoc", "torch.distributed.launch", "torch.distributed.run")


def explain(shell: Any, cell: str, output: str) -> str | None:
    """Shows the explanation if the cell's output holds an assert, and returns what `%cudadoc` is to say of it."""
    explanation = explain_text(output)
    if explanation.status != "assert" or not (explanation.count or "error" in (explanation.error or "").lower()):
        return None
    if _OWN_REPORT.search(output):
        return "A program that a cell ran failed on the GPU. To see its report again: !cudadoc show"
    title, sections = one_line(explanation.headline), _sections(explanation, cell)
    text = sections_text(title, sections)
    shell.display_pub.publish({"text/plain": text, "text/html": sections_html(title, sections, AMBER)})
    return f"The output of a program that a cell ran showed a device-side assert:\n\n{text}"


def _sections(explanation: Explanation, cell: str) -> list[Section]:
    facts = Table([[(label,), (Name(text),)] for label, text in explanation.rows()], ["", ""], obvious=True)
    steps = [say(step) for step in explanation.next_steps if step not in RERUN_STEPS]
    return [
        Section("failure", "", [facts, *(say(note, quiet=True) for note in explanation.notes)]),
        Section("advice", "What to do", [*steps, *_how_to_rerun(explanation, cell)]),
        Section("status", "", [say("It failed in a process of its own, so this notebook needs no restart.")]),
    ]


def _how_to_rerun(explanation: Explanation, cell: str) -> list[Block]:
    found = lines_with_cudadoc(cell)
    file = PurePath(explanation.site.file or "").name if explanation.site else None
    lines = [line for line, script in found.items() if PurePath(script).name == file] or list(found)
    if not lines:
        lead, lines = "start the script in this way", ["!cudadoc run SCRIPT [ARG ...]"]
    elif len(lines) > 1:
        lead = "run the one that failed in this way"
    else:
        lead = "run it in this way" if lines[0].startswith("!") else "change that line of the cell to"
    code = "\n".join(clip(printable(line), 4000) for line in lines[:_SHOWN_COMMANDS])
    return [say(f"The output does not hold the bad value. To get it and its line, {lead}:"), Snippet(code)]


def lines_with_cudadoc(cell: str) -> dict[str, str]:
    """Puts `cudadoc run` into each shell line that runs Python. Maps the new lines to their scripts or modules.

    The rest of a line stays as typed, `{name}` and `$name` too.
    """
    lines = _LOGICAL_LINE.findall(cell.lstrip())
    if lines and _SHELL_CELL.match(lines[0]):
        # The line may need the ones before it, for a folder or a variable, so it is to stay in its cell.
        found = [(line.strip(), "" if len(lines) > 2 else "!") for line in lines[1:]]
    else:
        found = [(shell_line[1].strip(), "!") for line in lines if (shell_line := _SHELL_LINE.match(line))]
    return dict(filter(None, (_with_cudadoc(line, mark) for line, mark in found if not line.startswith("#"))))


def _with_cudadoc(line: str, mark: str) -> tuple[str, str] | None:
    if launched := _LAUNCHED.search(line):
        return f"{mark}{line[: launched.end()]}-m cudadoc run {line[launched.end() :]}", launched["target"]
    for direct in _DIRECT.finditer(line):
        if direct["target"] not in _NOT_TRAINING:
            # `cudadoc` runs in the kernel's Python, and takes none of Python's options.
            is_plain = direct["python"] in ("python", "python3") and not direct["options"]
            start = line[: direct.start("python")] if is_plain else f"{line[: direct.end()]}-m "
            return f"{mark}{start}cudadoc run {line[direct.end() :]}", direct["target"].strip("'\"")
    return None
