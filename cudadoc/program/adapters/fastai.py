"""What cudadoc knows of fastai. Its DataLoader picks its own indices, and uses torch's only for the workers."""

from __future__ import annotations

from typing import Any

import torch

from ..objects import peek
from .protocol import Adapter

_ORDER = "_DataLoader__idxs"


class LearnerAdapter(Adapter):
    step_methods = ("one_batch",)

    def repeat_step(self, method: str, args: list[Any], kwargs: dict[str, Any], batch: Any) -> None:
        """Keeps the step's own batch, since fastai's loaders transform a batch after torch's have made it."""
        with torch.set_grad_enabled(self.value.training):
            getattr(self.value, method)(*args, **kwargs)


def loader_behind(dataset: object) -> Any:
    """The fastai DataLoader for which a torch iterator's `dataset` stands, or None."""
    return peek.attributes(dataset).get("d") if peek.inherits(dataset, "fastai", "_FakeLoader") else None


def is_loader(value: object) -> bool:
    return peek.inherits(value, "fastai", "DataLoader")


def batch_indices(loader: object, numbers: range) -> list[list[Any]]:
    """The indices of these batches of its latest epoch."""
    order, size = peek.attributes(loader).get(_ORDER), peek.attributes(loader).get("bs")
    if type(order) is not list or type(size) is not int:
        return []
    return [batch for number in numbers if (batch := order[number * size : (number + 1) * size])]


def read_item(loader: Any, index: int) -> Any:
    if peek.inherits(loader, "fastai", "TabDataLoader"):  # its items are bare indices until `after_batch`
        loader.dataset.device = None
        return tuple(field[0] for field in loader.after_batch(loader.create_batch([index])))
    return loader.do_item(index)


def collate_items(loader: Any, items: list[Any]) -> Any:
    """Leaves out `after_batch`, which runs on the GPU."""
    if peek.inherits(loader, "fastai", "TabDataLoader"):
        from torch.utils.data import default_collate

        return default_collate(items)
    return loader.do_batch(items)


def items_of(dataset: Any) -> Any:
    """The list or DataFrame that one of its datasets makes its samples from. None for any other dataset."""
    return dataset.items if peek.inherits(dataset, "fastai", "Datasets", "TfmdLists", "Tabular") else None
