"""The cells that this process has run, and the file name that each was compiled under."""

import re

from .cell import Cell

_SHARED_WORDS = 0.6  # of all the words in two versions of a short cell
_RESET = re.compile(r"^\s*%reset( +-[fs]+)* *$", re.MULTILINE)
_RESUME = re.compile(r"^[^#\n]*cudadoc[ .]+resume\b", re.MULTILINE)

runs: list[Cell] = []  # oldest first; a text that ran twice is here twice
by_filename: dict[str, Cell] = {}  # identical text gets the same file name, and the newest run counts


def register(filename: str, cell: Cell) -> None:
    """Notes that the cell was compiled under this file name, which makes it the newest run."""
    by_filename[filename] = cell
    if not runs or runs[-1] is not cell:
        runs[:] = [*(each for each in runs if each is not cell), cell]


def typed() -> list[Cell]:
    """Returns the runs that the user started in this kernel, which are those that a replay may repeat."""
    return [cell for cell in runs if cell.is_typed]


def before(cell: Cell) -> list[Cell]:
    """Returns the runs that the user started before this one."""
    position = next((n for n, each in enumerate(runs) if each is cell), 0)
    return [each for each in runs[:position] if each.is_typed]


def resets(cell: Cell) -> bool:
    """Says whether a cell deletes all variables with `%reset`."""
    return bool(_RESET.search(cell.text))


def since_reset(history: list[Cell]) -> list[Cell]:
    """Returns the runs from the last `%reset` on. Earlier ones have left no variable."""
    return history[max((n for n, cell in enumerate(history) if resets(cell)), default=0) :]


def distinct(history: list[Cell]) -> list[Cell]:
    """Lists the newest run of each cell. A cell that reads what another one makes stays behind that one."""
    cells: list[Cell] = []
    suspects: list[Cell] = []  # those that a failure gave a reason to edit
    for run in since_reset(history):
        same = (each for each in cells if _is_same(each, run))
        old = next(same, None) or next((each for each in reversed(suspects) if _is_edit(each, run)), None)
        place = next((n for n, each in enumerate(cells) if each is old), len(cells))
        made, ahead, behind = set(run.usage.may_bind), cells[:place], list[Cell]()
        for cell in cells[place + 1 :]:
            follows = cell.usage.reads & made and not cell.usage.may_bind & run.usage.binds
            (behind if follows else ahead).append(cell)
            made |= cell.usage.may_bind if follows else set()
        cells = [*ahead, run, *behind]
        suspects = cells if run.failed else [each for each in suspects if each is not old]
    return cells


def is_run_of(old: Cell, new: Cell) -> bool:
    """Says whether a run is of the same cell as an earlier one, edited or not. One edited to resume is not."""
    return (old.text == new.text or _is_same(old, new) or _is_edit(old, new)) and not _RESUME.search(new.text)


def _is_same(old: Cell, new: Cell) -> bool:
    return old.id == new.id if old.id and new.id else old.text == new.text


def _is_edit(old: Cell, new: Cell) -> bool:
    """Says whether a run is evidently an edited version of another, where the front end gives no ids."""
    if (old.id and new.id) or not old.usage.may_bind <= new.usage.may_bind:
        return False
    lines, words, others = set(old.lines), set(re.findall(r"\w+", old.text)), set(re.findall(r"\w+", new.text))
    return 2 * len(lines & set(new.lines)) > len(lines) or len(words & others) > _SHARED_WORDS * len(words | others)
