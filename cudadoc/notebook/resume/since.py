"""What other cells may do between a stop and its resume: what is put back, and what rules the resume out."""

import ast
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...explain.samples import tracking
from ...program.adapters import adapt, lightning
from ...program.namespace import NamespaceIndex
from ...program.objects import peek
from ...program.objects.generators import global_generators, is_generator, setter
from ...program.objects.walk import contents
from ...program.source import history
from ...program.source.cell import Cell
from ...program.source.intent import Intent
from ...program.source.nodes import variable_of
from ...program.source.slicing import Program
from ...program.source.usage import globals_of, usage
from ...report.render.words import listed
from ...support import torch_internals
from .held import Refusal
from .places import Place

_TRAINING_PARTS = [
    ("torch", "Module", "Optimizer", "LRScheduler", "ReduceLROnPlateau", "DataLoader", "GradScaler"),
    *((package, "Trainer") for package in ("transformers", *lightning.PACKAGES)),
    ("accelerate", "DataLoaderAdapter", "AcceleratedScheduler"),
    ("fastai", "Learner", "DataLoader", "Optimizer"),
]
_MAX_WALKED = 2000
_MAX_COPIED = 2**16  # elements of a buffer. A forward pass changes only small ones, such as BatchNorm's


def objects_in_use(cell: Cell, places: list[Place]) -> tuple[set[str], NamespaceIndex]:
    """Returns the variables that the rest of a cell can reach, and what they and the stopped frames hold."""
    namespace, top = places[0].globals, places[0].around[0]
    to_run = usage(top.block[top.block.index(top.node) :])
    running = [place for place in places if place.in_function and place.globals is namespace]
    classes = {peek.class_name(value) for place in places for value in place.locals.values()}  # for their methods
    seeds = to_run.reads.union(to_run.may_bind, classes, *(globals_of(place.code) for place in running))
    names = Intent(cell, history.before(cell), namespace).reached(seeds) & namespace.keys()
    return names, NamespaceIndex({name: namespace[name] for name in sorted(names)}, set(), [it.locals for it in places])


