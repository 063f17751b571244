"""Names the samples of a batch that the program cut from a stored array itself, with no DataLoader.

The source says which arrays the argument may come from, and the values say which one it does, and from which rows.
It runs none of the user's code.
"""

import ast
import time
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...program.adapters import adapt
from ...program.objects import peek
from ...program.objects.walk import children
from ...program.source import frames
from ...program.source.bindings import Bindings, documents_around
from ...program.source.document import Statement
from ...program.source.flow import Flow, Hop
from ...program.source.nodes import base_name, called, constant, first_index, item_name, last_name, variable_of
from ...program.source.usage import nodes_in
from ...report import Finding, Origin, Sample
from ...report.origin import Link, Unit
from . import describing, link, scan, targets
from .fields import as_array, as_tensor
from .link import KINDS, Argument, MatchStrength
from .source import Source, chunks, named, reachable
from .tracking import source_of

_SECONDS = 1.5  # for searching, after which a match is no longer known to be the only one
_MAX_ELEMENTS = 2**25  # of a batch
_MAX_SAMPLES, _MAX_SHOWN = 100, 3
_MAX_PLACES = 5000  # at which one piece of the argument could lie
_MIN_ROWS = 8  # fewer are a literal or a prompt, and no dataset
_TELLING_RUN = 8  # elements that do not agree by chance
_SLICING_CALLS = ("split", "chunk", "narrow", "array_split", "tensor_split")
_CHANGING_CALLS = ("where", "masked_fill", "add", "sub", "mul", "clamp", "round")


class _Stored(NamedTuple):
    name: str
    array: Any
    row: Tensor  # its first
    way: list[Hop]  # from the failing call to the array, with what lies beside that way
    is_batch: bool  # a function of the user's made it, as large as the argument, so its source would tell more


class _Match(NamedTuple):
    strength: int  # 3 by the batch's own index, 2 by runs of values, and 1 by single values
    link: Link
    rows: list[int]  # that gave bad values. None are listed if others could have
    unit: Unit = "sample"


def identify_in_arrays(
    finding: Finding, values: Tensor | None, variables: Mapping[str, Any], stack: Sequence[FrameType], alive: bool
) -> Origin | None:
    """Names the rows behind a finding. `stack` has the frames of the failing call, if it was stopped."""
    at = frames.statement_at(finding.site)
    if finding.valid.kind not in KINDS or at is None or values is None or values.numel() > _MAX_ELEMENTS:
        return None
    documents = documents_around(finding.site)
    search = _Search(Argument(finding, values), Bindings(documents, variables, stack), alive)
    found = {}
    for use in nodes_in(at.node) if finding.valid.kind == "index" else at.calls():
        for key, node in _operands(use).items():
            for stored in search.arrays_behind(at, node):
                if stored.name not in found and (match := search.match(stored)):
                    found[stored.name] = (not stored.is_batch, match.strength), stored, match, use, key
    best = [each for each in found.values() if each[0] == max(other[0] for other in found.values())]
    if len(best) != 1:
        return None
    _, stored, match, use, key = best[0]
    origin = _origin(search.argument, stored, match, variables)
    everywhere = _Search(search.argument, Bindings(documents, variables), alive)  # with no stack, all callers count
    origin.arrays = list(dict.fromkeys([stored.name, *everywhere.siblings(stored, called(use), key)]))
    return origin


def _operands(use: ast.AST) -> dict[int | str | None, ast.expr]:
    """Returns a subscript's index, or a call's arguments by their positions and keywords."""
    if isinstance(use, ast.Call):
        return {**dict(enumerate(use.args)), **{keyword.arg: keyword.value for keyword in use.keywords}}
    return {0: use.slice} if isinstance(use, ast.Subscript) else {}


def _rows(array: Any, rows: Sequence[int]) -> Tensor:
    """Copies these rows to the CPU. They are empty if they hold no plain numbers."""
    found = as_tensor([array[row] for row in rows] if type(array) is list else array[list(rows)])
    return torch.zeros(len(rows), 0) if found is None else found


