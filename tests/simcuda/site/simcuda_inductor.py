"""Stands in for Inductor on graphs that use the GPU.

Like Inductor, it takes lookups and losses apart into loads and stores by index. Those bypass PyTorch's dispatcher,
check their own bounds, and fail with the text of a generated Triton kernel. A load is fused into the views and
pointwise operators that follow it, so a bad index fails only once another operator, or the caller, reads its element.
"""

import ctypes
import functools
from operator import getitem

import torch
from functorch.compile import make_boxed_func
from torch._decomp import get_decompositions
from torch._dynamo.backends.common import aot_autograd

aten = torch.ops.aten
DEVICE_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
ASSERT = 710
BLOCK = 128
LOOKUPS_WRAP = torch.__version__ < "2.13"  # unlike eager, `embedding` and `gather` then count negatives from the end
TAKEN_APART = [
    *(aten.index_select, aten.index_add, aten.index_copy, aten.index_fill, aten.take),
    *(aten.embedding_dense_backward, aten._unsafe_masked_index, aten._unsafe_masked_index_put_accumulate),
    *(aten.glu, aten.mse_loss, aten.narrow_copy),
    *(aten.binary_cross_entropy, aten.binary_cross_entropy_backward),
    *(aten.nll_loss_forward, aten.nll_loss_backward, aten.nll_loss2d_forward, aten.nll_loss2d_backward),
]
UNROLLED = 8  # a shorter reduction is written out as pointwise
LOADS = {aten.embedding, aten.gather, aten.index}
COPIES = {aten.cat, aten.constant_pad_nd, aten.flip, aten.repeat, aten.roll, aten.stack, aten._unsafe_view}
POINTWISE = {
    aten.clone,
    aten.copy,
    aten.gelu,
    aten.masked_fill,
    aten.native_dropout,
    aten._to_copy,
}  # some torch does not tag each
FILLED = {aten.full, aten.zeros, aten.ones, aten.full_like, aten.zeros_like, aten.ones_like, aten.fill, aten.zero}
FILLED |= {aten.new_full, aten.new_zeros, aten.new_ones, aten.scalar_tensor}


def uses_gpu(graph):
    values = (node.meta.get("example_value") for node in graph.graph.nodes)
    return any(isinstance(value, torch.Tensor) and value.is_cuda for value in values)


def compile_graph(graph, inputs):
    def generate(module, _):
        return make_boxed_func(lambda *arguments: Kernels(module).run(*arguments))

    return aot_autograd(fw_compiler=generate, decompositions=get_decompositions(TAKEN_APART))(graph, inputs)


class Kernels(torch.fx.Interpreter):
    def __init__(self, module):
        super().__init__(module)
        self.extra_traceback = False
        self.unread = {}  # a node -> which of its elements a bad index would load, and the assertion's text

    def run_node(self, node):
        kernel = KERNELS.get(packet(node))
        if kernel is None or not self.env[node.args[0]].is_cuda:
            result = super().run_node(node)
            self.pass_on(node, result)
            return result
        if packet(node) not in LOADS:
            self.pass_on(node, None)
        arguments, options = self.fetch_args_kwargs_from_env(node)
        if is_comparison(node, *arguments):
            table, dim, index, value = arguments
            return table.masked_fill(torch.ones_like(table, dtype=torch.int64).cumsum(dim) - 1 == index, value)
        # The text gives a static size as a number, and a dynamic one by its name in the kernel.
        bounds = [size if isinstance(size, int) else "ks0" for size in node.args[0].meta["val"].shape]
        run = functools.partial(kernel, functools.partial(self.in_bounds, node, bounds), node.target)
        if packet(node) in LOADS and node.args[0] in self.unread:
            mask, text = self.unread[node.args[0]]
            self.add_unread(node, run(mask, *arguments[1:], **options), text)
        return run(*arguments, **options)

    def add_unread(self, node, mask, text):
        self.unread[node] = mask | self.unread.get(node, [False])[0], text

    def in_bounds(self, node, bounds, index, dim, wraps, spread=None):
        """Returns indices that the CPU's kernel will accept. A bad one fails the GPU at once, unless it is a load's.

        For a load, `spread` takes a mask of the index to one of the result.
        """
        for each in node.all_input_nodes:
            if spread and each in self.unread and self.env[each] is index:
                self.add_unread(node, spread(self.unread[each][0]), self.unread[each][1])
        index, size = index.cuda(), self.env[node.args[0]].shape[dim]
        allowed = index.clamp(-size if wraps else 0, size - 1)
        bad, text = allowed != index, f"index out of bounds: 0 <= tmp4 < {bounds[dim]}"
        if spread is None:
            fail(count(bad), text)
        elif count(bad):
            self.add_unread(node, spread(bad), text)
        return allowed % size

    def pass_on(self, node, result):
        """Follows the bad elements among the node's inputs into its result, or else fails the GPU on them."""
        given = [self.unread[each] for each in node.all_input_nodes if each in self.unread]
        if not given:
            return
        if node.target is getitem or getattr(node.target, "is_view", False) or packet(node) in COPIES:
            arguments, options = torch.fx.map_arg((node.args, node.kwargs), self.mask_of)
            move = aten.reshape if packet(node) in (aten.view, aten._unsafe_view) else node.target
            arguments = arguments[:2] if packet(node) is aten.constant_pad_nd else arguments
            self.unread[node] = move(*arguments, **options), given[0][1]
        elif packet(node) in (aten.sum, aten.mean, aten.amax) and given[0][0].numel() < UNROLLED * result.numel():
            self.unread[node] = node.target(given[0][0].float(), *node.args[1:]) > 0, given[0][1]
        elif is_pointwise(node):
            first = result[0] if isinstance(result, tuple) else result
            masks = [mask.to(first.device) for mask, _ in given]
            mask = functools.reduce(torch.logical_or, masks, torch.zeros_like(first, dtype=torch.bool))
            self.unread[node] = mask if first is result else [mask] * len(result), given[0][1]
        elif node.op == "output":  # a view is returned with all of its base
            for each in node.all_input_nodes:
                while each in self.unread and (each.target is getitem or getattr(each.target, "is_view", False)):
                    each = each.args[0]
                if each in self.unread:
                    fail(count(self.unread[each][0]), self.unread[each][1])
        elif packet(node) is not aten.sym_size:
            for mask, text in given:
                fail(count(mask), text)

    def mask_of(self, node):
        if node in self.unread:
            return self.unread[node][0]
        value = self.env[node]
        return torch.zeros_like(value, dtype=torch.bool) if isinstance(value, torch.Tensor) else value


