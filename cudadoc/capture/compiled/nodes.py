"""What a node of Dynamo's graph does: whether it can be run early, and which memory it may write."""

import re
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...support import torch_internals
from ..batching import unwrapped

# These never change a value, so they are exact for floats too.
_VIEWS = """
    chunk clone contiguous cpu cuda detach expand flatten flip getitem movedim narrow permute repeat reshape roll
    select split squeeze t to transpose unbind unflatten unsqueeze view expand_as reshape_as view_as mT numpy_T"""
# These turn floats into the same integers whoever computes them. Arithmetic on floats does not: compilers fuse it.
_FROM_FLOATS = "argmax argmin bool byte eq ge gt int le long lt ne short type type_as"
_ON_INTEGERS = """
    abs add all amax amin and any arange as_tensor bitwise_and bitwise_not bitwise_or bitwise_xor cat clamp clamp_max
    clamp_min clip concat cumsum diff div fill floor_divide floordiv fmod full full_like gather index_select invert
    logical_and logical_not logical_or lshift masked_fill max maximum min minimum mod mul neg new_full new_ones
    new_zeros ones ones_like or pad remainder rshift rsub stack sub sum tensor tile tril triu where xor zero zeros
    zeros_like copy setitem"""
VIEWS, FROM_FLOATS = frozenset(_VIEWS.split()), frozenset(_FROM_FLOATS.split())
EXACT = VIEWS | FROM_FLOATS | frozenset(_ON_INTEGERS.split())

# The position of an argument whose values are not read.
SHAPE_ONLY = {
    **dict.fromkeys(["size", "numel", "dim", "stride", "full_like", "ones_like", "zeros_like"], 0),
    **dict.fromkeys(["new_full", "new_ones", "new_zeros"], 0),
    **dict.fromkeys(["expand_as", "reshape_as", "view_as", "type_as", "to"], 1),
}
_RESHAPING = "as_strided resize resize_as set squeeze swapaxes swapdims t transpose unsqueeze"
_MODULES = "torch torch.functional torch.nn.functional torch._C._nn torch._C._special torch._ops.aten _operator"
_ASSIGNING = "iadd isub imul itruediv ifloordiv imod ipow iand ior ixor ilshift irshift"
_RESHAPES_IN_PLACE, _TORCH_MODULES, _AUGMENTED = _RESHAPING.split(), _MODULES.split(), _ASSIGNING.split()
# `x.data`, and what torch.func.grad and vjp put around arguments and results. Each returns its first argument's values.
_ALIASES = ("_get_data_attr", "_wrap_for_grad", "_unwrap_for_grad", "_set_tensor_requires_grad")
_STREAM_CALLS = re.compile("stream|wait|synchronize", re.IGNORECASE)
_UPDATE_STATISTICS = ("batch_norm", "instance_norm")


def spelling(node: Node) -> str:
    """Returns the name of the node's method or torch function. It is empty for all else, such as a custom operator."""
    target: Any = node.target
    if node.op == "call_method":
        return str(target)
    if node.op == "call_function" and getattr(target, "__module__", None) in _TORCH_MODULES:
        return str(getattr(target, "__name__", "")).partition(".")[0]  # less an operator's overload
    return ""


def name_of(node: Node) -> str:
    """Returns one name for each way to write an operation: `add` for x + y, x += y, x.add_(y) and torch.add(x, y)."""
    name = spelling(node).strip("_")
    return name[1:] if name in _AUGMENTED else name


def is_alias(node: Node) -> bool:
    return getattr(node.target, "__name__", None) in _ALIASES


def is_in_place(node: Node) -> bool:
    name = spelling(node)
    if name.strip("_") in _AUGMENTED or name.strip("_") == "setitem":
        return True
    return name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_")


def reshapes_in_place(node: Node) -> bool:
    return is_in_place(node) and name_of(node) in _RESHAPES_IN_PLACE


def waits_for_a_stream(node: Node) -> bool:
    """Says whether the node waits for another stream, which may be writing any input until then."""
    return node.op.startswith("call") and bool(_STREAM_CALLS.search(str(node.target)))


def example(argument: object) -> Any:
    """Returns what Dynamo knows of an argument: for a tensor, one without values or the wrappers of `grad`."""
    value = argument.meta.get("example_value") if isinstance(argument, Node) else argument
    while isinstance(value, Tensor) and torch_internals.functorch.is_gradtrackingtensor(value):
        value = torch_internals.functorch.get_unwrapped(value)
    return value


def tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for each in value for tensor in tensors_in(example(each))]
    return [value] if isinstance(value, Tensor) else []


def is_plain(tensor: Any) -> bool:
    """Says whether an example is a tensor that is not sparse, nested, batched by vmap or a subclass."""
    is_fake = isinstance(tensor, Tensor) and type(tensor).__name__ == "FakeTensor"
    return is_fake and tensor.layout == torch.strided and not tensor.is_nested


def storages(argument: object) -> set[int]:
    """Returns the identities of an argument's storages. Views share one, among Dynamo's examples too."""
    tensors = (unwrapped(tensor)[0] for tensor in tensors_in(example(argument)))
    return {torch_internals.storage_identity(tensor.untyped_storage()) for tensor in tensors if is_plain(tensor)}


def written_by(node: Node) -> set[int]:
    """Returns the storages that the node may write. An unknown function may write all that it is given."""
    if not node.op.startswith("call"):
        return set()
    given, name = storages(node.all_input_nodes), name_of(node)
    if is_in_place(node) and node.args and not spelling(node).startswith(("_foreach", "_fused", "_amp")):
        return given if reshapes_in_place(node) else storages(node.args[0])
    if node.target is getattr or is_alias(node):
        return set()
    if not name or is_in_place(node) or node.kwargs.get("out") is not None or name.endswith(_UPDATE_STATISTICS):
        return given
    # As F.relu(x, True) does, a function that writes its argument returns it.
    return given & storages(node) if node.op == "call_function" and _takes_inplace(node.target) else set()


def _takes_inplace(function: object) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and "inplace" in code.co_varnames


def is_exact(node: Node) -> bool:
    """Says whether running the node eagerly gives just what the compiled graph will compute, with no other effect."""
    name, results = name_of(node), tensors_in(example(node.args[0] if is_in_place(node) and node.args else node))
    if node.target is getattr:
        return node.args[1] in ("T", "mT")
    if is_alias(node):
        return is_plain(example(node))
    if name not in EXACT or not results or not all(map(is_plain, results)) or node.kwargs.get("out") is not None:
        return False
    operands = tensors_in(values_read(node))
    if any(each.is_cuda for each in operands) and not results[0].is_cuda:  # such a copy waits, or lands late
        return False
    if name in VIEWS and all(each.dtype == operands[0].dtype for each in results):
        return True
    if any(each.is_floating_point() or each.is_complex() for each in results):
        return False
    return name in FROM_FLOATS or name == "to" or not any(each.is_floating_point() for each in operands)


def values_read(node: Node) -> list[Node]:
    """Returns the node's inputs, less one that gives only its shape."""
    unread = 0 if node.target is getattr and node.args[1] == "shape" else SHAPE_ONLY.get(name_of(node))
    found: list[Node] = []
    torch.fx.map_arg(([each for at, each in enumerate(node.args) if at != unread], node.kwargs), found.append)
    return found
