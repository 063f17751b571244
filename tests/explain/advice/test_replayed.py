"""A replay or a scan revises the advice, and never for the worse."""

import pytest

from tests.explain.advice.example import EXAMPLES, Example

pytestmark = pytest.mark.kernel

PADDED_ATTENTION = """padded_attention: softmax_fully_masked
# says: The first NaN came from a softmax
class Pool(nn.Module):
    def forward(self, scores, padding):
        scores = scores.masked_fill(padding, float("-inf"))
        return scores.softmax(-1).amax(-1)

pool, scores = Pool(), torch.randn(2, 4, device=device)
padding = torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]], device=device).bool()
# %%
F.binary_cross_entropy(pool(scores, padding), torch.ones(2, device=device))
"""

AUTOCAST_IN_A_CALLER = """autocast_in_a_caller: float16_overflow
# says: The first inf or NaN came from
def similarity(vectors):
    return vectors @ vectors.T

def mixed(function, argument):
    with torch.autocast("cuda"):
        return function(argument).float()

vectors = 100 + torch.randn(6, 16, device=device)
# %%
rivals = torch.multinomial(mixed(similarity, vectors).softmax(1), 1)
# %% outcome
assert mixed(similarity, vectors).isfinite().all()
"""


@pytest.mark.parametrize("example", [Example(PADDED_ATTENTION), Example(AUTOCAST_IN_A_CALLER)], ids=str)
def test_the_replay_bears_the_advice_out(protected, example):
    assert all(advice["certainty"] != "shown" for advice in example.fail(protected)["advice"])
    report = protected.report("replay")
    assert report["advice"][0]["certainty"] == "shown" and not report["suggestions"]
    example.check(report)
    example.mend(protected, report)


def test_the_replay_sees_the_softmax_within_categorical(protected):
    EXAMPLES["no_legal_move_by_where"].fail(protected)
    (advice,) = protected.report("replay")["advice"]
    assert advice["text"].startswith("The first NaN came from a softmax")


LABELS_IN_FILES = """class Files(Dataset):
    def __len__(self):
        return 3000

    def __getitem__(self, i):
        return torch.randn(2), label_of(i)

label_of = lambda i: {}
files, model = Files(), nn.Linear(2, 3).to(device)
loader = DataLoader(files, 4)
# %%
for x, y in loader:
    F.cross_entropy(model(x.to(device)), y.to(device))
"""


@pytest.mark.parametrize(
    ("label", "cause"),
    [
        ("max(i % 3, 3 * (i in (3, 2001)))", "stray_samples"),
        pytest.param("i % 4", "too_few_outputs", marks=pytest.mark.thorough),
        pytest.param("i % 3 + 1", "labels_one_based", marks=pytest.mark.thorough),
    ],
)
def test_a_scan_settles_what_one_batch_cannot_and_is_not_advised_again(protected, label, cause):
    first = Example(f"labels: {cause}\n{LABELS_IN_FILES.format(label)}").fail(protected)
    protected.ok("%cudadoc scan")
    report = protected.report()
    assert first["advice"] and report["scan"]["state"] == "done"
    assert report["advice"][0]["cause"] == cause and not report["suggestions"]
    if cause == "stray_samples":
        assert "scan" in first["suggestions"][0] and "not in {3, 2001}" in report["advice"][0]["fix"]


def test_advice_stays_when_the_data_has_been_repaired_before_a_replay(protected):
    first = EXAMPLES["one_based_in_both_splits"].fail(protected)
    protected.ok("y_train, y_test = y_train - 1, y_test - 1")
    advice = protected.report("replay")["advice"]
    assert [(each["text"], each["fix"]) for each in advice] == [(each["text"], each["fix"]) for each in first["advice"]]
    assert (advice[0]["trial"], advice[0]["trial_detail"]) == (
        "not_run",
        "The variables have changed since the failure.",
    )
