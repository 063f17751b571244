"""PyTorch's own samples give the same results and gradients in every mode, and none is stopped or blamed."""

import re
import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from cudadoc.capture import ring
from cudadoc.capture.evidence import verdict
from cudadoc.capture.rules import RULES
from cudadoc.capture.watcher import Watcher
from tests import gpu
from tests.capture.forks import on_gpu
from tests.capture.native.building import CAN_BUILD
from tests.capture.watching import suspect

# The operators that have a rule, and others that call them in their forward or backward.
NAMES = re.compile(
    r"embedding|index|gather|scatter|take|^put|one_hot|max_unpool|nll_loss|cross_entropy|margin_loss|ctc_loss|"
    r"multinomial|bernoulli|normal$|repeat_interleave|segment_reduce|lu_unpack|max_pool[23]d|__getitem__|"
    r"^(sort|topk|max|median|mode|kthvalue|cummax|quantile|trace|masked_select|unfold)$"
)
WITHOUT_SAMPLES = {"poisson", "bernoulli_", "_assert_async", "grouped_mm", "masked_scatter"}
WITHOUT_SAMPLES |= {
    "max_pool3d",
    "fractional_max_pool2d",
    "fractional_max_pool3d",
}  # unchecked when autograd calls them


def outcome(function, sample, after_each_pass):
    """Everything that the call returns, writes, draws or raises."""
    copy = lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad)  # noqa: E731
    first, args, kwargs = arguments = tree_map_only(torch.Tensor, copy, (sample.input, sample.args, sample.kwargs))
    inputs = [leaf for leaf in tree_leaves(arguments) if torch.is_tensor(leaf)]
    torch.default_generator.manual_seed(0), torch.cuda.manual_seed(0)  # torch.manual_seed is slow
    seen = []
    try:
        seen += (results := tree_leaves(function(first, *args, **kwargs)))
        after_each_pass()
        for _ in ("backward", "double backward"):
            results = [result for result in results if torch.is_tensor(result) and result.requires_grad]
            if results:
                total = sum(result.square().sum() for result in results)
                wanted = [each for each in inputs if each.requires_grad]
                seen += (results := torch.autograd.grad(total, wanted, create_graph=True, allow_unused=True))
                after_each_pass()
    except (RuntimeError, NotImplementedError) as error:
        seen.append(torch.tensor(list(f"{type(error)}{str(error)[:80]}".encode())))
    seen += [*inputs, torch.tensor([each._version for each in inputs]), torch.cuda.get_rng_state()]
    return [each.detach().cpu() for each in seen if torch.is_tensor(each)]


def assert_same(watched, plain):
    """A real GPU adds in no fixed order, so there they need only be close."""
    same = lambda a, b: a.dtype == b.dtype and a.layout == b.layout == torch.strided and torch.equal(a, b)  # noqa: E731
    if len(watched) != len(plain) or not all(map(same, watched, plain)):
        tolerance = {"rtol": 0, "atol": 0} if gpu.kind() == "simulated" else {}
        torch.testing.assert_close(watched, plain, equal_nan=True, **tolerance)


def variants(info):
    yield info.op
    if info.inplace_variant:
        yield lambda first, *args, **kwargs: info.inplace_variant(first.clone(), *args, **kwargs)
    if info.supports_out:

        @torch.no_grad()
        def with_out(*args, **kwargs):
            return info.op(*args, **kwargs, out=tree_map_only(torch.Tensor, torch.empty_like, info.op(*args, **kwargs)))

        yield with_out


class Counting(Watcher):
    def __init__(self):
        super().__init__("test")
        self.calls = set()

    def before(self, operator, rule, checks):
        self.calls.add(rule.call)
        return super().before(operator, rule, checks)


@pytest.mark.colab
@pytest.mark.thorough_on_colab
@pytest.mark.parametrize("most_samples", [8, pytest.param(20, marks=pytest.mark.thorough)])  # pooling has thousands
@on_gpu(CUDADOC_NATIVE="now")
def test_samples_are_unchanged_and_none_is_accused(most_samples):
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    ring.SEGMENT_BYTES = 2**18  # each verdict reads the newest segment
    cases = []
    for info in (info for info in op_db if NAMES.search(info.name)):
        dtype = torch.float32 if torch.float32 in info.supported_dtypes("cuda") else torch.int64
        samples = list(info.sample_inputs("cuda", dtype, requires_grad=info.supports_autograd and dtype != torch.int64))
        for sample in samples[:: len(samples) // most_samples + 1]:
            cases += [(info, each, sample, outcome(each, sample, lambda: None)) for each in variants(info)]

    def nobody_is_accused():
        assert watcher.mode != "recorder" or (suspect(watcher), watcher.recorder.missed) == (None, 0)

    watcher = Counting()
    for mode in ("recorder", "protection", "native", "guard"):
        if mode == "guard":
            verdict.WHOLE_BYTES = 0  # so that every argument is judged as a large one is
        watcher.native.allowed = mode == "native"
        watcher.switch(record=True, guard=mode == "guard", protect=mode in ("protection", "native"))
        for info, function, sample, plain in cases:
            try:
                assert_same(outcome(function, sample, nobody_is_accused), plain)
                assert (watcher.stops.found.stopped, watcher.stops.found.warning, watcher.problem) == (None, None, None)
            except AssertionError as error:
                raise AssertionError(f"{info.name} {info.variant_test_name}, {mode}, {sample.summary()}") from error
            watcher.all_well()
    assert len(cases) > 50 * most_samples
    assert watcher.native.counts.checks > 100 or not CAN_BUILD
    unseen = {rule.call for rule in RULES.values()} - watcher.calls - WITHOUT_SAMPLES
    assert unseen <= ({"repeat_interleave"} if torch.__version__ < "2.11" else set())  # no sample gave output_size
