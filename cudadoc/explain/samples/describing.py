"""Shows a sample as its owner knows it: its text, id and label, its row in their table, and a thumbnail."""

import base64
import io
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any

import torch

from ...program.adapters import adapt, pandas, transformers
from ...program.objects.peek import attributes, inherits, is_a
from ...report.origin import Offender, Sample
from ...report.render.words import number
from ...support import faults
from .fields import as_tensor, is_image, leaves
from .likeness import Likeness
from .source import named
from .watching import Lookup, Reading

_MAX_TEXT = 160
_MAX_NUMBERS = 8
_MIN_IMAGE_SIDE = 8
_MIN_SEARCHED_TEXT = 4
_MIN_COMPARED_LABELS = 4
_FILE_NAME = re.compile(r"\S{1,200}\.[A-Za-z]\w{1,4}")
_FILLERS = re.compile("attention_mask|token_type_ids|special_tokens_mask|^__")

_Shown = Sample | Offender
_Variables = Mapping[str, Any]


def with_files(sample_number: int, dataset: Any, index: Any, reading: Reading, likeness: Likeness) -> Sample:
    """Returns a sample with its files. Its own file is the one that holds the bad value.

    Failing that, a label's or a length's sample is told by its only file, opened or listed. For a mask that misleads.
    """
    holder = likeness.file_with_value(reading.files)
    sample = Sample(sample_number, file=holder, file_holds_value=holder is not None, files=reading.files)
    if not holder and not (likeness.is_spatial and likeness.link.test == "range"):
        entries = {} if reading.files else _stored_entries(dataset, index, reading.lookups)
        paths = {str(value) for value in entries.values() if isinstance(value, (str, os.PathLike))}
        names = reading.files or [path for path in paths if _FILE_NAME.fullmatch(os.path.basename(path))]
        sample.file = names[0] if len(names) == 1 else None
    return sample


def _stored_entries(dataset: Any, index: Any, lookups: list[Lookup]) -> dict[str, Any]:
    """Returns what the dataset keeps for this sample, by the name of the attribute or the column."""
    found: dict[str, Any] = {}
    with faults.may_fail("a dataset's entries"):
        if (items := adapt(dataset).stored_items()) is not None:
            found |= adapt(items).row(index)[1] if adapt(items).is_table else {"item": items[index]}
        by_position = [each for each in lookups if _is_position(each.key) and isinstance(each.container, Sized)]
        for lookup in by_position:
            if (table := adapt(lookup.container)).is_table:
                found |= table.row(lookup.key)[1]
            elif isinstance(lookup.owner, Sized) and len(lookup.container) >= len(lookup.owner):
                found[lookup.name] = lookup.container[lookup.key]
        for owner in {id(each.owner): each.owner for each in by_position if isinstance(each.owner, Sized)}.values():
            found = found | _parallel_entries(owner, by_position) | found
    return {f"{name}{path}": leaf for name, entry in found.items() for path, leaf in leaves(entry)}


def _parallel_entries(dataset: Any, lookups: list[Lookup]) -> dict[str, Any]:
    """Returns this sample's entry in each of the dataset's lists that has one entry for each sample."""
    keys = {int(each.key) for each in lookups if each.owner is dataset and len(each.container) == len(dataset)}
    own = {name: value for name, value in attributes(dataset).items() if "class" not in name}
    lists = {name: value for name, value in own.items() if is_a(value, list) or inherits(value, "numpy", "ndarray")}
    return {name: value[min(keys)] for name, value in lists.items() if len(keys) == 1 and len(value) == len(dataset)}


def _is_position(key: object) -> bool:
    return type(key) is int or inherits(key, "numpy", "integer")