class StateAtStop:
    """The objects that a stopped cell uses, as they were when it ended. Make it before any other cell runs."""

    def __init__(self, cell: Cell, places: list[Place]) -> None:
        self._namespace = namespace = places[0].globals
        names, found = objects_in_use(cell, places)
        definitions = Program([*history.before(cell), cell]).definitions
        functions = [definitions[name].node for name in names & definitions.keys()]
        nodes = (node for function in functions for node in ast.walk(function))
        own = cell.usage.may_bind | {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
        self._own = {name: namespace[name] for name in sorted(names & own)}
        self._inputs = {name: id(namespace[name]) for name in sorted(names - own)}
        self.objects = [value for _, value in found.others]
        self.models = found.models
        self._parts: list[tuple[str, Mapping[str, object], Any]] = [
            (path, scope, value)
            for path, value in [*((each.path, each.module) for each in found.models), *found.others]
            if any(peek.inherits(value, *kinds) for kinds in _TRAINING_PARTS) and path.count(".") < 2
            for scope in (namespace, *(place.locals for place in places))
            if _value_at(path, scope) is value
        ]
        parts = {id(value) for _, _, value in self._parts}
        self._parts += [(name, namespace, it) for name, it in namespace.items() if id(it) in parts and name[:1] != "_"]
        self._loose = [value for _, value in found.tensors if value.requires_grad and value.is_leaf]
        self._weights = list(map(_mark, self.weights()))
        self._gradients = [_mark(each.grad) for each in self.weights()]
        self._runs = [(value, lightning.mark_of_last_run(value)) for _, _, value in self._parts]
        self._draws = [(epoch, epoch.used) for epoch in tracking.recent() if epoch.is_running]
        loaders = [each for each in self.objects if tracking.source_of(each)]
        in_loaders = [part for loader in loaders for part in contents(loader, namespace, _MAX_WALKED)]  # as transforms
        generators = [*global_generators(), *torch.cuda.default_generators]
        generators += filter(is_generator, self.objects + in_loaders)
        self._setters = [*self._modes_and_buffers(), *map(setter, generators)]
        self._setters += [_plain_attributes(each) for value in self.objects for each in adapt(value).bookkeepers()]

    def weights(self) -> list[Tensor]:
        return [*(each for model in self.models for each in nn.Module.parameters(model.module)), *self._loose]

    def needed_variables(self) -> set[str]:
        """Returns the user's variables without which the cell cannot go on."""
        return {*self._inputs, *(variable_of(path) for path, scope, _ in self._parts if scope is self._namespace)}

    def is_abandoned(self) -> bool:
        """Says whether the user has replaced a model, or deleted something that the cell needs."""
        return not all(self.model_variables().values()) or not self.needed_variables() <= self._namespace.keys()

    def model_variables(self) -> dict[str, bool]:
        """Returns the user's variables that held a model, and whether each still holds it."""
        own = ((path, value) for path, scope, value in self._parts if scope is self._namespace)
        models = ((path, it) for path, it in own if peek.is_a(it, nn.Module) and list(nn.Module.parameters(it)))
        return {variable_of(path): _value_at(path, self._namespace) is model for path, model in models}

    def check(self, gradients_matter: bool) -> None:
        """Raises Refusal if something has changed that cannot be put back."""
        for path, scope, value in self._parts:
            if _value_at(path, scope) is not value:
                raise Refusal(f"`{path.removeprefix('self.')}` has been replaced or deleted since the stop")
        if missing := sorted(self._inputs.keys() - self._namespace.keys()):
            raise Refusal(f"`{missing[0]}` has been deleted since the stop")
        if any(lightning.mark_of_last_run(value) is not mark for value, mark in self._runs):
            raise Refusal("a Lightning Trainer has run the model again since the stop")
        if list(map(_mark, self.weights())) != self._weights:
            raise Refusal("the model's weights have been changed, moved, frozen or replaced since the stop")
        if gradients_matter and [_mark(each.grad) for each in self.weights()] != self._gradients:
            raise Refusal("the gradients have changed since the stop, and the loop would apply them")
        for epoch, used in self._draws:
            if epoch.used != used:
                raise Refusal("another cell has drawn from the loader's running epoch")
            if epoch.has_lost_workers:
                raise Refusal("the loader's workers have ended, as they do when the kernel is interrupted")

    def forget_deleted(self) -> None:
        """Lets go of the cell's own variables that the user has deleted."""
        self._own = {name: value for name, value in self._own.items() if name in self._namespace}

    def put_back(self) -> list[str]:
        """Undoes what a look may have done to modes, running statistics, generators and the cell's own variables.

        Returns a sentence on those variables, and one on the others that it reads and that have new values.
        """
        own = [f"`{name}`" for name, value in self._own.items() if self._namespace.get(name) is not value]
        new = [f"`{name}`" for name, address in self._inputs.items() if id(self._namespace[name]) != address]
        self._namespace.update(self._own)
        for set_back in self._setters:
            set_back()
        sentences = [f"The stopped cell goes on with its own {listed(own)}, which another cell had set."] if own else []
        return sentences + ([f"The stopped cell goes on with the new {listed(new)}."] if new else [])

    def _modes_and_buffers(self) -> Iterator[Callable[[], object]]:
        yield partial(torch.set_grad_enabled, torch.is_grad_enabled())
        for module in {id(each): each for model in self.models for each in nn.Module.modules(model.module)}.values():
            yield partial(setattr, module, "training", module.training)
            for name, buffer in nn.Module.named_buffers(module, recurse=False):
                if type(buffer) is Tensor and buffer.numel() <= _MAX_COPIED and not buffer.is_inference():
                    yield partial(_set_buffer, module, name, buffer.detach().to("cpu", copy=True))


def _set_buffer(module: nn.Module, name: str, values: Tensor) -> None:
    """Copies values into a buffer, unless it has another shape by now, as a cache may."""
    if peek.shape(buffer := peek.attribute(module, name)) == list(values.shape):
        buffer.data.copy_(values)


def _plain_attributes(owner: object) -> Callable[[], None]:
    """Returns what gives an object's numbers, flags and lists their present values again."""
    own = peek.attributes(owner)
    plain = {name: value for name, value in own.items() if type(value) in (bool, int, float, list, type(None))}
    lists = [(value, value.copy()) for value in plain.values() if type(value) is list]

    def put_back() -> None:
        own.update(plain)
        for value, items in lists:
            value[:] = items

    return put_back


def _value_at(path: str, scope: Mapping[str, object]) -> object:
    return peek.evaluate(ast.parse(path, mode="eval").body, scope)


def _mark(tensor: Tensor | None) -> object:
    """Returns what differs once a tensor is replaced, converted, frozen or written to. It does not wait for the GPU."""
    if tensor is None or tensor.is_inference():
        return id(tensor)
    return id(tensor), tensor.dtype, tensor.device, tensor.requires_grad, torch_internals.version_of(tensor)
