"""Lists the assertions that a PyTorch program can reach, with the operators behind each, and looks one up.

The first match counts. Line numbers and folders move between releases, so neither is used.
"""

import functools
import re

from ..report.usual_causes import usual_causes


class KnownAssertion:
    """One assertion. `ops` and `files` are given as words: the likeliest operator first, and no file's extension."""

    def __init__(
        self, ops: str, condition: str, advice: str, *texts: str, files: str = "", kernels: str = "", common: str = ""
    ) -> None:
        self.ops, self.files = ops.split(), files.split()
        self.condition, self.advice = condition, advice  # what went wrong, as a clause, and what to look at
        self.texts = texts  # parts of the asserted text, in any release
        self.kernels = kernels  # a pattern for the kernel's name
        self.common = common  # a pattern for texts that count only in its file or kernel, without their spaces

    def is_in(self, file: str | None) -> bool:
        return file is not None and file.partition(".")[0] in self.files


_OUTSIDE = "an index is negative, or not below the size of the indexed dimension"
_OUTSIDE_WRAPPING = "an index is outside -n to n - 1, where n is the size of the indexed dimension"
_COMPARE = "Compare the index's min() and max() with the size of the dimension that it indexes."
_IDS = f"Compare the ids' min() and max() with the table's rows. {usual_causes('token', 'position', 'category')}"
_INDEXING = f"{_COMPARE} {usual_causes('index', 'position', 'timestep')}"
_SCATTER = _COMPARE + " Negative indices, such as the ignored label -100, do not count from the end here."
_PROBABILITIES = f"Check the logits with isfinite(). {usual_causes('sampling_weight')}"
_CTC_LABELS = f"Check that every label is from 0 to the number of classes - 1. {usual_causes('ctc_target')}"
_MULTILABEL_TARGETS = "Check that every target is below the number of classes."

COMPILED = KnownAssertion(
    "index embedding gather scatter index_put index_select cross_entropy",
    "an index is out of bounds in code that torch.compile generated",
    "Run once with TORCH_COMPILE_DISABLE=1: the ordinary kernels tell the operators apart.",
    "index out of bounds: ",
    kernels="^triton_",
)

