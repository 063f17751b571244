"""Causes that only show in the origin, which a replay supplies."""

import pytest

from tests.advice.example import EXAMPLES, Example

pytestmark = pytest.mark.kernel

PADDED_ATTENTION = """padded_attention: softmax_fully_masked
# says: The first NaN came from a softmax
class Pool(nn.Module):
    def forward(self, scores, padding):
        scores = scores.masked_fill(padding, float("-inf"))  # <- fix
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
    with torch.autocast("cuda"):  # <- fix
        return function(argument).float()

vectors = 100 + torch.randn(6, 16, device=device)
# %%
rivals = torch.multinomial(mixed(similarity, vectors).softmax(1), 1)
"""


@pytest.mark.parametrize("example", [Example(PADDED_ATTENTION), Example(AUTOCAST_IN_A_CALLER)], ids=str)
def test_the_replay_brings_the_advice(guarded, example):
    assert example.fail(guarded)["advice"] == []
    report = guarded.report("replay")
    example.check(report)
    example.mend(guarded, report)


def test_the_replay_sees_the_softmax_within_categorical(guarded):
    EXAMPLES["no_legal_move_by_where"].fail(guarded)
    (advice,) = guarded.report("replay")["advice"]
    assert advice["text"].startswith("The first NaN came from a softmax")
