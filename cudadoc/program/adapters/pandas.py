"""What cudadoc knows of pandas: a table's rows and columns, and how to take one apart without running its code."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import Any

from ..objects import peek

_MAX_COLUMNS = 200
_INDEXES = ("Index", "RangeIndex", "DatetimeIndex", "TimedeltaIndex", "CategoricalIndex", "IntervalIndex")
# These are written in Cython, and their own recipes only read.
IMMUTABLE_VALUES = ("NAType", "NaTType", "Timestamp", "Timedelta", "Period", "Interval", "BaseOffset")
ARRAY_WRAPPERS = ("NDArrayBacked",)
CACHES = ("_cache",)  # attributes that change when a table is only read


def is_table(value: object) -> bool:
    return peek.inherits(value, "pandas", "DataFrame", "Series")


def is_series(value: object) -> bool:
    return peek.inherits(value, "pandas", "Series")


def columns_of(table: Any) -> Iterator[tuple[Any, Any]]:
    return iter([(table.name or "value", table)] if is_series(table) else table.items())


def position_of_label(table: Any, label: Any) -> int | None:
    position = table.index.get_loc(label)
    return position if isinstance(position, int) else None


def row_at(table: Any, position: int) -> tuple[str, dict[str, Any]]:
    """The row's label and its cells."""
    return str(table.index[position]), {str(name): column.iloc[position] for name, column in columns_of(table)}


def positions_with_text(table: Any, text: str) -> list[int]:
    matches = ((column == text).fillna(False) for _, column in columns_of(table) if column.dtype.kind in "OU")
    return sorted({int(position) for match in matches for position in match.to_numpy(bool).nonzero()[0]})


def numeric_columns(table: Any) -> Iterator[tuple[Any, Any]]:
    """Each as a NumPy array."""
    return ((name, column.to_numpy()) for name, column in columns_of(table) if column.dtype.kind in "iuf")


def is_data_frame(value: object) -> bool:
    return peek.package_of(type(value)) == "pandas" and peek.class_name(value) == "DataFrame"


def numeric_column_names(frame: Any) -> list[str]:
    if frame.shape[1] > _MAX_COLUMNS or not frame.columns.is_unique:
        return []
    columns = zip(frame.columns, frame.dtypes, strict=True)
    return [name for name, dtype in columns if type(name) is str and _is_numeric(dtype)]


def series_numbers(series: Any) -> Any:
    """A NumPy array, or None unless it holds plain numbers."""
    return series.to_numpy() if _is_numeric(series.dtype) else None


def share_missing(frame: Any) -> dict[str, float]:
    """For each numeric column that holds NaN."""
    return {name: float(frame[name].isna().mean()) for name in numeric_column_names(frame) if frame[name].hasnans}


def row_labels(table: Any, rows: list[int]) -> list[str]:
    return [str(label) for label in table.index[rows]]


def _is_numeric(dtype: Any) -> bool:
    return peek.package_of(type(dtype)) == "numpy" and dtype.kind in "iuf"


def is_table_class(module: str, name: str) -> bool:
    return module.partition(".")[0] == "pandas" and name in ("DataFrame", "Series", *_INDEXES)


def is_dtype(module: str, name: str) -> bool:
    """Their attributes are all there is to them."""
    return module.partition(".")[0] == "pandas" and name.endswith("Dtype")


def table_parts(table: object) -> tuple[tuple[Any, ...], list[Any]]:
    """Its layout, as plain values, and the objects that hold its contents. Raises for a pandas that differs."""
    kind = peek.class_name(table)
    own = peek.attributes(table)
    if kind in _INDEXES:
        return (kind,), [own["_name"], own["_range" if kind == "RangeIndex" else "_data"]]
    manager = own["_mgr"]
    positions = tuple(tuple(block._mgr_locs.as_array.tolist()) for block in manager.blocks if kind == "DataFrame")
    duplicates = peek.attributes(own["_flags"])["_allows_duplicate_labels"]
    return (kind, positions, duplicates), [
        own.get("_name"),
        own["_attrs"],
        *manager.axes,
        *(block.values for block in manager.blocks),
    ]


def build_table(layout: tuple[Any, ...], parts: list[Any]) -> Any:
    """The data is copied, since pandas could not know of memory that two rebuilt tables share."""
    pandas = importlib.import_module("pandas")
    if layout[0] == "RangeIndex":
        return pandas.RangeIndex(parts[1], name=parts[0])
    if layout[0] in _INDEXES:
        return pandas.Index(parts[1], dtype=parts[1].dtype, name=parts[0], copy=True, tupleize_cols=False)
    kind, positions, duplicates = layout
    if kind == "Series":
        name, notes, index, values = parts
        table = pandas.Series(values, index=index, dtype=values.dtype, name=name, copy=True)
    else:
        _, notes, labels, index, *blocks = parts
        columns = {
            position: block[row] if block.ndim == 2 else block
            for block, held in zip(blocks, positions, strict=True)
            for row, position in enumerate(held)
        }
        series = {n: pandas.Series(columns[n], dtype=columns[n].dtype, copy=False) for n in sorted(columns)}
        table = pandas.DataFrame(series, index=range(len(index)), copy=True)
        table.index, table.columns = index, labels
    table.attrs, table.flags.allows_duplicate_labels = notes, duplicates
    return table
