"""What cudadoc knows of fastai. Its DataLoader picks its own indices, and uses torch's only for the workers."""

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


class ItemsAdapter(Adapter):
    def stored_items(self) -> Any:
        return self.value.items


def is_loader(value: object) -> bool:
    return peek.inherits(value, "fastai", "DataLoader")


def read_sample(loader: Any, index: int) -> Any:
    """Reads a sample. A table's is taken from a batch of one, since its items are bare indices until `after_batch`."""
    if not peek.inherits(loader, "fastai", "TabDataLoader"):
        return loader.do_item(index)
    loader.dataset.device = None
    return tuple(field[0] for field in loader.after_batch(loader.create_batch([index])))


def collate(loader: Any, samples: list[Any]) -> Any:
    """Makes a batch without `after_batch`, which runs on the GPU."""
    is_table = peek.inherits(loader, "fastai", "TabDataLoader")
    return torch.utils.data.default_collate(samples) if is_table else loader.do_batch(samples)


def loader_behind(dataset: object) -> Any:
    """Returns the fastai DataLoader for which a torch iterator's `dataset` stands, or None."""
    return peek.attributes(dataset).get("d") if peek.inherits(dataset, "fastai", "_FakeLoader") else None


def batch_indices(loader: object, number: int) -> list[Any]:
    """Lists the indices of the batch with this number in a loader's latest epoch."""
    order, size = peek.attributes(loader).get(_ORDER), peek.attributes(loader).get("bs")
    return order[number * size : (number + 1) * size] if type(order) is list and type(size) is int else []
