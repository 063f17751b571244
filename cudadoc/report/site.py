"""A place in the user's code."""

from dataclasses import dataclass


@dataclass
class Site:
    """A line as typed, numbered as in the editor. It lies in a cell or in a file."""

    code: str
    line: int
    cell: int | None = None
    file: str | None = None
    function: str | None = None
    columns: list[int] | None = None  # [start, end) of the call within `code`, in characters
    cell_id: str | None = None  # the front end's own id for the cell

    @property
    def where(self) -> str:
        unnumbered = "a cell from before the restart" if self.cell_id else "a cell"  # a restore keeps only the id
        place = self.file or (unnumbered if self.cell is None else f"In [{self.cell}]")
        return f"{place}, line {self.line}" + (f", in {self.function}" if self.function else "")

    @property
    def line_key(self) -> tuple[int | None, str | None, int]:
        return self.cell, self.file, self.line

    def is_same_line(self, other: "Site") -> bool:
        return self.line_key == other.line_key
