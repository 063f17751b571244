"""What a loader, a Trainer, an optimizer or a schedule holds, read without running any of its code."""

from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from . import peek, walk

_MAX_PARTS = 200
_MAX_ITEMS = 24  # a longer container holds samples, and is not looked into
_LOADERS = {"DataLoader", "DataLoaderAdapter", "DataLoaders", "LightningDataModule"}
_FEEDERS = {"Dataset", "DatasetDict", "IterableDataset", *_LOADERS}
_STORES = {"Tensor", "ndarray", "DataFrame", "Series", "BatchEncoding", "list", "dict"}
_WRAPPERS = {"LRScheduler", "AcceleratedScheduler", "Optimizer", "tqdm"}
_TRAINED_WITH = {".model", ".model_wrapped", ".optimizer", ".lr_scheduler", ".train_dataset", ".eval_dataset", ".dls"}


class Part(NamedTuple):
    path: str  # from the variable, such as `loader.dataset`
    value: Any
    holders: tuple[Any, ...]  # from the variable's own value down

    @property
    def anchor(self) -> object:
        """Returns the nearest object that may get a weak reference. One would keep a tensor from being swapped."""
        nearest = (each for each in (self.value, *reversed(self.holders)) if type(each).__weakrefoffset__)
        return next((each for each in nearest if not _classes(each) & {"Tensor", "ndarray"}), None)

    @property
    def is_in_use(self) -> bool:
        """Returns False for what is merely kept, such as a list of losses, or an earlier model in a dict of results."""
        if kind(self.value) == "store":
            return any(kind(each) in ("feeder", "optimizer") or is_trainer(each) for each in self.holders)
        return kind(self.value) == "feeder" or not peek.is_a(self.holders[-1], list, tuple, dict)


def kind(value: object) -> str:
    """Returns "model", "optimizer", "feeder" for a dataset or a loader, "store" for plain data, and otherwise ""."""
    if peek.is_a(value, nn.Module, Optimizer):
        return "model" if peek.is_a(value, nn.Module) else "optimizer"
    classes = _classes(value)
    return "feeder" if classes & _FEEDERS else "store" if classes & _STORES else ""


def is_trainer(value: object) -> bool:
    """Says whether it keeps its model and data from one run to the next, which Lightning's Trainer does not."""
    return peek.inherits(value, "transformers", "Trainer") or peek.inherits(value, "fastai", "Learner")


def identity(value: Any) -> object:
    """Returns what tells a value from all others that are alive. A tensor and an array on the same memory are one."""
    if address := peek.address(value):
        return address, Tensor.numel(value)
    return (value.ctypes.data, value.size) if _is_array(value) else id(value)


def parts(name: str, value: object) -> list[Part]:
    """Lists a variable's value and what it holds, nearest first."""
    return [Part(*each) for each in walk.nearest_first([(name, value)], children, _MAX_PARTS)]


def children(value: Any) -> list[tuple[str, Any]]:
    """Lists what a value holds directly, if that can take part in training. A view holds the array that it shows."""
    if type(value) is Tensor or _is_array(value):
        return [("", value._base if type(value) is Tensor else value.base)]
    if peek.is_a(value, list, tuple, dict):
        return walk.children(value) if (peek.length(value) or 0) <= _MAX_ITEMS else []
    if is_trainer(value):
        remade = {".lr_scheduler"} if peek.attribute(value, "_created_lr_scheduler") is True else set()
        return [(step, each) for step, each in walk.children(value) if step in _TRAINED_WITH - remade]
    is_open = peek.package_of(type(value)) == "__main__" or _classes(value) & (_FEEDERS | _WRAPPERS)
    return walk.children(value, _MAX_PARTS) if is_open and kind(value) != "model" else []


def has_weights(value: object) -> bool:
    """Says whether a value is a module with parameters, or a list or dict with one."""
    inner = (each for _, each in walk.children(value, _MAX_PARTS)) if peek.is_a(value, list, dict, nn.Module) else ()
    is_own = peek.is_a(value, nn.Module) and bool(peek.attributes(value).get("_parameters"))
    return is_own or any(peek.is_a(each, nn.Module) and has_weights(each) for each in inner)


def has_state(value: object) -> bool:
    return has_weights(value) or peek.is_a(value, Optimizer, LRScheduler)


def weights_in(optimizer: object) -> set[int]:
    """Returns the ids of an optimizer's parameters. Any other value has none."""
    return {id(each) for group in _groups(optimizer) for each in group.get("params", ())}


def is_schedule(value: object) -> bool:
    return peek.is_a(value, LRScheduler)


def steps_ahead(value: object) -> int:
    """Counts the steps that a schedule has taken. It is 0 for any other value, and where the steps do no harm."""
    if not is_schedule(value) or peek.is_a(value, ReduceLROnPlateau):
        return 0
    own = peek.attributes(value)
    groups = (group for part in parts("", own.get("optimizer")) for group in _groups(part.value))  # it may be wrapped
    is_level = all(peek.is_a(each["lr"], int, float) and each["lr"] == each.get("initial_lr") for each in groups)
    is_idle = (is_level and own.get("gamma", 1) == 1) or own.get("_step_count") == 1
    return 0 if is_idle else max(peek.integer(value, "last_epoch") or 0, 0)


def renewed_with(schedule: object) -> list[Any]:
    """Lists a schedule, and its optimizer if a new schedule would start from the rate that this one has left there."""
    sets_rate = peek.inherits(schedule, "torch", "LambdaLR", "OneCycleLR", "CyclicLR", "CosineAnnealingWarmRestarts")
    return [schedule] if sets_rate else [schedule, peek.attribute(schedule, "optimizer")]


def is_costly(value: object) -> bool:
    """Says whether making a value anew could lose training, deal the splits anew or undo a repair."""
    if peek.is_a(value, list, dict, nn.Module):
        inner = (each for _, each in walk.children(value, _MAX_ITEMS) if peek.is_a(each, Tensor, nn.Module))
        return bool(peek.length(value)) or any(map(is_costly, inner))
    return kind(value) in ("feeder", "store")


def _groups(optimizer: object) -> list[dict[str, Any]]:
    return (peek.attribute(optimizer, "param_groups") or []) if kind(optimizer) == "optimizer" else []


def _classes(value: object) -> set[str]:
    return {name for module, name, _ in peek.lineage(type(value)) if module != "__main__"}


def _is_array(value: object) -> bool:
    return peek.class_name(value) == "ndarray" and peek.package_of(type(value)) == "numpy"