# fmt: off
CHECKS = (
    # Losses
    KnownAssertion(
        "cross_entropy nll_loss",
        "a class label is negative, or not below the number of classes, and is not ignore_index",
        f"Compare the target's min() and max() with the model's outputs. {usual_causes('label', 'box_label')}",
        "t < n_classes",
        files="Loss NLLLoss2d ClassNLLCriterion SpatialClassNLLCriterion", kernels="nll_loss|ClassNLLCriterion",
    ),
    KnownAssertion(
        "binary_cross_entropy", "a prediction is outside 0 to 1, or is NaN",
        f"Check the input's min() and max(). {usual_causes('prediction')}",
        "input_val >= zero", "input >= 0. && input <= 1.",
        files="Loss BCECriterion", kernels="bce_|binary_cross_entropy",
    ),
    KnownAssertion(
        "binary_cross_entropy", "a target is outside 0 to 1, or is NaN",
        f"Check the target's min() and max(). {usual_causes('binary_target')}",
        "target_val >= zero", files="Loss",
    ),
    KnownAssertion(
        "multi_margin_loss", "a class label is negative, or not below the number of classes",
        "Compare the target's min() and max() with the model's outputs. This loss has no ignore_index.",
        "target_k >= 0", "target index is out of bounds", files="MultiMarginLoss", kernels="MultiMarginLoss",
    ),
    # Indexing
    KnownAssertion(
        "embedding index_select", "an id is negative, or not below the number of rows in the table", _IDS,
        "srcIndex < srcSelectDimSize", files="Indexing THCTensorIndex", kernels="indexSelect(Small|Large)Index",
    ),
    KnownAssertion(
        "embedding index_select gather index", "an index is outside the table or dimension that it looks up", _IDS,
        "vectorized gather kernel", "ind >=0 && ind < ind_dim_size && vectorized gather",
        files="IndexKernelUtils", kernels="vectorized_gather",
    ),
    KnownAssertion(
        "embedding", "an id is outside the table of an embedding with max_norm", _IDS,
        "embedding_renorm_", files="Embedding", kernels="renorm_kernel",
    ),
    KnownAssertion(
        "index index_put", _OUTSIDE_WRAPPING, _INDEXING,
        "index < sizes[i]", files="IndexKernel", kernels="index_kernel_impl",
    ),
    KnownAssertion(
        "scatter_add index_add", _OUTSIDE, f"{_SCATTER} {usual_causes('node')}",
        "vectorized scatter add kernel", "tma scatter add", files="TmaScatterAddKernel", kernels="_scatter_add_kernel",
    ),
    KnownAssertion(
        "gather scatter scatter_add scatter_reduce embedding index_select index_add take_along_dim", _OUTSIDE, _SCATTER,
        "scatter gather kernel index out of bounds",
    ),
    KnownAssertion(
        "gather scatter scatter_add one_hot scatter_reduce take_along_dim", _OUTSIDE, _SCATTER,
        "idx_dim < index_size", files="ScatterGatherKernel", kernels="scatter_gather|scatter_fill",
    ),
    KnownAssertion("gather", _OUTSIDE, _SCATTER, "indexValue < src.sizes[dim]", kernels="Tensor_gatherKernel"),
    KnownAssertion(
        "scatter scatter_add one_hot", _OUTSIDE, _SCATTER,
        "indexValue < tensor.sizes[dim]", kernels=r"Tensor_scatter\w*Kernel",
    ),
    KnownAssertion(
        "index_add index_reduce", _OUTSIDE, f"{_COMPARE} {usual_causes('node')}",
        "dstIndex < dstAddDimSize", kernels="index(Func|Add)(Small|Large)Index",
    ),
    KnownAssertion(
        "index_copy", _OUTSIDE, f"{_COMPARE} {usual_causes('cache_slot')}",
        "index_copy_(): index out of bounds", "idx >= 0 && idx < self_dim_size", "dstIndex < dstCopyDimSize",
        kernels="index_copy_kernel|indexCopy",
    ),
    KnownAssertion(
        "index_fill index_reduce", _OUTSIDE_WRAPPING, _COMPARE,
        "idx >= -self_dim_size", "< dstFillDimSize", kernels="index_fill_kernel|indexFill",
    ),
    KnownAssertion(
        "take put", "an index is outside -n to n - 1, where n is the tensor's number of elements",
        "Compare the index's min() and max() with the tensor's numel().",
        "cuda_take_put_kernel", "idx < numel && idx >= -numel", kernels="take_put_kernel",
    ),
    KnownAssertion(
        "masked_scatter", "the mask has more true entries than the source has elements",
        f"Compare the broadcast mask's sum() with source.numel(). {usual_causes('image_slots')}",
        "totalElements <= srcSize", kernels="masked_scatter",
    ),
    KnownAssertion(
        "embedding_bag", "an id is negative, or not below the number of rows in the table",
        "Compare the ids' min() and max() with num_embeddings.",
        "Invalid input index in EmbeddingBag", "input[emb] < numRows", "input_idx < numRows",
        files="EmbeddingBag", kernels="EmbeddingBag|embedding_bag",
    ),
    KnownAssertion(
        "embedding_bag", "the offsets decrease, or the last one lies past the end of the input",
        "Offsets are where each bag starts, not the bags' lengths.",
        common="end>=begin", files="EmbeddingBag", kernels="EmbeddingBag",
    ),
    KnownAssertion(
        "repeat_interleave", "output_size is not the sum of the repeats", "Compare output_size with repeats.sum().",
        "result_size == cumsum_ptr", files="Repeat",
    ),
    KnownAssertion(
        "repeat_interleave", "a repeat count is negative, or the repeats overrun output_size",
        "Check repeats.min(), and compare output_size with repeats.sum().",
        common="repeat>=0", files="Repeat", kernels="compute_cuda_kernel",
    ),
    KnownAssertion(
        "max_unpool", "an index is negative, or not below the number of elements in one output plane or volume",
        "Pass the indices of the matching pooling layer, and the size of its input as output_size.",
        "< outputImageSize", files="MaxUnpooling", kernels="max_unpooling",
    ),
    KnownAssertion(
        "one_hot", "a class is negative, or not below num_classes", "Compare min() and max() with num_classes.",
        "one_hot: Class values must be",
    ),
    COMPILED,
    # Sampling
    KnownAssertion(
        "multinomial", "a probability is NaN, infinite or negative", _PROBABILITIES,
        "probability tensor contains either", "THCNumerics<T>::ge(val, zero)", "THCNumerics::ge(val, zero)",
        common=r"val(<|>=)zero|is(nan|inf)\(val\)", files="MultinomialKernel THCTensorRandom",
        kernels="[mM]ultinomial|renormRowsL1",
    ),
    KnownAssertion(
        "multinomial", "a row of probabilities does not have a positive, finite sum", _PROBABILITIES,
        "invalid multinomial distribution", "cumdist[size - 1] >", "sum > accZero", "gt(sum, accZero)",
    ),
    KnownAssertion(
        "bernoulli", "a probability is outside 0 to 1, or is NaN", "Check p's min() and max(), and look for NaN.",
        *(f"0 <= p{n} && p{n} <= 1" for n in (1, 2, 3, 4)), files="DistributionTemplates", kernels="bernoulli",
    ),
    KnownAssertion(
        "poisson", "a rate is negative or NaN", "Check the rate's min(), and look for NaN.",
        "invalid Poisson rate", common="lambda>=0", files="Distributions", kernels="poisson",
    ),
    KnownAssertion(
        "normal", "a standard deviation is negative or NaN", f"Check std's min(). {usual_causes('scale')}",
        "normal expects all elements of std",
    ),
    # Explicit asserts. Builds that cannot print the caller's message print the expression, whoever the caller was.
    KnownAssertion(
        "multinomial _assert_async index_put",
        "a check that PyTorch or the program queued on the GPU was false, and its message was not printed",
        "In text generation this means NaN or infinite probabilities. " + _PROBABILITIES,
        "input[0] != 0", "input[0] != c10::complex",
    ),
    KnownAssertion(
        "index_put _assert_async ctc_loss",
        "a check without a message was false; index_put checks its indices so when it accumulates or is deterministic",
        _COMPARE, common="^$", files="TensorCompare", kernels="_assert_async",
    ),
    KnownAssertion(
        "_assert_async", "a condition given to torch._assert_async was false",
        "Search your code and your libraries for the assertion's text.",
        common=".", files="TensorCompare", kernels="_assert_async",
    ),
    # Less common
    KnownAssertion(
        "grouped_mm scaled_grouped_mm",
        "the group offsets decrease, run past the tensor, or give a group that is not aligned to 16 bytes",
        "Check offs: it holds each group's cumulative end.",
        "expected gemm dimension to be", "expected offset to be less than tensor size", "dynamic dimension byte size",
        "for 2d-2d grouped gemm", files="GroupMMCommon grouped_common", kernels="grouped_gemm",
    ),
    KnownAssertion(
        "index_select", "an index into a sparse tensor is outside -n to n - 1", _COMPARE,
        "index_select(): index out of bounds",
    ),
    KnownAssertion(
        "segment_reduce", "a segment's length is negative", "Check that lengths are at least 0 and offsets never fall.",
        "lengths_data[", files="SegmentReduce", kernels="segment_reduce",
    ),
    KnownAssertion(
        "sparse_compressed_tensor", "the indices of a CSR, CSC, BSR or BSC tensor break the format's rules",
        "Build the tensor on the CPU with check_invariants=True, which names the rule.",
        common=".", files="ValidateCompressedIndicesCommon",
    ),
    KnownAssertion(
        "nccl_collective", "the input of an NCCL collective holds NaN",
        "Find where NaN first appears on this rank, for example with torch.autograd.detect_anomaly().",
        common="!isnan", files="NanCheck Utils", kernels="checkForNaN",
    ),
)
# fmt: on

