"""Decides by the values alone whether a field of a batch became the bad argument, and how."""

import dataclasses
import enum
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...capture.rules.check import is_bad
from ...program.adapters import torch_geometric
from ...report import Finding, Origin, Valid
from ...report.origin import Link
from .fields import fields, joined

# The rules that judge each element by itself.
KINDS = ("index", "token", "label", "probability", "weight", "nonnegative")
_NEAR = 2**16  # a cast NaN or inf is an end of its integer type, give or take what was added since
_MAX_WINDOWS = 512
_PIXEL_SCALE = 255
MAX_LENGTH_SHIFT = 2  # tokens that a loop or a model adds or drops, as for teacher forcing
_SHARED_VALUES = 0.9  # the share of an argument's valid values that the field must hold too
_UNCHANGED_ELEMENTS = 0.6  # the share that must be equal, for the argument to be the field with some overwritten
_MIN_OVERWRITTEN_SIZE = 8


class MatchStrength(enum.IntEnum):
    OVERWRITTEN = 1  # it is the argument, but not where the bad values are
    SAME_VALUES = 2  # it holds the same bad values and nearly all the valid ones
    DERIVED = 3  # the argument follows from it: by a scale and an offset, from its length, or from its NaN
    SAME_ELEMENTS = 4


class FieldMatch(NamedTuple):
    strength: MatchStrength
    link: Link


