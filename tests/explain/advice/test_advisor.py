"""What the advisor promises whatever the cause: harmless, bounded, and safe to ask again."""

import pytest

from tests.explain.advice.example import EXAMPLES

pytestmark = pytest.mark.kernel

AGAIN = """
from cudadoc import last_report
from cudadoc.explain.advice import Advisor
from cudadoc.notebook import extension
from cudadoc.report import Origin, Site, Step
report, advisor = last_report(), extension.loaded.session.failure._inputs.advisor
"""


def again(notebook, changes="", variables="globals()"):
    """Asks for the advice again, as after a replay."""
    notebook.ok(f"{AGAIN}{changes}\nadvisor.advise(report, {variables})")
    return notebook.value("report.to_dict()")


def with_first_nan(op, dtype):
    return f"report.finding.origin = Origin(first_non_finite=Step(report.finding.site, op={op!r}, dtype={dtype!r}))"


@pytest.mark.parametrize(
    "name", ["word_added_to_a_dict", "generation_outgrows_a_hand_written_model", "void_255", "one_based_timesteps"]
)
def test_a_second_call_changes_nothing(protected, name):
    first = EXAMPLES[name].fail(protected)
    second = again(protected)
    assert first["advice"]
    assert (second["advice"], second["finding"]) == (first["advice"], first["finding"])


def test_limit_and_tokens_survive_a_call_that_cannot_see_the_variables(protected):
    first = EXAMPLES["word_added_to_a_dict"].fail(protected)["finding"]
    assert first["picture"]["tokens"] == {"0": "the", "1": "kettle", "4": "<pad>"}
    assert again(protected, variables="{}")["finding"] == first


@pytest.mark.parametrize(
    ("name", "op", "dtype", "causes"),
    [
        ("overflow_under_autocast", "aten::mm", "float16", ["float16_overflow"]),
        ("overflow_under_autocast", "aten::div", "float16", ["nan_from_arithmetic"]),
        ("overflow_under_autocast", "aten::exp", "float32", ["nan_from_arithmetic"]),
        ("overflow_under_autocast", "aten::mm", "bfloat16", ["nan_from_arithmetic"]),
        ("overflow_under_autocast", "aten::_softmax", "float16", ["softmax_fully_masked"]),
        ("no_legal_move", "aten::log", "float32", ["nan_from_arithmetic"]),
        ("overflow_under_autocast", "aten::scaled_dot_product_attention", "float16", ["float16_overflow"]),
    ],
)
def test_the_first_nan_overrules_the_earlier_guess(protected, name, op, dtype, causes):
    EXAMPLES[name].fail(protected)
    assert [advice["cause"] for advice in again(protected, with_first_nan(op, dtype))["advice"]] == causes


def test_without_columns_the_failing_one_of_three_lookups_is_marked(protected):
    EXAMPLES["generation_outgrows_a_hand_written_model"].fail(protected)
    finding = again(protected, "report.finding.site.columns = None")["finding"]
    assert finding["site"]["code"][slice(*finding["site"]["columns"])].startswith("self.pos(")
    assert finding["limit"] == {
        "variable": "lm",
        "module": "pos",
        "setting": "lm.pos.num_embeddings",
        "inferred": False,
    }


@pytest.mark.parametrize(
    "name", ["void_255", "one_based_on_the_gpu", "logits_into_the_function", "edges_in_a_subscript"]
)
def test_the_fix_is_the_same_without_columns(protected, name):
    first = EXAMPLES[name].fail(protected)
    assert again(protected, "report.finding.site.columns = None")["advice"] == first["advice"]


def test_two_models_that_could_have_set_the_limit_name_neither(protected):
    protected.ok("teacher, student = nn.Linear(4, 3), nn.Linear(4, 3)")
    (report,) = protected.run("F.cross_entropy(torch.randn(1, 3).cuda(), torch.tensor([9]).cuda())").reports
    assert report["finding"]["limit"] is None


def test_the_limit_is_in_the_layer_that_was_called_and_not_in_its_copy(protected):
    protected.ok(
        "import torch\nfrom torch import nn\n"
        "agent = nn.Module()\nagent.net = nn.Sequential(nn.Linear(4, 3)).cuda()\n"
        "agent.average = torch.optim.swa_utils.AveragedModel(agent.net)"
    )
    protected.run("nn.functional.cross_entropy(agent.net(torch.ones(1, 4).cuda()), torch.tensor([3]).cuda())")
    assert protected.report()["finding"]["limit"]["setting"] == "agent.net[0].out_features"


def test_it_runs_no_code_of_the_users_and_keeps_nothing_alive(protected):
    protected.ok(
        """
import gc, weakref
calls = []

class Watched(type):
    def __getattribute__(cls, name):
        calls.append(name)
        return super().__getattribute__(name)

class Lazy(metaclass=Watched):
    __dict__ = __class__ = property(lambda self: calls.append("property"))
    __getattribute__ = __len__ = __iter__ = __eq__ = __hash__ = lambda *_: calls.append("method")

class Table(dict):
    items = keys = get = __len__ = __iter__ = lambda *_: calls.append("dict")

class Net(nn.Module):
    config = num_labels = property(lambda self: calls.append("setting"))

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(3, 2)

    def named_modules(self, *_, **__):
        calls.append("named_modules")

lazy, vocab, net, stream = Lazy(), Table(a=0, b=1, c=2, d=3), Net(), iter(range(5))
held = [lazy, {"tokenizer": lazy}]
labels = [1, 2, lazy]
""",
    )
    protected.run("net.words.cuda()(torch.tensor([0, 3]).cuda())")
    protected.ok(
        AGAIN + "report.finding.limit = None\n"
        "other = {'net': Net(), 'ids': torch.tensor([0, 1, 3]), 'lazy': lazy, 'held': held, 'labels': labels,\n"
        "         'vocab': vocab, 'stream': stream}\n"
        "alive = [weakref.ref(other[name]) for name in ('net', 'ids')]\n"
        "state = torch.get_rng_state()\n"
        "gc.disable(); calls.clear(); Advisor().advise(report, other); made = list(calls); del other\n"
        "left = [ref() is not None for ref in alive]; gc.enable()"
    )
    assert protected.value("[report.finding.limit.module, len(report.suggestions)]") == ["words", 1]
    assert protected.value("[made, left, next(stream), state.equal(torch.get_rng_state())]") == [
        [],
        [False, False],
        0,
        True,
    ]


def test_its_work_stops_growing_with_the_users_variables(protected):
    EXAMPLES["one_based_on_the_gpu"].fail(protected)
    protected.ok(
        AGAIN
        + """
import sys

def steps(size):
    leaves = [nn.Identity() for _ in range(size)]
    variables = {
        "net": net,
        "rows": [{"n": [n]} for n in range(size)],
        "deep": nn.Sequential(*(nn.Sequential(*leaves[n : n + 20]) for n in range(0, size, 20))),
        **{f"part{n}": [n, [n]] for n in range(size)},
    }
    counted = []
    sys.setprofile(lambda *_: counted.append(1))
    Advisor().advise(report, variables)
    sys.setprofile(None)
    return len(counted)

small, large = steps(3_000), steps(9_000)
"""
    )
    assert protected.value("large") < 1.2 * protected.value("small")
    assert protected.value("report.advice[0].cause") == "labels_one_based"
