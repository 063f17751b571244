"""Functional, in-place and `out=` overloads each have a kernel of their own, so each must be wrapped."""

import contextlib
import inspect
import re
from pathlib import Path

import pytest
import torch

from cudadoc.capture.rules import RULES, covered_operators
from cudadoc.capture.watcher import Watcher

pytestmark = pytest.mark.colab

# Written apart from the rules, and broadly, so that a new relative in a new torch shows up here.
FAMILIES = re.compile(
    r"aten::_*(unsafe_)?(embedding|index|gather|scatter|take|put|masked_scatter|one_hot|max_unpool|nll_loss|"
    r"binary_cross_entropy|multi_margin|multilabel_margin|(cudnn_)?ctc_loss|multinomial|bernoulli|poisson|normal|"
    r"assert_async|repeat_interleave|segment_reduce|grouped_mm|lu_unpack|(adaptive_|fractional_)?max_pool.d.*backward)"
)
EXEMPT = {
    "takes no tensor that could be out of range": r"(bernoulli_?\.(p|float|float_out)|normal_|normal_functional|"
    r"normal\.(Tensor_float|float_float|out)\w*)",
    "accepts any value": r"binary_cross_entropy_(with_logits|backward)",
    "runs on what its forward has already been checked on": r"_(embedding_bag_\w*backward|ctc_loss_backward|"
    r"segment_reduce_backward)|(multilabel_margin_loss|masked_scatter)_backward",
    "has no CUDA kernel": r"max_pool2d_backward",
}


def _has(name, key):
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def test_every_overload_of_a_covered_family_is_wrapped():
    exempt = re.compile(rf"aten::({'|'.join(EXEMPT.values())})(\..*)?")
    names = [name for name in torch._C._dispatch_get_all_op_names() if FAMILIES.match(name)]
    # A composite only calls other operators, which are seen in turn.
    needed = [name for name in names if not _has(name, "CompositeImplicitAutograd") and not exempt.fullmatch(name)]
    assert len(needed) > 100
    with contextlib.closing(Watcher("test", guard=True)):
        assert not [name for name in needed if not _has(name, "BackendSelect")]


@pytest.mark.parametrize("everything", [False, True], ids=["required", "with_defaults"])
def test_every_rule_accepts_its_overloads_arguments(everything):
    for operator, rule in covered_operators():
        given = [argument for argument in operator._schema.arguments if everything or not argument.has_default_value()]
        positional = [argument.name for argument in given if not argument.kwarg_only]
        keywords = {argument.name: None for argument in given if argument.kwarg_only}
        try:
            inspect.signature(rule.checks).bind(*positional, **keywords)
        except TypeError as error:
            pytest.fail(f"{operator._schema}: {error}")


def test_no_rule_is_misspelt():
    covered = {f"{operator.overloadpacket.__name__}.{operator._overloadname}" for operator, _ in covered_operators()}
    covered |= {name.partition(".")[0] for name in covered}
    assert set(RULES) - covered <= {"_grouped_mm"}  # which came with torch 2.8


def test_the_manual_names_every_call():
    manual = (Path(__file__).parents[3] / "docs" / "operators.md").read_text()
    assert not {rule.call for rule in RULES.values() if not re.search(rf"`_?{rule.call.rstrip('_')}_?`", manual)}