def _origin(argument: Argument, stored: _Stored, match: _Match, variables: Mapping[str, Any]) -> Origin:
    known, size, rows = match.link, len(stored.array), sorted(set(match.rows))[:_MAX_SAMPLES]
    known.is_certain = True
    origin = link.origin_by(known, argument, link.full_path(known, stored.row.dim()))
    origin.dataset, origin.dataset_size, origin.unit = stored.name, size, match.unit
    origin.made_by, origin.samples, origin.sample_field = "data", rows, origin.batch_field
    if known.offset:
        origin.made_by, origin.samples, origin.came_with = "loop", [], rows
    census = scan.survey(Source(stored.array, None, is_array=True), argument, known)
    origin.surveyed, origin.affected = census.samples, census.bad_samples
    compared = sorted({*rows, *range(min(size, _MAX_SAMPLES))})
    cells = dict(zip(compared, link.windowed(_rows(stored.array, compared), known), strict=True))
    origin.shown_samples = [Sample(row) for row in rows[:_MAX_SHOWN] if match.unit == "sample"]
    labels = {row: float(cell) for row, cell in cells.items() if cell.numel() == 1}
    describing.add_rows_by_labels(origin.shown_samples, size, labels, variables)
    return origin


class _Search:
    """Finds the stored arrays behind an expression, and the argument in them."""

    def __init__(self, argument: Argument, bindings: Bindings, alive: bool) -> None:
        self.argument, self.bindings, self._alive = argument, bindings, alive
        self._deadline = time.monotonic() + _SECONDS

    def siblings(self, stored: _Stored, function: str, key: int | str | None) -> Iterator[str]:
        """Yields the names of the arrays with rows like these, which the cell gives to the same function likewise."""
        program, start = self.bindings.program, stored.way[0]
        in_cell = [at for document in program.current for at in document.statements]
        names = {name for at in in_cell for name in program.effects(at).reads}
        uses = [(at, _operands(call).get(key)) for at, call in self.bindings.calls_to(function or "$^")]
        for at, node in [(start.statement, start.node), *uses]:
            for each in self.arrays_behind(at, node) if node else ():
                is_alike = (each.row.dtype, each.row.shape) == (stored.row.dtype, stored.row.shape)
                end = each.way[-1].statement
                is_used = variable_of(each.name) in names and (end.function or end in in_cell)
                if is_alike and is_used and each.array is not stored.array and not each.is_batch:
                    yield each.name

    def arrays_behind(self, at: Statement, node: ast.expr | ast.stmt) -> Iterator[_Stored]:
        """Yields the first stored arrays that each way back from an expression meets. A loader ends the way."""
        flow, passed = Flow(self.bindings), set[int]()
        hops = flow.behind(Hop(at, node))
        for place, hop in enumerate(hops):
            is_end = self._is_loader(hop)
            for name, array, maker in () if id(hop.node) in passed else self._stored_at(hop):
                row = _rows(array, [0])[0]
                is_made = bool(maker and any(self.bindings.function_behind(c.func, maker) for c in maker.calls()))
                is_batch = is_made and len(array) * row.numel() == self.argument.size
                is_end = not is_batch
                if not any(each.calls_module(self.bindings) for each in flow.behind(hop)):  # a prediction is no data
                    yield _Stored(name, array, row, hops[: place + 1], is_batch)
            if is_end:
                passed |= {id(each.node) for each in flow.behind(hop)}

    def _is_loader(self, hop: Hop) -> bool:
        return called(hop.node).endswith("DataLoader") or bool(source_of(self.bindings.value(hop.node, hop.statement)))

    def _stored_at(self, hop: Hop) -> Iterator[tuple[str, Any, Statement | None]]:
        """Yields the arrays that an expression may stand for, unless a loop made them, with their definitions."""
        node, at, bindings = hop.node, hop.statement, self.bindings
        if not isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)) or not (base := base_name(node)):
            return
        maker = None if base == "self" else bindings.definition(base, at)
        if base != "self" and (at.function_owning(base) or (maker and (maker.loop or isinstance(maker.node, ast.For)))):
            return
        owner = None if isinstance(node, ast.Name) else bindings.value(node.value, at)
        values = [bindings.value(node, at)]
        if isinstance(node, ast.Subscript) and peek.is_a(owner, dict) and constant(node.slice) is None:
            values = [value for _, value in children(owner, _MAX_SAMPLES)]  # the key may differ from call to call
        elif owner is None and at.owner_class and isinstance(node, ast.Attribute) and last_name(node.value) == "self":
            instances = (each for each in bindings.variables.values() if peek.class_name(each) == at.owner_class.name)
            values = [peek.attribute(each, node.attr) for each in instances]  # the method has returned
        elif adapt(owner).is_table and (column := item_name(node)) and (table := named(owner, bindings.variables)[0]):
            array = as_array(adapt(owner).column(column), self._alive)
            yield from () if array is None else [(f"{table}[{column!r}]", array, None)]
        for value in values:
            if (array := as_array(value, self._alive)) is not None:
                name = node.id if isinstance(node, ast.Name) else named(value, bindings.variables)[0]
                if name and targets.denoted(name, bindings.variables) is value:
                    yield name, array, maker

    def match(self, stored: _Stored) -> _Match | None:
        """Finds the argument in an array: by the program's own subscripts, as all of it, or else by the values."""
        every, finding, last = range(len(stored.array)), self.argument.finding, stored.way[-1].node
        indices = [
            (hop.statement, first_index(hop.node))
            for hop in stored.way
            if isinstance(hop.node, ast.Subscript)
            if last in (hop.node.value, getattr(hop.node.value, "value", None))
            or self.bindings.value(hop.node.value, hop.statement) is stored.array
        ]
        if len(every) < _MIN_ROWS or not stored.row.numel() or any(self._holds_data(*each) for each in indices):
            return None
        # With no frames, the index variables may have moved on.
        tries = [self._taken(every, index, at) for at, index in indices if self.bindings.running]
        is_data = finding.valid.kind in ("label", "token") or finding.tensors[0].name == "target"
        for rows in [*tries, every] if is_data else tries:
            if len(rows) * stored.row.numel() <= _MAX_ELEMENTS and (found := self._match_rows(stored.array, rows)):
                return found
        return self._match_pieces(stored) if len(every) * stored.row.numel() > self.argument.size else None

    def _holds_data(self, at: Statement, index: ast.expr) -> bool:
        """Says whether an index comes from a loader or repeats itself, as labels do that are looked up in a table."""
        arrays = [each.array for each in self.arrays_behind(at, index)]
        numbers = (each for each in arrays if type(each) is not Tensor or each.dtype != torch.bool)  # a mask may repeat
        stored = [_rows(each, range(min(len(each), _MAX_PLACES))) for each in numbers]
        is_loaded = any(map(self._is_loader, Flow(self.bindings).behind(Hop(at, index))))
        return is_loaded or any(2 * len(values.unique()) <= values.numel() for values in stored)

    def _taken(self, rows: Sequence[int], index: ast.expr, at: Statement) -> Sequence[int]:
        """Works out `rows[index]`, for a slice, an array of integers or a slice of one. It is empty if not known."""
        if isinstance(index, ast.Slice):
            parts = (index.lower, index.upper, index.step)
            ends = [self.bindings.number(part, at) for part in parts]
            is_known = all(part is None or type(end) is int for part, end in zip(parts, ends, strict=True))
            return rows[slice(*ends)] if is_known and ends[2] != 0 else []
        whole, cut = (index.value, index.slice) if isinstance(index, ast.Subscript) else (index, ast.Slice())
        order = as_array(self.bindings.value(whole, at), self._alive)
        part = [] if order is None else self._taken(range(len(order)), cut, at)
        numbers = _rows(order, part).tolist() if 0 < len(part) <= self.argument.size else []
        return [rows[number] for number in numbers if type(number) is int and -len(rows) <= number < len(rows)]

    def _match_rows(self, array: Any, rows: Sequence[int]) -> _Match | None:
        """Says whether these rows give the argument element for element, and which of them give bad values."""
        if not rows or self.argument.size % len(rows):
            return None
        found = link.best_match(self.argument, {"": (batch := _rows(array, rows))}, len(rows))
        if not found or found.strength < MatchStrength.DERIVED or found.link.test == "length":
            return None
        marks = self.argument.bad_marks(self.argument.judged(batch, found.link), found.link).reshape(len(rows), -1)
        width = self.argument.size // len(rows)
        if marks.shape[1] != width and not link.is_shift(marks.shape[1], width):  # it is only some of these rows
            return None
        return _Match(3, found.link, [rows[place] for place in marks.any(1).nonzero()[:, 0].tolist()])

    def _match_pieces(self, stored: _Stored) -> _Match | None:
        """Looks for the argument whole, and then for its rows or windows that hold a bad value, longest first."""
        size, row, nodes = self.argument.size, stored.row, [hop.node for hop in stored.way[:-1]]
        kinds = {type(first_index(node)) for node in nodes if isinstance(node, ast.Subscript)}
        is_sliced = ast.Slice in kinds or any(called(node) in _SLICING_CALLS for node in nodes)
        is_changed = any(isinstance(node, (ast.BinOp, ast.stmt)) or called(node) in _CHANGING_CALLS for node in nodes)
        shapes = [self.argument.shape, *(each.shape for each in self._held() if each.numel() == size)]
        row_widths = {size // shape[0] for shape in shapes if shape} | {row.numel()}
        widths = row_widths | ({size} if is_sliced and kinds <= {ast.Slice, ast.Constant} else set())
        for width in sorted(widths, reverse=True):
            if size % width or (is_changed and width < _TELLING_RUN):
                continue
            links = _links(row, width if width in row_widths else min(row_widths))
            if found := [match for each in links if (match := self._locate(stored.array, each, width))]:
                unit: Unit = "element" if not row.dim() and min(width, max(row_widths)) > 1 else "sample"
                return found[0]._replace(unit=unit) if len(found) == 1 and time.monotonic() < self._deadline else None
        return None

    def _locate(self, array: Any, known: Link, width: int) -> _Match | None:
        """Finds each piece of the argument that holds a bad value, as a run of `width` of the array's elements."""
        argument = self.argument
        assert argument.values is not None
        pieces, bad = argument.values.view(-1, width), argument.bad_places[:_MAX_PLACES].tolist()
        anchors = dict(list({place // width: place % width for place in bad}.items())[:_MAX_SAMPLES])
        starts: dict[int, set[int]] = {piece: set() for piece in anchors}
        row_size = link.windowed(_rows(array, [0]), known).numel()
        for first, chunk in chunks(array, overlap=width // row_size + 1):
            if time.monotonic() > self._deadline:
                return None
            flat = argument.converted(chunk, known).reshape(-1)
            places = torch.isin(flat, argument.bad.unique()).nonzero()[:, 0]
            for piece, anchor in anchors.items() if len(places) else ():
                found = _runs(flat, pieces[piece], places - anchor, 1 if width % row_size else row_size)
                starts[piece].update((found + first * row_size).tolist())
        if not all(starts.values()):
            return None
        for piece in starts if width <= row_size else ():
            starts[piece] = self._told_apart(starts[piece], row_size, len(array), piece, len(pieces))
        rows = [(min(starts[at // width]) + at % width) // row_size for at in bad if at // width in starts]
        are_known = all(len(each) == 1 for each in starts.values())
        return _Match(1 + (width >= _TELLING_RUN), known, rows if are_known else [])

    def _told_apart(self, starts: set[int], row_size: int, size: int, place: int, count: int) -> set[int]:
        """Keeps the one start whose row, in an array of the same `size`, is at `place` in a batch of `count`."""
        if not 1 < len(starts) <= _MAX_PLACES:
            return starts
        batches, ordered = [each for each in self._held() if len(each) == count and each[0].numel() > 1], sorted(starts)
        arrays = (as_array(value, self._alive) for _, value in reachable(self.bindings.variables))
        for array in (each for each in arrays if batches and each is not None and len(each) == size):
            for wanted in (_rows(each, [place]).flatten().float() for each in batches):
                if len(wanted) == _rows(array, [0]).numel() <= _MAX_ELEMENTS // len(ordered):
                    rows = _rows(array, [start // row_size for start in ordered]).flatten(1).float()
                    if len(same := (rows == wanted).all(1).nonzero()) == 1:
                        return {ordered[int(same)]}
        return starts

    def _held(self) -> list[Tensor]:
        """Lists the tensors in the frames and the variables, among which are the fields of the batch."""
        scopes = [*self.bindings.locals.values(), self.bindings.variables] if self.bindings.running else []
        values = (value for scope in scopes for value in list(scope.values()))
        return [value for value in values if peek.is_a(value, Tensor) and as_array(value, self._alive) is not None]


def _links(row: Tensor, width: int) -> list[Link]:
    """Lists the parts of a row that a sample of this width could be: some of a table's columns, or else all of it."""
    if row.dim() != 1 or len(row) <= width or link.is_shift(len(row), width):
        return [Link("")]
    return list(link.windows("", row, width, most=len(row)))


def _runs(flat: Tensor, piece: Tensor, starts: Tensor, step: int) -> Tensor:
    """Keeps the starts, among the multiples of `step`, from which `flat` goes on as `piece` does."""
    starts = starts[(starts >= 0) & (starts <= len(flat) - len(piece)) & (starts % step == 0)]
    done = 0
    while done < len(piece) and len(starts):
        offsets = torch.arange(done, done := min(len(piece), done + 1 + 2**18 // len(starts)))
        starts = starts[(flat[starts[:, None] + offsets] == piece[offsets]).all(1)]
    return starts[: _MAX_PLACES + 1]
