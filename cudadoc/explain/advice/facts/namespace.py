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

from ....program.adapters import adapt, transformers
from ....program.objects import peek, walk

_MAX_OBJECTS = 700
_MAX_DEPTH = 3
_MAX_ITEMS = 24  # a longer container holds data, and is not looked into
_MAX_FIELDS = 120
_MAX_LAYERS = 800
_MAX_LAYERS_EACH = 400
_REPEATED = 8  # in a longer list of layers, those in the middle are taken for copies and not opened
_SHELL_NAMES = re.compile(r"_+|_\w*\d|_i+|_[iod]h|__\w+__|In|Out|exit|quit|get_ipython")
_SCALARS = {int, float, bool, str, bytes, type(None), set, range, ModuleType, BuiltinFunctionType}
_CLOSED_PACKAGES = re.compile("IPython|ipykernel|ipywidgets|cudadoc|matplotlib|numpy|pandas|tokenizers|pyarrow")


class Held(NamedTuple):
    path: str  # an expression that the user could type
    value: Any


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
        parts = walk.children(self.module, _MAX_LAYERS_EACH)
        return [Layer(self.path + step, part, self) for step, part in parts if peek.is_a(part, nn.Module)]


class NamespaceIndex:
    """What the variables hold, shallow things first. When the budget runs out, it is the deep ones that are missed."""

    def __init__(
        self, variables: Mapping[str, object], mentioned: set[str], local: Sequence[Mapping[str, object]] = ()
    ) -> None:
        self.models: list[Layer] = []
        self.tensors: list[Held] = []
        self.others: list[Held] = []
        self.constants: dict[str, int] = {}
        self._seen: set[int] = set()
        for names in (variables, *local):  # a global's name is the more useful, so those come first
            self._walk(names, mentioned)
        self.data = [*self.tensors, *self.others]
        self.layers = list(self._layers())
        self.embeddings = [each for each in self.layers if peek.is_a(each.module, nn.Embedding, nn.EmbeddingBag)]

    def path_of(self, value: object) -> str | None:
        return next((path for path, each in self.data if each is value), None)

    def instance_of(self, class_name: str, preferred: str | None) -> object:
        """Returns an object of this class: the one at the preferred path, or else the first."""
        held = [*self.others, *(Held(layer.path, layer.module) for layer in self.layers)]
        found = [each for each in held if peek.class_name(each.value) == class_name]
        return min(found, key=lambda each: each.path != preferred).value if found else None

    def _walk(self, variables: Mapping[str, object], mentioned: set[str]) -> None:
        names = [name for name in sorted(mentioned) if name in variables]
        names += list(islice(variables, 4 * _MAX_OBJECTS))[::-1]
        for name in names:
            if type(name) is str and type(constant := variables.get(name)) is int and not name.startswith("_"):
                self.constants.setdefault(name, constant)
        queue = deque(
            (name, variables.get(name), 0)
            for name in names
            if type(name) is str and type(variables.get(name)) not in _SCALARS and not _SHELL_NAMES.fullmatch(name)
        )
        seen = self._seen
        for _ in range(_MAX_OBJECTS):
            if not queue:
                return
            path, value, depth = queue.popleft()
            if id(value) in seen or peek.is_a(value, type, ModuleType):
                continue
            seen.add(id(value))
            if peek.is_a(value, Tensor):
                self.tensors.append(Held(path, value))
                continue
            if peek.is_a(value, nn.Module):
                self.models.append(Layer(path, value, None))
            else:
                self.others.append(Held(path, value))
            if depth < _MAX_DEPTH and len(queue) < _MAX_OBJECTS:
                queue += [(name, part, depth + 1) for name, part in _parts(path, value) if type(part) not in _SCALARS]

    def _layers(self) -> Iterator[Layer]:
        room = _MAX_LAYERS
        for model in self.models:
            queue, seen = deque([(model, True)]), set()
            while queue and room:
                layer, opened = queue.popleft()
                room -= 1
                if id(layer.module) not in seen:
                    seen.add(id(layer.module))
                    yield layer
                    if opened and len(seen) + len(queue) < _MAX_LAYERS_EACH:
                        children = layer.children
                        is_stack = len(children) > _REPEATED and children[0].path.endswith("]")
                        copies = range(1, len(children) - 1) if is_stack else ()
                        queue += [(each, n not in copies) for n, each in enumerate(children)]


def _parts(path: str, value: Any) -> list[tuple[str, Any]]:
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


def _closure(function: FunctionType) -> list[tuple[str, Any]]:
    """Lists what a function has captured, by the names in its source."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return [(name, content) for name, cell in cells for content in gc.get_referents(cell)]  # none for an empty cell