# Kernels that only a sanitizer names, because they check nothing or share their assertion with another.
_UNCHECKED = (
    KnownAssertion("index_put", "", _COMPARE, kernels="index_put_kernel|indexing_backward_kernel"),
    KnownAssertion("ctc_loss", "", _CTC_LABELS, kernels="ctc_loss"),
    KnownAssertion("multilabel_margin_loss", "", _MULTILABEL_TARGETS, kernels="multilabel_margin"),
    KnownAssertion("embedding", "", _IDS, kernels="embedding_backward|compute_grad_weight(?!_bags)|sum_and_scatter"),
)

# The errors that PyTorch raises on the CPU, each with a text of the assertion that checks the same on the GPU.
_ON_CPU = {
    r"IndexError: Target -?\d+ is out of bounds": "t < n_classes",
    r"RuntimeError: all elements of input should be between 0 and 1": "input_val >= zero",
    r"RuntimeError: all elements of target should be between 0 and 1": "target_val >= zero",
    r"RuntimeError: target out of range": "target_k >= 0",
    r"IndexError: index out of range in self|RuntimeError: INDICES element is out": "srcIndex < srcSelectDimSize",
    r"IndexError: index -?\d+ is out of bounds for dimension": "index < sizes[i]",
    r"IndexError: select\(\): index -?\d+ out of range for tensor": "index < sizes[i]",
    r"RuntimeError: index -?\d+ is out of bounds for dimension": "idx_dim < index_size",
    r"RuntimeError: Class values must be (smaller than num_classes|non-negative)": "one_hot: Class values must be",
    r"IndexError: index_copy_\(\): index -?\d+ is out of bounds": "index_copy_(): index out of bounds",
    r"IndexError: out of range: tried to access index": "cuda_take_put_kernel",
    r"RuntimeError: Number of elements of source < number of ones in mask": "totalElements <= srcSize",
    r"RuntimeError: (Index \d+ of input takes value|embedding_bag: Expected idx >= 0)": "input[emb] < numRows",
    r"RuntimeError: allocated size does not match required size": "result_size == cumsum_ptr",
    r"RuntimeError: Found an invalid max index": "< outputImageSize",
    r"RuntimeError: invalid multinomial distribution \(sum": "invalid multinomial distribution",
    r"RuntimeError: (probability tensor contains either|invalid multinomial)": "probability tensor contains either",
    r"RuntimeError: Expected p_in >= 0 && p_in <= 1": "0 <= p1 && p1 <= 1",
    r"RuntimeError: invalid Poisson rate": "invalid Poisson rate",
    r"RuntimeError: normal expects all elements of std": "normal expects all elements of std",
}

