"""Lists the models, tensors and data in the user's variables, in a time that does not depend on their size."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from types import BuiltinFunctionType, FunctionType, ModuleType, NoneType
from typing import Any, NamedTuple

from torch import Tensor, nn

from .adapters import adapt, transformers
from .objects import peek, walk
from .objects.walk import Held

_MAX_OBJECTS = 700
_MAX_DEPTH = 3
_MAX_ITEMS = 24  # a longer container holds data, and is not looked into
_MAX_FIELDS = 120
_MAX_LAYERS = 800
_MAX_CHILDREN = 400
_SHELL_NAMES = re.compile(r"_+|_\w*\d|_i+|_[iod]h|__\w+__|In|Out|exit|quit|get_ipython")
_CODE = (type, ModuleType, FunctionType, BuiltinFunctionType)
_CLOSED_PACKAGES = re.compile("IPython|ipykernel|ipywidgets|cudadoc|matplotlib|numpy|pandas|tokenizers|pyarrow")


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
    def children(self) -> list[Layer]:
        parts = walk.children(self.module, _MAX_CHILDREN)
        return [Layer(self.path + step, part, self) for step, part in parts if peek.is_a(part, nn.Module)]


class NamespaceIndex:
    """What the variables hold, shallow things first. When the budget runs out, it is the deep ones that are missed."""

    def __init__(
        self, variables: Mapping[str, object], mentioned: set[str], local: Sequence[Mapping[str, object]] = ()
    ) -> None:
        found: dict[int, Held] = {}
        for names in (variables, *local):  # a global's name is the more useful, so those come first
            for path, value, _ in walk.nearest_first(_roots(names, mentioned), _parts, _MAX_OBJECTS, _MAX_DEPTH):
                found.setdefault(id(value), (path, value))
        self.models = [Layer(*each, None) for each in found.values() if peek.is_a(each[1], nn.Module)]
        self.tensors = [each for each in found.values() if peek.is_a(each[1], Tensor)]
        self.others = [each for each in found.values() if not peek.is_a(each[1], Tensor, nn.Module, *_CODE)]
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


def _roots(variables: Mapping[str, object], mentioned: set[str]) -> list[Held]:
    """Lists the variables that may hold something: those that the code mentions, and then the newest."""
    names = [*sorted(mentioned), *list(islice(variables, 4 * _MAX_OBJECTS))[::-1]]
    own = ((name, variables.get(name)) for name in names if type(name) is str and not _SHELL_NAMES.fullmatch(name))
    return [(name, value) for name, value in own if not peek.is_a(value, int, float, str, NoneType, *_CODE)]


def _parts(value: Any) -> list[Held]:
    is_closed = peek.is_a(value, Tensor, set) or transformers.is_tokenizer(value)
    if is_closed or _CLOSED_PACKAGES.fullmatch(peek.package_of(type(value))):
        return []
    if (graph := adapt(value).fields()) is not None:
        return [(f".{name}", part) for name, part in graph.items()]
    is_container = peek.is_a(value, list, tuple, dict, deque)
    parts = walk.children(value, _MAX_ITEMS + 1 if is_container else _MAX_FIELDS)
    if is_container and len(parts) > _MAX_ITEMS:
        return []
    if peek.is_a(value, nn.Module):  # its layers are listed apart
        parts = [(step, part) for step, part in parts if not peek.is_a(part, nn.Module, nn.Parameter)]
    return [(step, part) for step, part in parts if not step.startswith(("._", walk.UNWRITABLE))]
