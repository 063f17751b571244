"""Reads samples as a DataLoader does, and says where they lie beneath Subset and ConcatDataset."""

import bisect
import copy
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import (
    ConcatDataset,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
    default_convert,
)

from ...program.adapters import adapt, datasets, fastai
from ...program.objects.peek import attributes, inherits, is_a
from ...program.objects.walk import UNWRITABLE, children, nearest_first
from ...report.origin import Link
from ...sandbox import forked
from ...support import faults, torch_internals
from .fields import as_tensor, fields, leaves

_MAX_NAMED = 20_000  # objects looked at in the search for a name
_MAX_CHILDREN = 100
_MAX_DEPTH = 4
_STREAM_START = 8
_CHUNK_ELEMENTS = 2**20
_TRANSIENT_ATTRIBUTES = (".callback_handler", ".accelerator", ".dl")  # what these hold changes as training goes on


class Source(NamedTuple):
    """What it takes to read a loader's samples again. Its methods run the user's code."""

    dataset: Any
    collate: Callable[[Any], Any] | None  # None if it no longer exists
    batched: bool = True  # False under `batch_size=None`
    loader: Any = None
    is_array: bool = False  # the program cuts its batches from this tensor, array or list itself

    @property
    def is_stream(self) -> bool:
        return is_a(self.dataset, IterableDataset)

    @property
    def drawn(self) -> list[int] | None:
        """Returns the positions that the loader's sampler draws, in order, or None if it may draw any."""
        sampler: Any = attributes(self.loader).get("sampler")
        with faults.may_fail("reading a sampler"):
            if type(sampler) is WeightedRandomSampler:
                return None if sampler.weights.all() else sampler.weights.nonzero()[:, 0].tolist()
            if type(sampler) is SubsetRandomSampler:
                return sorted(set(map(int, sampler.indices)))
            if type(sampler) in (list, tuple, range, Tensor) or inherits(sampler, "numpy", "ndarray"):
                return sorted(set(map(int, sampler)))
        return None

    def is_like(self, other: "Source") -> bool:
        """Says whether two loaders read the same samples."""
        is_same = self.dataset is other.dataset or datasets.has_same_rows(self.dataset, other.dataset)
        return is_same and (self.loader is other.loader or self.drawn == other.drawn)

    def read(self, index: Any) -> Any:
        """Reads one sample. A stream has no indices, and gives a list of its first few."""
        with torch_internals.EnableTorchFunction():
            if self.is_stream and index is None:
                return list(itertools.islice(self.dataset, _STREAM_START))
            if not self.loader_is_torchs:
                return fastai.read_sample(self.loader, index)
            if self.batched and (read_several := getattr(self.dataset, "__getitems__", None)):
                found = read_several([index])
                return found[0] if type(found) is list and len(found) == 1 else self.dataset[index]
            return self.dataset[index]

    def batch(self, samples: list[Any]) -> Any:
        """Collates the samples, and leaves them as they are."""
        return self.collated(copied(samples) if self.has_own_collator else samples)

    def collated(self, samples: list[Any]) -> Any:
        with torch_internals.EnableTorchFunction():
            if not self.loader_is_torchs:
                return fastai.collate(self.loader, samples)
            if self.batched:
                return (self.collate or default_collate)(samples)
            return self.collate(samples[0]) if self.collate else samples[0]

    def field_of(self, sample: Any, link: Link) -> Tensor | None:
        if not link.collated:
            return fields(sample, only=link.path).get(link.path)
        with faults.may_fail("collating one sample"):
            return fields(self.batch([sample]), only=link.path).get(link.path)
        return None

    @property
    def has_own_collator(self) -> bool:
        return self.collate not in (None, default_collate, default_convert)

    def beneath_plain_subsets(self) -> "Source":
        """Returns the source of the dataset beneath any Subsets. A subclass that reads in its own way stays."""
        dataset = self.dataset
        while is_a(dataset, Subset) and self.loader_is_torchs and _reads_as_subset(type(dataset)):
            dataset = dataset.dataset
        return self._replace(dataset=dataset)

    @property
    def loader_is_torchs(self) -> bool:
        return not fastai.is_loader(self.loader)

    def loader_name(self, variables: Mapping[str, Any]) -> str | None:
        return None if self.loader is None else named(self.loader, variables)[0]

    def is_read_in_kernel(self, alive: bool) -> bool:
        """Says whether the data is an array, or tensors that no fork can read. `alive` says that the GPU can be."""
        tensors = _plain_tensors(self.dataset) if self.collate is default_collate and self.loader_is_torchs else []
        is_needed = alive if any(tensor.is_cuda for tensor in tensors) else not forked.can_contain()
        return self.is_array or (bool(tensors) and is_needed)


