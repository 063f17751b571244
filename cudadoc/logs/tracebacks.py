"""Follows a traceback as Python, IPython, rich, pytest or TorchScript prints it, keeping the frames that matter."""

import re
from dataclasses import dataclass

from ..report import Site
from .marks import Mark

_LIBRARY = re.compile(
    r"(?:site|dist)-packages|[\\/]lib[\\/]python[0-9]|[\\/]Lib[\\/]|^<(?!ipython|stdin)|torchinductor"
)
_NOTEBOOK_FILE = re.compile(r"ipykernel_[0-9]|ipython-input")
_AUTOGRAD_FILE = re.compile(r"autograd[\\/](?:__init__|graph|variable)\.py")
_AUTOGRAD_FUNCTIONS = ("backward", "grad", "_engine_run_backward")
_BACKWARD_CALL = re.compile(r"\.backward\(|run_backward\(|autograd\.grad\(")
_FUNCTION = re.compile(r"(?:, line [0-9]+)?,? ?in (<[^<>\n]{1,40}>|[\w.]{1,120})")
_DIGITS = re.compile(r"[0-9]")
_LONGEST_CODE = 200
_ARROW_WIDTH = 5  # IPython pads the dashes and the digits to this: "----> 1", "---> 12"
_LINES_BELOW_ARROW = 12  # at most, before the next frame or the error


@dataclass
class PrintedTraceback:
    innermost: Site | None = None
    users: Site | None = None  # the innermost frame outside installed packages
    in_backward: bool = False
    in_notebook: bool = False

    def add(self, mark: Mark) -> None:
        if mark.kind == "arrow":
            self._point_at(mark)
        elif mark.kind == "here":
            self._underline(mark)
        else:
            read = {"python_frame": _python_frame, "cell_frame": _cell_frame, "file_frame": _file_frame}[mark.kind]
            self._add_frame(read(mark))

    def _add_frame(self, site: Site) -> None:
        self.innermost = site
        if not _LIBRARY.search(site.file or ""):
            self.users = site
        self.in_notebook |= bool(site.file is None or _NOTEBOOK_FILE.search(site.file))
        in_autograd = _AUTOGRAD_FILE.search(site.file or "") and site.function in _AUTOGRAD_FUNCTIONS
        self.in_backward |= bool(in_autograd or _BACKWARD_CALL.search(site.code))

    def _point_at(self, mark: Mark) -> None:
        """Takes the frame's line from the arrow that IPython and rich put beside the one that was running."""
        if mark.text[0] == "-" and mark.before[-1:] not in ("", "-", " ", "\n"):
            return
        site = self.innermost
        if site is None or site.code:
            if not _is_listing(mark):
                return
            site = self._add_unnamed_frame()
            self.in_notebook |= mark.text[0] == "-"
        site.line = _number(mark.text)
        line = mark.after.partition("\n")[0]
        site.code = _code(re.split(rf"\s{site.line + 1}(?:\s|$)", line)[0].replace("│", " "))
        self.in_backward |= bool(_BACKWARD_CALL.search(site.code))

    def _underline(self, mark: Mark) -> None:
        """Takes the frame's code from above the tildes that TorchScript puts beneath each line of the call."""
        *lines, tildes = mark.before.split("\n")
        while len(lines) > 2 and lines[-2].rstrip().endswith("~"):
            del lines[-2:]
        prefix = tildes.rstrip("~ ")  # a launcher's rank or time
        site = self.innermost or self._add_unnamed_frame()
        site.code = _code(lines[-1][len(prefix) :]) if lines else ""

    def _add_unnamed_frame(self) -> Site:
        """Adds a frame whose heading was not pasted. It may be a library's, so a named frame of the user's stays."""
        site = self.innermost = Site("", 0)
        if self.users is None or (self.users.file is None and self.users.cell is None):
            self.users = site
        return site


def _is_listing(arrow: Mark) -> bool:
    """Says whether an arrow under no heading is a traceback's, and not, say, "epoch 2 -> 3 "."""
    if arrow.after.count("\n") > _LINES_BELOW_ARROW:
        return False
    dashes = len(arrow.before) - len(arrow.before.rstrip("-")) + 1
    return arrow.text[0] != "-" or dashes + len(str(_number(arrow.text))) >= _ARROW_WIDTH


def _python_frame(mark: Mark) -> Site:
    file, _, line = mark.text.removeprefix('File "').rpartition('", line ')
    first, newline, below = mark.after.partition("\n")
    function = _FUNCTION.match(first)
    code = first[function.end() if function else 0 :].removeprefix(", in")  # not empty if the line breaks were lost
    if newline and not code.strip():
        code = _below(mark.before.rpartition("\n")[2], below)
    elif not newline:
        code = re.sub(r"\s(?:\[rank[0-9]+\]:\s*)?[\w.]*$", "", code)  # the start of whatever comes next
    return _site(file, int(line), function, _code(code))


def _below(prefix: str, below: str) -> str:
    """Returns the source line under a frame's heading, without the rank or time that a launcher put before both."""
    # A last line without its line break belongs to the next mark.
    lines = below.split("\n", 6)[:-1]
    prefix = prefix.rstrip()
    # Times change from line to line. Ranks do not, and another rank's lines may come in between.
    shape = (lambda text: text) if re.fullmatch(r"(?:\[[a-z]+[0-9]+\]: ?)+", prefix) else lambda t: _DIGITS.sub("0", t)
    for line in lines:
        if shape(line[: len(prefix)]) == shape(prefix) and line[len(prefix) :].strip():
            return line[len(prefix) :]
    return ""


def _cell_frame(mark: Mark) -> Site:
    function = _FUNCTION.match(mark.after)
    line = re.match(r", line ([0-9]{1,9})", mark.after)
    return _site(None, int(line[1]) if line else 0, function, "", _number(mark.text))


def _file_frame(mark: Mark) -> Site:
    heading = mark.before[-400:].rpartition("\n")[2]
    file = (heading.rpartition("File ")[2] if "File " in heading else heading.rpartition(" ")[2]) + ".py"
    function = _FUNCTION.match("in " + mark.after)
    code = _below("", mark.after.partition("\n")[2]) if mark.text.endswith(": in ") else ""  # pytest has no arrow
    return _site(file, _number(mark.text), function, _code(code))


def _site(file: str | None, line: int, function: re.Match[str] | None, code: str, cell: int | None = None) -> Site:
    if file and (old_cell := re.match(r"<ipython-input-([0-9]{1,9})-", file)):
        file, cell = None, int(old_cell[1])
    name = function[1] if function and not function[1].startswith(("<module", "<cell line")) else None
    return Site(code, line, cell, file, name)


def _number(text: str) -> int:
    return int(found[0]) if (found := re.search("[0-9]+", text)) else 0


def _code(text: str) -> str:
    return text.strip()[:_LONGEST_CODE].rstrip("^~ ")