def packet(node):
    return getattr(node.target, "overloadpacket", None)


def is_pointwise(node):
    return packet(node) in POINTWISE or torch.Tag.pointwise in getattr(node.target, "tags", ())


def is_uniform(node):
    """Whether Inductor would fold it into one number."""
    inputs = [each for each in node.all_input_nodes if isinstance(each.meta.get("val"), torch.Tensor)]
    if packet(node) in FILLED:
        return not {*node.args[1:]} & {*inputs} if packet(node) is aten.fill else True
    if packet(node) is aten.lift_fresh_copy:
        return node.meta["val"].dim() == 0
    return (is_pointwise(node) or getattr(node.target, "is_view", False)) and all(map(is_uniform, inputs))


def is_comparison(node, table, dim=None, index=None, *_):
    """One number for each row of a constant, as in the backward of a loss. Inductor compares, and checks nothing."""
    if node.target is not aten.scatter.value or not table.dim():
        return False
    return index.shape == table.narrow(dim, 0, 1).shape and is_uniform(node.args[0])


def embedding(in_bounds, operator, table, index, *_):
    index = in_bounds(index, 0, LOOKUPS_WRAP, lambda bad: bad[..., None].expand(*bad.shape, table.shape[1]))
    return aten.index.Tensor.redispatch(DEVICE_KERNEL, table, [index])


def along_one_dimension(in_bounds, operator, table, dim, index, *rest, **options):
    if table.dim():
        loads = operator is aten.gather.default
        index = in_bounds(index, dim, LOOKUPS_WRAP and loads, torch.clone if loads else None)
    return operator.redispatch(DEVICE_KERNEL, table, dim, index, *rest, **options)


def subscript(in_bounds, operator, table, indices, *stored):
    if any(index is not None and index.dtype == torch.bool for index in indices):  # Inductor leaves masks to ATen
        return operator(table, indices, *stored)

    def spread(dim, bad):
        shape = [2 if at == dim else size for at, size in enumerate(table.shape)]
        second = torch.ones(shape, device=bad.device).cumsum(dim) == 2
        zeros = [None if index is None else torch.zeros_like(index, device=bad.device) for index in indices]
        return aten.index.Tensor.redispatch(DEVICE_KERNEL, second, [*zeros[:dim], bad.long(), *zeros[dim + 1 :]])

    def checked(dim, index):
        if "unsafe" in operator.name():
            return index.cuda().clamp(-table.shape[dim], table.shape[dim] - 1)
        return in_bounds(index, dim, True, None if stored else functools.partial(spread, dim))

    allowed = [None if index is None else checked(dim, index) for dim, index in enumerate(indices)]
    if stored:
        return aten._index_put_impl_.default.redispatch(DEVICE_KERNEL, table.clone(), allowed, *stored)
    return aten.index.Tensor.redispatch(DEVICE_KERNEL, table, allowed)


def assertion(in_bounds, operator, condition, message=""):
    fail(count(condition == 0), message)


KERNELS = {
    aten.embedding: embedding,
    aten._assert_async: assertion,
    **dict.fromkeys([aten.gather, aten.scatter, aten.scatter_add, aten.scatter_reduce], along_one_dimension),
    **dict.fromkeys([aten.index, aten._unsafe_index, aten.index_put, aten._unsafe_index_put], subscript),
}


def count(mask):
    """Reads the simulated device's memory directly, since `item` would count as a wait."""
    total = mask.sum()
    return ctypes.c_int64.from_address(total.data_ptr()).value


def fail(threads, condition):
    lines = [
        f"/tmp/torchinductor_user/si/csimulated.py:30: unknown: block: [{thread // BLOCK},0,0], "
        f"thread: [{thread % BLOCK},0,0] Assertion `{condition}` failed.\n"
        for thread in range(min(threads, 4096))
    ]
    if lines:
        ctypes.CDLL(None).simcuda_fail(ASSERT, "".join(lines).encode())