def describe(shown: Sample, dataset: Any, index: Any, reading: Reading, path: str, variables: _Variables) -> None:
    """Adds the parts, row and thumbnail of `dataset[index]` to `shown`. `path` is that of the bad field."""
    entries = _stored_entries(dataset, index, reading.lookups)
    own = {_label(at): leaf for at, leaf in leaves(reading.result)}
    with faults.may_fail("finding a sample's row"):
        entries = add_row(shown, dataset, index, reading, variables) | entries
    ids = as_tensor(own.get("input_ids"))
    if ids is not None and not any(isinstance(value, str) for value in (entries | own).values()):
        with faults.may_fail("decoding a sample"):
            near = [*attributes(dataset).values(), *variables.values()]
            entries["input_ids, decoded"] = transformers.decoded_text(ids.reshape(-1)[:_MAX_TEXT].tolist(), near)
    shown.parts = _parts(entries, own, _label(path), [*shown.files, *filter(None, [shown.file])])
    with faults.may_fail("a thumbnail"):
        shown.thumbnail = _thumbnail(reading, shown.file, path)


def _parts(entries: dict[str, Any], own: dict[str, Any], bad_name: str, paths: list[str]) -> dict[str, str]:
    """Returns the parts as short texts, words first. A value known only by its place in a tuple is not given twice."""
    values, files = entries | own, set(map(os.path.basename, paths))
    parts: dict[str, str] = {}
    for name in sorted(values, key=lambda name: (not isinstance(values[name], str), "[" in name, name != bad_name)):
        text = _text(values[name])
        is_repeated = os.path.basename(text or "") in files or ("[" in name and text in parts.values())
        if text and not is_repeated and not _FILLERS.search(name):
            parts[name[:40]] = text
    return dict(list(parts.items())[:8])


def _label(path: str) -> str:
    return key[1] if (key := re.fullmatch(r"\['([^']*)'\]", path)) else path or "value"


def _text(value: Any) -> str | None:
    if isinstance(value, (str, os.PathLike)):
        text = " ".join(str(value)[: 4 * _MAX_TEXT].split())
        return text if len(text) <= _MAX_TEXT else text[: _MAX_TEXT - 1] + "…"
    tensor = None if is_image(value) else as_tensor(value)
    if tensor is None or not 0 < tensor.numel() <= _MAX_NUMBERS or tensor.squeeze().dim() > 1:
        return None
    numbers = [number(int(each) if float(each).is_integer() else each) for each in tensor.reshape(-1).tolist()]
    return f"[{', '.join(numbers)}]" if tensor.dim() else numbers[0]


def _tables(variables: _Variables) -> Iterator[tuple[str, Any]]:
    for name, value in list(variables.items()):
        if not name.startswith("_"):
            splits = {f"{name}[{key!r}]": part for key, part in adapt(value).splits().items()}
            for expression, table in (splits or {name: value}).items():
                if adapt(table).labels_own_rows:
                    yield expression, table


def add_row(shown: _Shown, dataset: Any, index: Any, reading: Reading, variables: _Variables) -> dict[str, Any]:
    """Adds the sample's row and id. Returns its cells in the largest table with its text, the nearest to their file."""
    entries = _stored_entries(dataset, index, reading.lookups)
    known = [*entries.values(), *(leaf for _, leaf in leaves(reading.result))]
    texts = sorted({text for text in known if type(text) is str and len(text) >= _MIN_SEARCHED_TEXT}, key=len)
    for name, table in sorted(_tables(variables), key=lambda pair: -len(pair[1])):
        for text in texts[:-3:-1] if len(table) >= len(dataset) else ():
            if len(rows := adapt(table).rows_with_text(text)) == 1:
                return _place(shown, name, table, rows[0])
    read = [(found.container, found.key) for found in reading.lookups if _is_position(found.key)]
    for table, position in [*read, (adapt(dataset).stored_items(), index)]:
        if (adapter := adapt(table)).is_table:
            _place(shown, named(table, variables)[0] if adapter.labels_own_rows else None, table, position)
            if table is dataset and adapter.labels_own_rows:  # the row would repeat the index
                shown.table = shown.row = None
            return {}
    lists = {name: value for name, value in attributes(dataset).items() if name in entries}
    _add_id(shown, {name: entries[name] for name in lists}, lambda name: len(set(lists[name])) == len(dataset))
    return {}


