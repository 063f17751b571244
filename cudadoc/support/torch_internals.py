"""The private names of torch that cudadoc uses. The files that patch torch have a few more of their own.

Those are in `rerun/worker/cpu_cuda`, `capture/compiled` and `explain/samples/tracking.py`. Here, each is bound once, so
it costs nothing to call. Where torch lacks one, importing still works: the name raises `Unsupported` when it is used,
and only the feature that used it is lost.

A name is in every torch from 2.6 on, unless its entry says otherwise. Each group links to its upstream source.
"""

import contextlib
import operator
import os
import pkgutil
from collections.abc import Callable
from typing import Any, NoReturn

import torch


class Unsupported(Exception):
    """This torch lacks a private name."""


NAMES: dict[str, bool] = {}  # by path: whether it is lacking, although this version and build should have it


class _Lacking:
    """Stands in for a name that torch lacks. It raises when used, and is false, so that a caller can test for it."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __bool__(self) -> bool:
        return False

    def __mro_entries__(self, bases: object) -> tuple[type]:
        """Lets a module that subclasses it be imported."""
        return (object,)

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise Unsupported(f"torch {torch.__version__} has no {self._path}")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__") and name != "__code__":
            raise AttributeError(name)
        self()


def _find(path: str, since: str = "2.6", cuda_builds_only: bool = False) -> Any:
    """Returns the object at `path`, which is "module:attribute", or a stand-in if this torch lacks it."""
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        found = _Lacking(path.replace(":", "."))
    is_expected = torch.__version__ >= since and (torch.backends.cuda.is_built() or not cuda_builds_only)
    NAMES[path] = is_expected and type(found) is _Lacking
    return found


def lacking() -> list[str]:
    """Returns the names that this version and build of torch should have, and does not."""
    return [path.replace(":", ".") for path, is_lacking in NAMES.items() if is_lacking]


# Without the first two, the user's tensor subclasses and modes see cudadoc's own calls.
# https://github.com/pytorch/pytorch/blob/main/torch/csrc/autograd/init.cpp
DisableTorchFunction = _find("torch._C:DisableTorchFunction") or contextlib.nullcontext
DisableTorchDispatch = _find("torch._C:_DisableTorchDispatch") or contextlib.nullcontext
EnableTorchFunction = _find("torch._C:_EnableTorchFunction") or contextlib.nullcontext
autograd_sequence_number = _find("torch.autograd:_get_sequence_nr")

# https://github.com/pytorch/pytorch/blob/main/torch/csrc/Module.cpp
no_torch_dispatch = _find("torch._C:_disabled_torch_dispatch_impl")
has_storage = _find("torch._C:_has_storage")
storage_use_count = _find("torch._C:_storage_Use_Count")
storage_at_address = _find("torch._C:_construct_storage_from_data_pointer")
default_device_type = _find("torch._C:_get_default_device")
current_autograd_node = _find("torch._C:_current_autograd_node")

# https://github.com/pytorch/pytorch/blob/main/torch/csrc/utils/python_dispatch.cpp
DispatchKey = _find("torch._C:DispatchKey")
DispatchKeySet = _find("torch._C:DispatchKeySet")
dispatch_keys_of = _find("torch._C:_dispatch_keys")
dispatch_keys_after = _find("torch._C:_dispatch_keyset_full_after")
is_dispatch_key_included = _find("torch._C:_dispatch_tls_is_dispatch_key_included")
has_kernel = _find("torch._C:_dispatch_has_kernel")
has_kernel_for_key = _find("torch._C:_dispatch_has_kernel_for_dispatch_key")

# https://github.com/pytorch/pytorch/blob/main/torch/_ops.py
OpOverload = _find("torch._ops:OpOverload")
schema_of = operator.attrgetter("_schema")
redispatcher_of = operator.attrgetter("_handle.redispatch_boxed")
kernel_caller_of = operator.attrgetter("_op_dk")  # it takes a dispatch key, then the operator's arguments

# https://github.com/pytorch/pytorch/blob/main/torch/csrc/functorch/init.cpp
functorch = _find("torch._C:_functorch")
# https://github.com/pytorch/pytorch/blob/main/torch/csrc/autograd/python_torch_functions_manual.cpp
is_functional_tensor = _find("torch:_is_functional_tensor")
# https://github.com/pytorch/pytorch/blob/main/torch/csrc/dynamo/eval_frame.c
dynamo_frames = _find("torch._C:_dynamo.eval_frame")
frame_action = _find("torch._C:_dynamo.eval_frame._FrameAction", since="2.7")
frame_strategy = _find("torch._C:_dynamo.eval_frame._FrameExecStrategy", since="2.7")
# https://github.com/pytorch/pytorch/blob/main/torch/_dynamo/eval_frame.py
COMPILED_WRAPPER_FILE = os.path.join("_dynamo", "eval_frame.py")
COMPILED_FUNCTION, COMPILED_MODULE = "_torchdynamo_orig_callable", "_orig_mod"  # the attributes with the originals
# https://github.com/pytorch/pytorch/blob/main/torch/nn/modules/module.py
COMPILED_CALL = "_compiled_call_impl"
RUN_A_MODEL = ("_call_impl", "compile_wrapper")  # the functions that run a forward pass, or a compiled function
# https://github.com/pytorch/pytorch/blob/main/torch/utils/_contextlib.py
CONTEXT_DECORATOR_FILE = os.path.join("utils", "_contextlib.py")  # the names of its wrappers differ between versions
# https://github.com/pytorch/pytorch/blob/main/torch/fx/graph_module.py
node_numbers_by_line = operator.attrgetter("_lineno_map")
# https://github.com/pytorch/pytorch/blob/main/torch/distributed/distributed_c10d.py
SETS_PROCESS_GROUP = "_update_default_pg"
# https://github.com/pytorch/pytorch/blob/main/torch/csrc/autograd/python_cpp_function.cpp
sequence_number_of = operator.methodcaller("_sequence_nr")
# https://github.com/pytorch/pytorch/blob/main/torch/distributions/distribution.py
VALIDATES_ARGUMENTS = "_validate_args"
# https://github.com/pytorch/pytorch/blob/main/torch/__init__.py
default_device_context = _find("torch:_GLOBAL_DEVICE_CONTEXT")
# https://github.com/pytorch/pytorch/blob/main/torch/autograd/graph.py
run_backward = _find("torch.autograd.graph:_engine_run_backward")
RUNS_BACKWARD = "_engine_run_backward"  # its name in torch.autograd, by which `backward` and `grad` call it
# https://github.com/pytorch/pytorch/blob/main/torch/utils/_python_dispatch.py
TorchDispatchMode = _find("torch.utils._python_dispatch:TorchDispatchMode")

# https://github.com/pytorch/pytorch/blob/main/torch/csrc/Storage.cpp
storage_identity = operator.attrgetter("_cdata")
# https://github.com/pytorch/pytorch/blob/main/torch/csrc/StorageSharing.cpp
storage_from_weak = _find("torch:UntypedStorage._new_with_weak_ptr")
# https://github.com/pytorch/pytorch/blob/main/torch/csrc/autograd/python_variable.cpp
make_subclass = _find("torch:Tensor._make_subclass")
version_of = operator.attrgetter("_version")
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
hooks_of = operator.attrgetter(*TENSOR_HOOKS)
# https://github.com/pytorch/pytorch/blob/main/aten/src/ATen/native/native_functions.yaml
negated_view = _find("torch:_neg_view")
pin_memory = _find("torch:ops.aten._pin_memory.default")
sparse_indices, sparse_values = _find("torch:Tensor._indices"), _find("torch:Tensor._values")
# https://github.com/pytorch/pytorch/blob/main/torch/optim/optimizer.py
STEP_HOOKS = "_optimizer_step_pre_hooks"
enable_step_hooks = _find("torch.optim:Optimizer._patch_step_function")

# https://github.com/pytorch/pytorch/blob/main/torch/csrc/cuda/Module.cpp
has_cuda_context = _find("torch._C:_cuda_hasPrimaryContext", cuda_builds_only=True)
current_raw_stream = _find("torch._C:_cuda_getCurrentRawStream", cuda_builds_only=True)
sync_debug_mode = _find("torch._C:_cuda_get_sync_debug_mode", cuda_builds_only=True)
set_sync_debug_mode = _find("torch._C:_cuda_set_sync_debug_mode", cuda_builds_only=True)
current_device = _find("torch._C:_cuda_getDevice", cuda_builds_only=True)
# https://github.com/pytorch/pytorch/blob/main/torch/cuda/__init__.py
when_cuda_starts = _find("torch.cuda:_lazy_call")
# https://github.com/pytorch/pytorch/blob/main/torch/csrc/DeviceAccelerator.cpp
allocator_settings = _find("torch._C:_accelerator_getAllocatorSettings", since="2.14")
set_allocator_settings = _find("torch._C:_accelerator_setAllocatorSettings", since="2.14")

# https://github.com/pytorch/pytorch/blob/main/torch/utils/data/dataloader.py
DataLoaderIterator = _find("torch.utils.data.dataloader:_BaseDataLoaderIter")
loader_parts_of = operator.attrgetter("_dataset", "_collate_fn", "_auto_collation", "_index_sampler", "_num_workers")
worker_tasks_of = operator.attrgetter("_send_idx", "_task_info")
workers_of = operator.attrgetter("_workers", "_workers_status")  # the processes, and whether each has work to do
new_iterator = operator.methodcaller("_get_iterator")
PERSISTENT_ITERATOR = "_iterator"
batches_yielded_by = operator.attrgetter("_num_yielded")


def keep_workers(iterator: Any) -> Callable[[], object]:
    """Makes a loader's iterator ignore a request to end its workers. Returns what undoes this very call."""
    vars(iterator)["_shutdown_workers"] = ignore = lambda: None
    return lambda: vars(iterator).get("_shutdown_workers") is ignore and vars(iterator).pop("_shutdown_workers")
