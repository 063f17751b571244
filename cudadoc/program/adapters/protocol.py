"""The questions that cudadoc asks of a library's objects."""

from collections.abc import Callable
from typing import Any


class Adapter:
    """One object of a library's. A subclass answers the questions that apply to it."""

    is_table = False  # it has `column_names`, `column`, `row`, `rows_with_text` and `is_unique`
    labels_own_rows = False  # it is a table whose `row` gives the label by which this very table is indexed
    predict_methods: tuple[str, ...] = ()  # which give one result for each sample, so that no batch may be skipped
    step_methods: tuple[str, ...] = ()  # by which its training loop takes one step. It has `repeat_step` for them

    def __init__(self, value: Any) -> None:
        self.value = value

    def fields(self) -> dict[Any, Any] | None:
        """Returns the named parts of a record, such as a graph. None if it is no record."""
        return None

    def splits(self) -> dict[str, Any]:
        """Returns the datasets that it holds, by the names of their splits."""
        return {}

    def column_names(self) -> list[Any]:
        return []

    def column(self, name: Any) -> Any:
        """Returns a column's stored numbers, as a NumPy array or a list of lists. None if it holds anything else."""
        return None

    def row(self, position: int) -> tuple[str, dict[str, Any]]:
        """Returns the label by which the table's owner knows a row, and the row's stored cells."""
        raise TypeError("it is not a table")

    def rows_with_text(self, text: str) -> list[int]:
        """Lists the positions of the rows in which some cell is this text."""
        return []

    def is_unique(self, name: str) -> bool:
        """Says whether no two rows have the same entry in the column that `row` gives by this name."""
        return False

    def stored_items(self) -> Any:
        """Returns the list or table from which a dataset makes its samples, one item for each. None if not known."""
        return None

    def repeat_step(self, method: str, args: list[Any], kwargs: dict[str, Any], batch: Any) -> None:
        """Takes a step again. `batch`, unless it is None, comes straight from the loader and replaces the step's."""
        raise TypeError("it takes no steps")

    def step_skipper(self, method: str) -> Callable[[], object] | None:
        """Returns what stands for a call of this method whose batch is skipped, if its loop must go on counting."""
        return None

    def hurry(self, is_validated: bool, is_repeating: bool) -> None:
        """Makes its running training loop validate at once unless it has, and end soon. It is for a dry run."""

    def bookkeepers(self) -> list[object]:
        """Lists the objects whose flags, counts and lists say where its run is, and that a look at it can change."""
        return []

    def show_progress_again(self) -> list[Any]:
        """Makes its own display of progress appear in the running cell. Returns objects that may be its tqdm bars."""
        return []
