"""CUDA's autocast and half-precision products, on the CPU.

The CPU's own autocast has other lists, and its half-precision products can be a hundred times slower. A GPU adds up in
float32 and rounds the result, so that is done here: what overflows there overflows here.
"""

import re
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....snapshot.loading import is_stand_in, zeros

_HALVES = (torch.float16, torch.bfloat16)
_PRODUCTS = """addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_transpose1d conv_transpose2d
conv_transpose3d einsum gru gru_cell linalg_multi_dot linalg_vecdot linear lstm lstm_cell matmul mm
multi_head_attention_forward mv prelu rmatmul rnn_relu rnn_relu_cell rnn_tanh rnn_tanh_cell
scaled_dot_product_attention"""
_WIDE = """acos asin binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss cosine_similarity cross_entropy
cumprod cumsum dist erfinv exp expm1 group_norm hinge_embedding_loss huber_loss interpolate kl_div l1_loss layer_norm
log log10 log1p log2 log_softmax logsumexp margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss
nll_loss norm normalize pdist poisson_nll_loss pow prod rdiv reciprocal renorm rpow rsqrt sinh smooth_l1_loss
soft_margin_loss softmax softmin softplus sum tan triplet_margin_loss"""
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot grid_sample index_put scatter_add tensordot vdot"
_NO_KERNEL = re.compile(r"not implemented for '\w+'|Unsupported dtype Half")
_MAX_WIDENED = 2**26  # elements; a larger weight is multiplied slowly rather than copied

rounding = threading.local()  # its `product` is the name of the product whose result the running operator rounds


def product(name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Multiplies in float32, and rounds the result to the narrow type that the GPU would have used."""
    tensors = _floats(args, kwargs)
    if not tensors or "out" in kwargs:
        return function(*args, **kwargs)
    if torch.is_autocast_enabled("cuda"):
        dtype = torch.get_autocast_dtype("cuda")
        args, kwargs = _cast((args, kwargs), dtype)
    elif (dtype := tensors[0].dtype) not in _HALVES or any(tensor.dtype != dtype for tensor in tensors):
        return function(*args, **kwargs)
    if any(tensor.numel() > _MAX_WIDENED and not is_stand_in(tensor) for tensor in tensors):
        return function(*args, **kwargs)
    args, kwargs = _cast((args, kwargs), torch.float32)
    result = function(*args, **kwargs)
    rounding.product = name
    try:
        return _cast(result, dtype)
    finally:
        rounding.product = None


def wide(_: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if torch.is_autocast_enabled("cuda") and "out" not in kwargs:
        args, kwargs = _cast((args, kwargs), torch.float32)
    return function(*args, **kwargs)


def widest(name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    mixed = len({tensor.dtype for tensor in _floats(args, kwargs)}) > 1
    return wide(name, function, *args, **kwargs) if mixed else function(*args, **kwargs)


def without_cpu_kernel(error: RuntimeError, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs again in a wider type what only the GPU can do in this one, or else raises `error`."""
    name, first = getattr(function, "__name__", ""), args[0] if args else None
    if isinstance(first, Tensor) and _NO_KERNEL.search(str(error)) and not name.endswith("_") and "out" not in kwargs:
        if first.dtype in _HALVES:
            args, kwargs = _cast((args, kwargs), torch.float32)
            return _cast(function(*args, **kwargs), first.dtype)
        if name == "histc":  # of class numbers, as in the usual code for IoU
            return function(first.double(), *args[1:], **kwargs).to(first.dtype)
    raise error


POLICIES: dict[str, Callable[..., Any]] = {
    name: policy for policy, names in ((product, _PRODUCTS), (wide, _WIDE), (widest, _WIDEST)) for name in names.split()
}


def _floats(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    flat = [part for each in (*args, *kwargs.values()) for part in (each if type(each) in (list, tuple) else (each,))]
    return [each for each in flat if isinstance(each, Tensor) and each.is_floating_point()]


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_cast(each, dtype) for each in value)
    if type(value) is dict:
        return {name: _cast(each, dtype) for name, each in value.items()}
    if not isinstance(value, Tensor) or value.dtype not in (*_HALVES, torch.float32) or value.dtype == dtype:
        return value
    if is_stand_in(value) and not value.requires_grad:  # a cast of it would take real memory
        storage = zeros(value.numel() * dtype.itemsize)
        return torch.empty(0, dtype=dtype).set_(storage).view(value.shape)
    return value.to(dtype)