# What a user writes to reach an operator, where that is not torch.NAME.
_CALLS = {
    "binary_cross_entropy": "nn.BCELoss or F.binary_cross_entropy",
    "cross_entropy": "nn.CrossEntropyLoss or F.cross_entropy",
    "ctc_loss": "nn.CTCLoss",
    "embedding": "nn.Embedding",
    "embedding_bag": "nn.EmbeddingBag",
    "grouped_mm": "torch._grouped_mm",
    "index": "x[indices]",
    "index_fill": "Tensor.index_fill",
    "index_put": "x[indices] = values",
    "max_unpool": "nn.MaxUnpool1d, 2d or 3d",
    "multi_margin_loss": "nn.MultiMarginLoss",
    "multilabel_margin_loss": "nn.MultiLabelMarginLoss",
    "multinomial": "torch.multinomial (as in Categorical.sample and generate)",
    "nccl_collective": "a torch.distributed collective with TORCH_NCCL_NAN_CHECK=1",
    "nll_loss": "nn.NLLLoss or F.nll_loss",
    "one_hot": "F.one_hot",
    "sparse_compressed_tensor": "torch.sparse_csr_tensor and its kin",
    "put": "Tensor.put_",
    "scaled_grouped_mm": "torch._scaled_grouped_mm",
}


def call_of(op: str) -> str:
    return _CALLS.get(op, f"torch.{op}")


def by_text(text: str, file: str | None, signature: str, in_pytorch: bool | None) -> KnownAssertion | None:
    """Returns the assertion that prints this text. Another project's kernel has none, even if it copied the words."""
    text = _squeezed(text)
    for check in CHECKS:
        has_text = any(_squeezed(part) in text for part in check.texts)
        in_place = check.is_in(file) or (file is None and check.kernels and re.search(check.kernels, signature))
        if has_text or (in_place and check.common and re.search(check.common, text)):
            # Inductor's cache can be moved to any folder.
            return check if in_pytorch is not False or (check is COMPILED and (file or "").endswith(".py")) else None
    return None


def by_cpu_error(error: str) -> KnownAssertion | None:
    """Returns the assertion that a GPU would have failed in place of this error, which is given as "Type: text"."""
    text = next((text for pattern, text in _ON_CPU.items() if re.match(pattern, error)), None)
    return None if text is None else by_text(text, None, "", True)


def by_kernel(words: str, file: str | None) -> KnownAssertion | None:
    """Returns the assertion whose kernel's name is among these words, or else the commonest one in the file."""
    named = (check for check in (*_UNCHECKED, *CHECKS) if check.kernels and re.search(check.kernels, words))
    # Loss.cu holds unrelated losses, and TensorCompare.cu asserts on behalf of others.
    filed = (check for check in CHECKS if check.is_in(file) and not (file or "").startswith(("Loss.", "TensorCo")))
    return next(named, None) or next(filed, None)


@functools.lru_cache(maxsize=256)
def _squeezed(text: str) -> str:
    """Drops what pasting may change: Markdown eats backticks and asterisks, and wrapping moves spaces."""
    return re.sub(r"""[\s`'"*\\]""", "", text)