class Argument:
    """The bad argument, of which the recorder may know only a few elements."""

    def __init__(self, finding: Finding, values: Tensor | None) -> None:
        self.finding, self.valid = finding, finding.valid
        self.shape = tuple(finding.tensors[0].shape)
        self.size = math.prod(self.shape)
        self.dtype: torch.dtype = getattr(torch, finding.tensors[0].dtype)
        self.values = None if values is None else self.cast(values.detach()).reshape(-1)
        if self.values is not None:
            self.bad_places = is_bad(self.values, self.valid).nonzero()[:, 0]
            self.bad = self.values[self.bad_places]
        else:
            strides = [math.prod(self.shape[dim + 1 :]) for dim in range(len(self.shape))]
            places = [sum(map(math.prod, zip(at, strides, strict=False))) for at in finding.bad_positions]
            self.bad_places = torch.tensor(places, dtype=torch.long)
            self.bad = self.cast(torch.tensor([float(value) for value in finding.position_values], dtype=torch.float64))

    @property
    def is_non_finite(self) -> bool:
        return bool(non_finite(self.bad).any() if self.bad.is_floating_point() else is_cast_of_non_finite(self.finding))

    def cast(self, field: Tensor) -> Tensor:
        return field.to(self.dtype).double() if self.dtype.is_floating_point else field.long()

    def has_bad_values(self, values: Tensor) -> bool:
        return torch.equal(values.unique(), self.bad.unique())

    def bad_rows(self, count: int) -> set[int] | None:
        """Returns the rows of a batch of `count` that hold bad values. None if the first dimension is no batch's."""
        if self.shape[:1] != (count,):
            return None
        return set((self.bad_places // (self.size // count)).unique().tolist())

    def converted(self, field: Tensor, link: Link) -> Tensor:
        """Returns a field as the loop would hand it to the operator."""
        field = windowed(field, link)
        if (link.scale, link.offset) == (1, 0):
            return self.cast(field)
        wide = field if field.is_floating_point() else field.long()
        return self.cast(wide * link.scale + link.offset)

    def judged(self, field: Tensor, link: Link) -> Tensor:
        """Returns the values, good and bad, that one sample's field gives. For a length, that is the one value."""
        if link.test == "length":
            return torch.tensor(windowed_length(field, link))
        return self.converted(field, link) if link.test == "range" else windowed(field, link)

    def bad_marks(self, values: Tensor, link: Link, sample: Any = None) -> Tensor:
        """Marks the bad ones among `judged` values. A graph, given as the `sample`, has its own number of nodes."""
        if link.test == "range":
            nodes = torch_geometric.node_count(sample, link.path)
            return is_bad(values, self.valid if nodes is None else Valid("index", 0, nodes - 1))
        return non_finite(values) if link.test == "non_finite" else values > (link.length_limit or 0)

    def bad_in(self, field: Tensor, link: Link, sample: Any = None) -> Tensor:
        """Returns the bad values that one sample's field gives, or its length if that is too great."""
        values = self.judged(field, link)
        return values[self.bad_marks(values, link, sample)]


def is_cast_of_non_finite(finding: Finding) -> bool:
    numbers = [value for value in finding.bad_values if type(value) is int]
    return any(abs(abs(number) - 2**63) <= _NEAR or abs(number + 2**31) <= 1 for number in numbers)


def non_finite(values: Tensor) -> Tensor:
    """Marks each NaN and +inf. It leaves out -inf, which masks hold on purpose."""
    return values.isnan() | values.isposinf()


def windowed(field: Tensor, link: Link) -> Tensor:
    """Returns the columns of a field that become the argument."""
    if link.window is None or link.test == "length" or field.dim() < -link.window[0]:
        return field
    dim, start, stop = link.window
    return field.movedim(dim, -1)[..., start:stop].movedim(-1, dim)


def windowed_length(field: Tensor, link: Link) -> int:
    dim = link.window[0] if link.window else -1
    return field.shape[dim] if field.dim() >= -dim else 1


def full_path(link: Link, dims: int) -> str:
    """Returns the link's path with its window as a subscript, for a field of `dims` dimensions."""
    if link.window is None or link.test == "length":
        return link.path
    dim, start, stop = link.window
    subscript = [":"] * max(0, dims + dim) + [str(start) if stop == start + 1 else f"{start}:{stop}"]
    return f"{link.path}[{', '.join(subscript)}]"


def conversion(link: Link) -> str | None:
    """Words what the loop does to the field, as in "* 2 - 1". None if it does nothing."""
    scale = [] if link.scale == 1 else [f"* {link.scale:g}" if abs(link.scale) > 1 else f"/ {1 / link.scale:g}"]
    offset = [f"{'+' if link.offset > 0 else '-'} {abs(link.offset):g}"] if link.offset else []
    return " ".join(scale + offset) or None


def origin_by(link: Link, argument: Argument, batch_field: str) -> Origin:
    """Returns an origin that says how the field became the argument, and as yet nothing of the samples."""
    origin = Origin(link=link, batch_field=batch_field, conversion=conversion(link), length_limit=link.length_limit)
    origin.from_non_finite = link.test == "non_finite" and not argument.dtype.is_floating_point
    return origin


def best_match(argument: Argument, batch: dict[str, Tensor], count: int) -> FieldMatch | None:
    """Returns the best match for the argument among the fields of a batch of `count` samples."""
    matches = [match for path, field in batch.items() if (match := _match(argument, path, field, count))]

    def rank(match: FieldMatch) -> tuple[int, bool, bool]:
        """Puts fractions, and then an id, a mask or a length, which are likelier coincidences, behind their equals."""
        field = batch[match.link.path]
        return match.strength, _can_be_cast(argument, windowed(field, match.link)), field.shape == argument.shape

    return max(matches, key=rank, default=None)


def _match(argument: Argument, path: str, field: Tensor, count: int) -> FieldMatch | None:
    if argument.is_non_finite:
        return _match_non_finite(argument, path, field, count)
    if window := _length_window(argument, field):
        return FieldMatch(MatchStrength.DERIVED, Link(path, "length", window[0], length_limit=window[1]))
    plain = Link(path, scale=_PIXEL_SCALE if _is_scaled_down(argument, field) else 1)
    is_whole = plain.scale != 1 or _can_be_cast(argument, field)
    values = argument.converted(field, plain) if is_whole or field.numel() == argument.size else field
    if _is_equal(argument, values) or _is_transposed_or_shifted(argument, values):
        return FieldMatch(MatchStrength.SAME_ELEMENTS, plain)
    is_telling = argument.values is not None and argument.size >= 4  # else a feature could be cut to it by chance
    for link in windows(path, field, argument.size) if argument.size > 1 else ():
        may_be_it = is_telling or _can_be_cast(argument, windowed(field, link))
        if may_be_it and _is_equal(argument, argument.converted(field, link)):
            columns = link if _are_columns(argument, link, field, count) else Link(path)
            return FieldMatch(MatchStrength.SAME_ELEMENTS, columns)
    if linear := _linear(argument, path, field):
        return FieldMatch(MatchStrength.DERIVED, linear)
    if is_whole and _has_same_values(argument, values, count):
        return FieldMatch(MatchStrength.SAME_VALUES, plain)
    if is_whole and _is_overwritten(argument, values):
        return FieldMatch(MatchStrength.OVERWRITTEN, plain)
    return None


def _is_scaled_down(argument: Argument, field: Tensor) -> bool:
    """Says whether a field could be the argument after `ToTensor`."""
    if argument.dtype.is_floating_point or not field.is_floating_point() or field.numel() != argument.size:
        return False
    scaled = field * _PIXEL_SCALE
    is_in_unit_range = 0 <= field.min() < field.max() <= 1
    return bool(is_in_unit_range and (argument.bad > 1).all() and torch.allclose(scaled, scaled.round()))


def _are_columns(argument: Argument, link: Link, field: Tensor, count: int) -> bool:
    """Says whether a window is some columns of every batch, and not part of this one or a sequence less a token."""
    assert link.window
    dim, start, stop = link.window
    if dim == -field.dim() and len(field) == count:
        return False
    is_sequence = is_shift(field.shape[dim], stop - start)
    return not is_sequence or not argument.has_bad_values(argument.bad_in(field, Link(link.path)))


def is_shift(size: int, width: int) -> bool:
    """Says whether `width` of `size` columns could be a row of tokens, less those that teacher forcing drops."""
    return 0 < size - width <= MAX_LENGTH_SHIFT < width


def _can_be_cast(argument: Argument, field: Tensor) -> bool:
    """Says whether a field keeps its values in the argument's type. Its first few settle most that do not."""
    if argument.dtype.is_floating_point or not field.is_floating_point():
        return True
    return all(torch.equal(part, part.round()) for part in (field.reshape(-1)[:4096], field))


def _is_equal(argument: Argument, values: Tensor) -> bool:
    """Says whether the values are the argument's, as far as those are known."""
    if values.numel() != argument.size or not len(argument.bad):
        return False
    if argument.values is None:
        return torch.equal(values.reshape(-1)[argument.bad_places], argument.bad)
    return torch.equal(values.reshape(-1), argument.values)


def _is_transposed_or_shifted(argument: Argument, values: Tensor) -> bool:
    """Says whether the values are the argument's when transposed, or when shifted by one as language labels are."""
    if values.numel() != argument.size or argument.values is None or values.dim() < 2:
        return False
    shifted = argument.values.view(values.shape)[..., :-1]
    is_shifted = torch.equal(values[..., 1:], shifted) and bool(is_bad(shifted, argument.valid).any())
    return is_shifted or _is_equal(argument, values.transpose(0, 1))


def windows(path: str, field: Tensor, elements: int, most: int = _MAX_WINDOWS) -> Iterator[Link]:
    """Yields each run of columns that has this many elements, in the dimensions that have at `most` so many more."""
    for dim in range(-1, -field.dim() - 1, -1):
        size = field.shape[dim]
        width, remainder = divmod(elements, field.numel() // size)
        if width and not remainder and 0 < size - width <= most:
            yield from (Link(path, window=[dim, start, start + width]) for start in range(size - width + 1))


def fitted(argument: Argument, field: Tensor, link: Link) -> Link | None:
    """Returns the link with a scale and an offset that give the argument, if any do. One value takes no scale."""
    flat, values = windowed(field, link).reshape(-1), argument.values
    if values is None or len(flat) != argument.size or not (flat.isfinite().all() and values.isfinite().all()):
        return None
    low, high = int(flat.argmin()), int(flat.argmax())
    scale = (float(values[high]) - float(values[low])) / (float(flat[high]) - float(flat[low])) if low != high else 1
    is_whole = abs(scale) >= 0.99 and abs(scale - round(scale)) < 0.01 * abs(scale)
    scale = round(scale) if is_whole else float(f"{scale:.6g}")  # so that each batch gives the same
    offset = round(float(values[low]) - scale * float(flat[low]), 3)
    link = dataclasses.replace(link, scale=scale, offset=int(offset) if offset.is_integer() else offset)
    converted = argument.converted(field, link).reshape(-1)
    return link if scale and torch.allclose(converted.double(), values.double(), rtol=1e-4, atol=1e-4) else None


def _linear(argument: Argument, path: str, field: Tensor) -> Link | None:
    """Finds a scale and an offset that give the argument. Two distinct values fit any, so only usual ones count."""
    if (link := fitted(argument, field, Link(path))) is None or (distinct := len(field.unique())) < 2:
        return None
    is_usual = (link.scale, link.offset) in ((1, 1), (1, -1), (_PIXEL_SCALE, 0), (2, -1)) and argument.size >= 4
    return link if is_usual or (argument.size >= 8 and distinct > 2) else None


def _has_same_values(argument: Argument, values: Tensor, count: int) -> bool:
    """Says whether the argument could have been picked or reordered from these values, or from another random draw."""
    bad, known = is_bad(values, argument.valid), argument.values
    if values.numel() == argument.size == count:  # so few values agree by chance, unless each occurs equally often
        return known is not None and torch.equal(values.reshape(-1).sort().values, known.sort().values)
    rows = argument.bad_rows(count)
    if rows is not None and values.shape[:1] == (count,) and not any(bad[row].any() for row in rows):
        return False
    if known is None:
        return values.numel() == argument.size and bool(bad.any() and torch.isin(argument.bad, values[bad]).all())
    return argument.size > 1 and argument.has_bad_values(values[bad]) and _covers(values, known, argument.valid)


def _covers(whole: Tensor, part: Tensor, valid: Valid) -> bool:
    """Says whether `whole` holds the valid values of `part`, apart from those that serve as padding."""
    wanted = part.unique()
    wanted = wanted[~is_bad(wanted, valid) & (wanted != 0) & (wanted != (valid.ignore or 0))]
    return int(torch.isin(wanted, whole).sum()) >= _SHARED_VALUES * len(wanted)


def _is_overwritten(argument: Argument, values: Tensor) -> bool:
    if argument.values is None or values.numel() != argument.size or argument.size < _MIN_OVERWRITTEN_SIZE:
        return False
    same = values.reshape(-1) == argument.values
    kept = argument.values[same]
    needed = max(_UNCHANGED_ELEMENTS * (argument.size - len(argument.bad)), _MIN_OVERWRITTEN_SIZE / 2)
    return len(kept) >= needed and len(kept.unique()) > 1 and not bool(same[argument.bad_places].any())


def _length_window(argument: Argument, field: Tensor) -> tuple[list[int], int] | None:
    """If the argument counts a field's positions, returns the window that it counts and the longest that fits."""
    if argument.values is None or argument.valid.high is None or argument.dtype.is_floating_point or field.dim() < 2:
        return None
    length = argument.shape[-1] if argument.shape else 0
    rows = argument.values.view(-1, max(length, 1))
    counting = rows[(rows.diff() == 1).all(1)]
    if length < 4 or not len(counting) or int(counting.max()) != int(argument.bad.max()):
        return None
    dims = [dim for dim in range(1 - field.dim(), 0) if abs(field.shape[dim] - length) <= MAX_LENGTH_SHIFT]
    if len(dims) != 1 or (field.numel() == argument.size and torch.equal(field.reshape(-1).long(), argument.values)):
        return None
    size = field.shape[dims[0]]
    return [dims[0], 0, size], size - (int(counting.max()) - int(argument.valid.high))


def _match_non_finite(argument: Argument, path: str, field: Tensor, count: int) -> FieldMatch | None:
    """Matches a field by its NaN, which spreads within its sample, and through a norm or a mean to the whole batch."""
    if not field.is_floating_point() or not (wrong := non_finite(field)).any():
        return None
    rows = set(wrong.reshape(count, -1).any(1).nonzero()[:, 0].tolist()) if field.shape[:1] == (count,) else set()
    if argument.values is not None and rows == argument.bad_rows(count):
        return FieldMatch(MatchStrength.DERIVED, Link(path, "non_finite"))
    is_everywhere = len(argument.bad) == argument.size
    return FieldMatch(MatchStrength.SAME_VALUES, Link(path, "non_finite")) if is_everywhere else None


def is_shifted_by_collating(sample: Any, link: Link) -> bool:
    return torch_geometric.node_count(sample, link.path) is not None


def within_samples(argument: Argument, link: Link, field: Tensor, samples: list[Any]) -> Link | None:
    """Finds the field of the samples that a batch's `field` was collated from. None if no sample holds the value."""
    by_path: dict[str, list[tuple[Any, Tensor]]] = {}
    for sample in samples:
        for path, part in fields(sample).items():
            by_path.setdefault(path, []).append((sample, part))
    window = None if is_shifted_by_collating(samples[0], link) else link.window  # both ends of an edge must be nodes
    candidates = [dataclasses.replace(link, path=path, window=window) for path in by_path]
    head, _, last = link.path.rpartition("[")
    if head in by_path and last[:-1].isdecimal():  # collating turns a list of numbers into one field for each
        candidates.insert(0, dataclasses.replace(link, path=head, window=[-1, int(last[:-1]), int(last[:-1]) + 1]))
    fits = [(fit, each) for each in candidates if (fit := _fit(argument, each, by_path[each.path], link, field))]
    return max(fits, key=lambda pair: pair[0])[1] if fits else None


class _Fit(NamedTuple):
    """How well a field of the samples accounts for one of the batch. A collator may reorder fields, so values lead."""

    is_equal: bool
    has_its_values: bool
    has_its_path: bool
    shared: float  # of its own distinct values, the share that the batch has


def _fit(
    argument: Argument, candidate: Link, parts: list[tuple[Any, Tensor]], link: Link, field: Tensor
) -> _Fit | None:
    """Judges how well the samples' `parts` account for the batch's `field`. None is not at all."""
    bad = joined([argument.bad_in(part, candidate, sample) for sample, part in parts])
    has_its_path = candidate.path == link.path
    if not len(bad) or (link.test == "length" and int(bad.max()) != windowed_length(field, link)):
        return None
    if link.test != "range" or is_shifted_by_collating(parts[0][0], candidate):
        return _Fit(False, False, has_its_path, 0)
    values = joined([argument.converted(part, candidate) for _, part in parts])
    collated = argument.converted(field, link).reshape(-1)
    is_equal = torch.equal(values.sort().values, collated.sort().values)
    if len(collated) == len(parts) and not is_equal:  # no collator pads or cuts a field of one number
        return None
    shared = float(torch.isin(values.unique(), collated).double().mean())
    covers = _covers(values, collated, argument.valid)
    is_source = has_its_path or shared >= _SHARED_VALUES or (covers and argument.has_bad_values(bad))
    return _Fit(is_equal, covers, has_its_path, shared) if is_source and torch.isin(bad, collated).any() else None
