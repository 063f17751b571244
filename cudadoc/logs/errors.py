"""Lists the kinds of CUDA error that reach Python, with their texts and what each one shows."""

from dataclasses import dataclass

from .explanation import Status


@dataclass(frozen=True)
class CudaErrorKind:
    status: Status
    phrases: tuple[str, ...]
    headline: str
    meaning: str
    next_step: str | None = None  # for a log that names no kernel


ASSERT = CudaErrorKind(
    "assert",
    # The hint about TORCH_USE_CUDA_DSA says "device-side assertions" after any error, so the whole phrase is needed.
    ("cudaErrorAssert: device-side assert triggered", "device-side assert triggered", "CUDA_ERROR_ASSERT"),
    "A GPU kernel failed an assertion",
    "The kernel's own message is missing: it goes to the process's standard error, which a notebook may not show.",
)
MEMORY = CudaErrorKind(
    "memory",
    (
        "illegal memory access was encountered",
        "misaligned address",
        "CUDA_ERROR_ILLEGAL_ADDRESS",
        "Memory access fault by GPU",
        "HSA_STATUS_ERROR_MEMORY",
    ),
    "A GPU kernel used an invalid memory address",
    "This is not an assert. A bad index in a kernel that does not check it ends this way, and so does a faulty kernel.",
    "To name the kernel, run `PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer python SCRIPT`.",
)
ROCM = CudaErrorKind(
    "fault",
    ("HIP error: unspecified launch failure", "HSA_STATUS_ERROR_EXCEPTION"),
    "A GPU kernel was aborted on ROCm",
    "ROCm builds report a failed assertion this way and by default print no text for it. Other faults look the same.",
)
LAUNCH = CudaErrorKind(
    "fault",
    ("unspecified launch failure", "illegal instruction was encountered", "CUDA_ERROR_LAUNCH_FAILED"),
    "A GPU kernel crashed",
    "This is not an assert. An invalid memory access, a faulty kernel, the driver or the hardware can each cause it.",
)
TIMEOUT = CudaErrorKind(
    "timeout",
    ("launch timed out and was terminated",),
    "A GPU kernel ran for too long and was stopped",
    "This is not an assert. A GPU that also drives a display limits how long one kernel may run.",
    "Use smaller inputs, or a GPU that drives no display.",
)
_SHARED_STATUSES = ("NOT_INITIALIZED", "EXECUTION_FAILED", "INTERNAL_ERROR")
LIBRARY = CudaErrorKind(
    "library",
    (
        *(f"{library}_STATUS_{name}" for library in ("CUBLAS", "CUDNN") for name in _SHARED_STATUSES),
        "CUBLAS_STATUS_ALLOC_FAILED",
        "CUDNN_STATUS_MAPPING_ERROR",
        "cublas runtime error",
    ),
    "A cuBLAS or cuDNN call failed",
    "An earlier device-side assert can surface this way, and so can a full GPU or a broken installation.",
    "Call torch.cuda.synchronize() after the error: if a kernel failed earlier, that raises the true error.",
)
STOPPED = CudaErrorKind(
    "stopped",
    ("cudadoc stopped the call",),
    "cudadoc stopped a call before it could kill the GPU",
    "No kernel failed. The error names the bad value, and the traceback ends at the call that got it.",
    "Fix that value and run the cell again. The kernel needs no restart.",
)
OTHER = CudaErrorKind(
    "other",
    (),
    "This CUDA error is not a device-side assert",
    "The log shows no failed kernel, so it gives no reason to suspect an index or a label.",
    "Follow the error's own message.",
)

# The most telling first: once a kernel has asserted, any of the others may follow from it.
KINDS = (ASSERT, MEMORY, ROCM, LAUNCH, TIMEOUT, LIBRARY, STOPPED, OTHER)
SURVIVABLE = (STOPPED, OTHER)
BY_PHRASE = {phrase: kind for kind in KINDS for phrase in kind.phrases}