def copied(samples: list[Any]) -> list[Any]:
    """Copies the samples. Tensors are cloned, since a deep copy of a view copies all behind it."""
    with faults.may_fail("copying samples"):
        tensors = [leaf for sample in samples for _, leaf in leaves(sample) if is_a(leaf, Tensor)]
        return copy.deepcopy(samples, {id(tensor): tensor.clone() for tensor in tensors})
    return samples


def _reads_as_subset(kind: type[Subset[Any]]) -> bool:
    return kind.__getitem__ is Subset.__getitem__ and kind.__getitems__ is Subset.__getitems__


def _plain_tensors(dataset: Any) -> list[Tensor]:
    if type(dataset) is Subset and type(dataset.indices) in (list, range, Tensor):
        return _plain_tensors(dataset.dataset)
    tensors = list(dataset.tensors) if type(dataset) is TensorDataset else [dataset]
    return tensors if all(type(tensor) is Tensor for tensor in tensors) else []


def chunks(array: Any, overlap: int = 0, in_order: bool = True) -> Iterator[tuple[int, Tensor]]:
    """Yields runs of an array's rows, each with the number of its first, and with the `overlap` rows that follow it."""
    first = as_tensor(array[:1])
    step = max(1, _CHUNK_ELEMENTS // (first.numel() if first is not None else 1))
    for number in (range if in_order else spread)(math.ceil(len(array) / step)):
        if (chunk := as_tensor(array[number * step : (number + 1) * step + overlap])) is not None:
            yield number * step, chunk


def spread(size: int) -> Iterator[int]:
    """Yields each index once, in steps of the golden ratio, which are evenly spread wherever one stops."""
    step = next(step for step in itertools.count(int(size * 0.618)) if math.gcd(step, size) == 1)
    return (count * step % size for count in range(size))


def beneath(dataset: Any, index: Any, concatenations: bool = True, until: Any = None) -> tuple[Any, Any]:
    """Returns the dataset that really holds this sample, and its index there. It does not enter the Subset `until`."""
    while True:
        if is_a(dataset, Subset) and dataset is not until:
            dataset, index = dataset.dataset, int(dataset.indices[index])
        elif concatenations and is_a(dataset, ConcatDataset):
            part = bisect.bisect_right(dataset.cumulative_sizes, index)
            dataset, index = dataset.datasets[part], index - (dataset.cumulative_sizes[part - 1] if part else 0)
        else:
            return dataset, index


def outermost_beneath_subsets(dataset: Any) -> Any:
    while is_a(dataset, Subset):
        dataset = attributes(dataset).get("dataset")
    return dataset


def reachable(variables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields each object that the variables hold with the shortest expression for it, nearest first."""
    roots = [each for each in list(variables.items()) if _is_users_name(each[0])]
    return (each[:2] for each in nearest_first(roots, _public_parts, _MAX_NAMED, _MAX_DEPTH - 1))


def _public_parts(value: Any) -> list[tuple[str, Any]]:
    is_closed = is_a(value, Tensor, torch.optim.Optimizer) or adapt(value).is_table
    parts = [] if is_closed else children(value, _MAX_CHILDREN)
    return [(step, part) for step, part in parts if _is_public(step)]


def named(target: object, variables: Mapping[str, Any]) -> tuple[str | None, Any]:
    """Returns the shortest expression for an object, with the object. For a copy of a table, it gives the original."""
    same = (found for found in reachable(variables) if found[1] is target)
    originals = (found for found in reachable(variables) if datasets.has_same_rows(found[1], target))
    return next(itertools.chain(same, originals), (None, target))


def _is_users_name(name: object) -> bool:
    return type(name) is str and name.isidentifier() and name[0] != "_" and name not in ("In", "Out", "exit", "quit")


def _is_public(step: str) -> bool:
    return step != UNWRITABLE and not step.startswith("._") and step not in _TRANSIENT_ATTRIBUTES