def _place(shown: _Shown, name: str | None, table: Any, position: int) -> dict[str, Any]:
    shown.table, (shown.row, cells) = name, adapt(table).row(position)
    _add_id(shown, cells, adapt(table).is_unique)
    return cells


def _add_id(shown: _Shown, cells: dict[str, Any], is_unique: Callable[[str], bool]) -> None:
    """Takes the first whole number or short text that no other sample has in its column. Words come last."""
    texts = {name: str(cell) for name, cell in cells.items() if isinstance(cell, str) or _is_position(cell)}
    for name, text in sorted(texts.items(), key=lambda pair: " " in pair[1]):
        if len(text) <= 64 and not (shown.file or " ").endswith(text) and is_unique(name):
            shown.id_name, shown.id = name, text
            return


def add_rows_by_labels(shown: Sequence[_Shown], size: int, labels: dict[int, float], variables: _Variables) -> None:
    """Adds the rows of a DataFrame that is as long as the dataset, and has these labels at these positions."""
    if not shown or len(labels) < _MIN_COMPARED_LABELS or len(set(labels.values())) < 2:
        return
    frames = [(name, table) for name, table in _tables(variables) if pandas.is_table(table)]
    wanted = torch.tensor(list(labels.values()))
    with faults.may_fail("finding a sample's row"):
        for name, table in sorted(frames, key=lambda pair: -pair[1].size):
            columns = map(adapt(table).column, adapt(table).column_names() if len(table) == size else ())
            found = (torch.tensor(column[list(labels)].tolist()) for column in columns if column is not None)
            if any(wanted.allclose(each.to(wanted.dtype), 0, 0, equal_nan=True) for each in found):
                for sample in shown:
                    cells = _place(sample, *_in_whole_table(name, table, sample.index, frames))
                    if isinstance(sample, Sample) and len(cells) > 1:
                        sample.parts = _parts(cells, {}, "", [])
                return


def _in_whole_table(name: str, table: Any, position: int, frames: list[tuple[str, Any]]) -> tuple[str, Any, int]:
    """Follows a row of a Series, such as `train_test_split` gives, into the DataFrame that it was taken from."""
    for whole_name, whole in frames if pandas.is_series(table) else ():
        if pandas.is_column_of(table, whole):
            return whole_name, whole, whole.index.get_loc(table.index[position])
    return name, table, position


def _thumbnail(reading: Reading, holder: str | None, path: str) -> str | None:
    """Encodes the sample's picture, not its mask. A file comes first, since a tensor may have been normalised."""
    from PIL import Image

    for file in sorted(reading.files, key=lambda file: file == holder):
        with faults.may_fail("opening an image"):
            return _png(Image.open(file))
    for _, leaf in sorted(leaves(reading.result), key=lambda pair: pair[0] == path):
        if is_image(leaf):
            return _png(leaf)
        tensor = as_tensor(leaf)
        if tensor is not None and tensor.dim() == 3:
            pixels = tensor.permute(1, 2, 0) if len(tensor) in (1, 3) else tensor
            if pixels.shape[2] in (1, 3) and min(pixels.shape[:2]) >= _MIN_IMAGE_SIDE:
                pixels = pixels.float().nan_to_num(0, 0, 0)
                stretched = (pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp(min=1e-12) * 255
                return _png(Image.fromarray(stretched.expand(-1, -1, 3).to(torch.uint8).contiguous().numpy()))
    return None


def _png(image: Any) -> str:
    small = image.convert("RGB")
    small.thumbnail((64, 64))
    small.quantize(128).save(encoded := io.BytesIO(), "PNG", icc_profile=None)  # so few colours keep it under 5 KB
    return base64.b64encode(encoded.getvalue()).decode()
