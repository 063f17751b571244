"""The cells that this process has run, and the file name that each was compiled under."""

from .cell import Cell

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
