"""The errors that PyTorch really raises on the CPU lead to their operators."""

import pytest
import torch
import torch.nn.functional as F

from cudadoc.logs import explain_text
from tests.logs.samples import ERROR, LABELS, TRACEBACK, ranked

X, V, BAD = torch.ones(3, 3), torch.ones(3), torch.tensor([0, 1, 50])
CALLS = [
    ("nll_loss", lambda: F.cross_entropy(X, -BAD)),
    ("binary_cross_entropy", lambda: F.binary_cross_entropy(V * 2, V)),
    ("binary_cross_entropy", lambda: F.binary_cross_entropy(V, V * 2)),
    ("multi_margin_loss", lambda: F.multi_margin_loss(X, BAD)),
    ("embedding", lambda: F.embedding(BAD, X)),
    ("index_select", lambda: X.index_select(1, BAD)),
    ("embedding_bag", lambda: F.embedding_bag(BAD[None], X)),
    ("embedding_bag", lambda: F.embedding_bag(BAD[None], X, mode="max")),
    ("index", lambda: X[BAD]),
    ("gather", lambda: V.gather(0, BAD)),
    ("one_hot", lambda: F.one_hot(-BAD, 3)),
    ("index_copy", lambda: V.index_copy(0, BAD, V)),
    ("take", lambda: V.take(BAD)),
    ("masked_scatter", lambda: V.masked_scatter(V > 0, V[:1])),
    ("repeat_interleave", lambda: V.repeat_interleave(BAD, output_size=2)),
    ("max_unpool", lambda: F.max_unpool1d(V[None], BAD[None], 2)),
    ("multinomial", lambda: (-V).multinomial(1)),
    ("multinomial", lambda: (0 * V).multinomial(1)),
    ("bernoulli", lambda: (2 * V).bernoulli()),
    ("poisson", lambda: torch.poisson(-V)),
    ("normal", lambda: torch.normal(V, -V)),
]


@pytest.mark.parametrize(("op", "call"), CALLS)
def test_the_operator_and_the_line_are_named(op, call):
    with pytest.raises((IndexError, RuntimeError)) as raised:
        call()
    log = f"{TRACEBACK}{raised.typename}: {raised.value}\n"
    for text in (log, ranked(log, 1)):
        result = explain_text(text)
        assert (result.status, result.site.line, op in result.ops) == ("cpu", 22, True)
        assert "GPU" not in result.to_text()
    assert explain_text(log + LABELS + ERROR).status == "assert"


@pytest.mark.parametrize("error", ["list index out of range", "index 5 is out of bounds for axis 0 with size 3"])
def test_other_index_errors_are_unrelated(error):
    assert explain_text(f"{TRACEBACK}IndexError: {error}\n").status == "unrelated"
