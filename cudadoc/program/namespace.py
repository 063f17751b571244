"""Lists the models, tensors and data in the user's variables, in a time that does not depend on their size."""

from __future__ import annotations

import gc
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from .adapters import adapt, transformers
from .objects import peek, walk

_MAX_OBJECTS = 700
_MAX_DEPTH = 3
_MAX_ITEMS = 24  # a longer container holds data, and is not looked into
_MAX_FIELDS = 120
_MAX_LAYERS = 800
_MAX_CHILDREN = 400
_SHELL_NAMES = re.compile(r"_+|_\w*\d|_i+|_[iod]h|__\w+__|In|Out|exit|quit|get_ipython")
_SCALARS = {int, float, bool, str, bytes, type(None), set, range, ModuleType, BuiltinFunctionType}
_CLOSED_PACKAGES = re.compile("IPython|ipykernel|ipywidgets|cudadoc|matplotlib|numpy|pandas|tokenizers|pyarrow")

Held = tuple[str, Any]  # an expression that the user could type, and its value


class Layer(NamedTuple):
    path: str
    module: Any
    parent: Layer | None

    @property
    def lineage(self) -> list[Layer]:
        """Lists the layers from the user's variable down to this one."""
        return [*(self.parent.lineage if self.parent else ()), self]

    @property
    def model(self) -> Layer:
        return self.lineage[0]

    @property
    def has_weights(self) -> bool:
        return bool(peek.attributes(self.module).get("_parameters")) or any(each.has_weights for each in self.children)

    @property
    def children(self) -> list[Layer]:
        parts = walk.children(self.module, _MAX_CHILDREN)
        return [Layer(self.path + step, part, self) for step, part in parts if peek.is_a(part, nn.Module)]


class NamespaceIndex:
    """What the variables hold, shallow things first. When the budget runs out, it is the deep ones that are missed."""

    def __init__(
        self, variables: Mapping[str, object], mentioned: set[str], local: Sequence[Mapping[str, object]] = ()
    ) -> None:
        self.models: list[Layer] = []
        self.tensors: list[Held] = []
        self.others: list[Held] = []
        self._seen: set[int] = set()
        for names in (variables, *local):  # a global's name is the more useful, so those come first
            self._walk(names, mentioned)
        self.data = [*self.tensors, *self.others]
        self.layers = list(self._layers())
        self.embeddings = [each for each in self.layers if peek.is_a(each.module, nn.Embedding, nn.EmbeddingBag)]

    def path_of(self, value: object) -> str | None:
        return next((path for path, each in self.data if each is value), None)

    def of_type(self, kind: type) -> dict[str, Any]:
        return {path: value for path, value in self.others if peek.is_a(value, kind)}

    def instance_of(self, class_name: str, preferred: str | None) -> object:
        """Returns an object of this class: the one at or beneath the preferred path, or else the first."""
        held = [*self.others, *((layer.path, layer.module) for layer in self.layers)]
        found = {path: value for path, value in held if peek.class_name(value) == class_name}
        beneath = (path for path in found if f"{path}.".startswith(f"{preferred}."))
        return found.get(next(beneath, next(iter(found), "")))

    def _walk(self, variables: Mapping[str, object], mentioned: set[str]) -> None:
        names = [name for name in sorted(mentioned) if name in variables]
        names += list(islice(variables, 4 * _MAX_OBJECTS))[::-1]
        queue = deque(
            (name, variables.get(name), 0)
            for name in names
            if type(name) is str and type(variables.get(name)) not in _SCALARS and not _SHELL_NAMES.fullmatch(name)
        )
        for _ in range(_MAX_OBJECTS):
            if not queue:
                return
            path, value, depth = queue.popleft()
            if id(value) in self._seen or peek.is_a(value, type, ModuleType):
                continue
            self._seen.add(id(value))
            if peek.is_a(value, Tensor):
                self.tensors.append((path, value))
                continue
            if peek.is_a(value, nn.Module):
                self.models.append(Layer(path, value, None))
            else:
                self.others.append((path, value))
            if depth < _MAX_DEPTH and len(queue) < _MAX_OBJECTS:
                queue += [(name, part, depth + 1) for name, part in _parts(path, value) if type(part) not in _SCALARS]

    def _layers(self) -> Iterator[Layer]:
        """Yields the layers of all models, shallow ones first: embeddings and heads lie above the repeated blocks."""
        queue = deque(self.models)
        seen: set[tuple[str, int]] = set()
        while queue and len(seen) < _MAX_LAYERS:
            layer = queue.popleft()
            if (key := (layer.model.path, id(layer.module))) not in seen:
                seen.add(key)
                yield layer
                queue += layer.children if len(queue) < _MAX_LAYERS else []


def _parts(path: str, value: Any) -> list[Held]:
    if type(value) is FunctionType:
        return _closure(value) if value.__module__ == "__main__" else []
    if _CLOSED_PACKAGES.fullmatch(peek.package_of(type(value))) or transformers.is_tokenizer(value):
        return []
    if (graph := adapt(value).fields()) is not None:
        return [(f"{path}.{name}", part) for name, part in graph.items()]
    is_container = peek.is_a(value, list, tuple, dict, deque)
    parts = walk.children(value, _MAX_ITEMS + 1 if is_container else _MAX_FIELDS)
    if is_container and len(parts) > _MAX_ITEMS:
        return []
    if peek.is_a(value, nn.Module):  # its layers are listed apart
        parts = [(step, part) for step, part in parts if not peek.is_a(part, nn.Module, nn.Parameter)]
    return [(path + step, part) for step, part in parts if not step.startswith(("._", walk.UNWRITABLE))]


def _closure(function: FunctionType) -> list[Held]:
    """Lists what a function has captured, by the names in its source."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return [(name, content) for name, cell in cells for content in gc.get_referents(cell)]  # none for an empty cell
