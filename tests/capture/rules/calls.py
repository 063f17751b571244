"""One bad call for each rule, as a user would write it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

NAN, INF = float("nan"), float("inf")


class Bad(NamedTuple):
    make: Callable  # takes `t`, which puts a list on the device, and `z`, which makes zeros there
    call: str
    values: list
    positions: list
    bound: int | None = None


def _assign(x, index):
    x[index] = 1.0


def _bag(t, z):
    return torch.nn.EmbeddingBag.from_pretrained(z(5, 2))(t([[0, 1], [5, 2]]))


# The GPU asserts on each of these.
ASSERTED = {
    "embedding": Bad(
        lambda t, z: F.embedding(t([[0, 5], [-1, 2]]), z(5, 2)), "embedding", [-1, 5], [[0, 1], [1, 0]], 5
    ),
    "max_norm": Bad(lambda t, z: F.embedding(t([0, -1]), z(5, 2), max_norm=1.0), "embedding", [-1], [[1]], 5),
    "index_select": Bad(lambda t, z: z(2, 3).index_select(-1, t([3, 0], torch.int32)), "index_select", [3], [[0]], 3),
    "index": Bad(lambda t, z: z(4, 3)[t([-4, 1]), t([0, -4])], "index", [-4], [[1]], 3),
    "index_list": Bad(lambda t, z: z(4, 3)[:, [0, 3]], "index", [3], [[1]], 3),
    "index_on_host": Bad(lambda t, z: z(4, 3)[torch.tensor([1, 4])], "index", [4], [[1]], 4),
    "index_after_mask": Bad(lambda t, z: z(2, 3)[t([True, False]), t([3])], "index", [3], [[0]], 3),
    "index_put": Bad(lambda t, z: _assign(z(4), t([4, 0])), "index_put", [4], [[0]], 4),
    "accumulate": Bad(lambda t, z: z(4).index_put((t([0, 7]),), z(2), True), "index_put", [7], [[1]], 4),
    "gather": Bad(lambda t, z: z(2, 3).gather(1, t([[0], [-100]])), "gather", [-100], [[1, 0]], 3),
    "gather_out": Bad(lambda t, z: torch.gather(z(3), 0, t([3]), out=z(1)), "gather", [3], [[0]], 3),
    "strided": Bad(lambda t, z: z(3).gather(0, t([[0, 9], [3, 9]])[:, 0]), "gather", [3], [[1]], 3),
    "take_along_dim": Bad(lambda t, z: torch.take_along_dim(z(3), t([0, 3])), "take_along_dim", [3], [[1]], 3),
    "scatter_": Bad(lambda t, z: z(3).scatter_(0, t([3]), 1.0), "scatter_", [3], [[0]], 3),
    "scatter_add": Bad(lambda t, z: z(3).scatter_add(0, t([0, -1]), z(2)), "scatter_add", [-1], [[1]], 3),
    "scatter_reduce": Bad(lambda t, z: z(3).scatter_reduce(0, t([5]), z(1), "amax"), "scatter_reduce", [5], [[0]], 3),
    "one_hot": Bad(lambda t, z: F.one_hot(t([[0, 3]]), 3), "one_hot", [3], [[0, 1]], 3),
    "one_hot_any": Bad(lambda t, z: F.one_hot(t([2, -1])), "one_hot", [-1], [[1]]),
    "index_add_": Bad(lambda t, z: z(3, 2).index_add_(0, t([3]), z(1, 2)), "index_add_", [3], [[0]], 3),
    "index_reduce": Bad(lambda t, z: z(3).index_reduce(0, t([3]), z(1), "prod"), "index_reduce", [3], [[0]], 3),
    "index_copy": Bad(lambda t, z: z(3).index_copy(0, t([-1]), z(1)), "index_copy", [-1], [[0]], 3),
    "index_fill": Bad(lambda t, z: z(3).index_fill(0, t([-3, -4]), 1), "index_fill", [-4], [[1]], 3),
    "take": Bad(lambda t, z: z(2, 3).take(t([-6, 6])), "take", [6], [[1]], 6),
    "put_": Bad(lambda t, z: z(2, 3).put_(t([6]), z(1)), "put_", [6], [[0]], 6),
    "masked_scatter": Bad(lambda t, z: z(2, 3).masked_scatter(t([True, False, True]), z(3)), "masked_scatter", [4], []),
    "embedding_bag": Bad(_bag, "embedding_bag", [5], [[1, 0]], 5),
    "bag_offsets": Bad(lambda t, z: F.embedding_bag(t([0, 1, 2]), z(5, 2), t([0, 2, 1])), "embedding_bag", [-1], [[2]]),
    "repeats": Bad(lambda t, z: z(2).repeat_interleave(t([1, 2]), output_size=4), "repeat_interleave", [3], []),
    "max_unpool1d": Bad(lambda t, z: F.max_unpool1d(z(1, 2), t([[0, 4]]), 2), "max_unpool1d", [4], [[0, 1]], 4),
    "max_unpool2d": Bad(lambda t, z: F.max_unpool2d(z(1, 1, 1), t([[[4]]]), 2), "max_unpool2d", [4], [[0, 0, 0]], 4),
    "cross_entropy": Bad(
        lambda t, z: F.cross_entropy(z(3, 4), t([4, -100, -1])), "cross_entropy", [-1, 4], [[0], [2]], 4
    ),
    "other_ignore": Bad(lambda t, z: F.nll_loss(z(2, 4), t([9, -100]), ignore_index=9), "nll_loss", [-100], [[1]], 4),
    "uint8": Bad(lambda t, z: F.nll_loss(z(2, 4), t([0, 255], torch.uint8)), "nll_loss", [255], [[1]], 4),
    "sequence": Bad(lambda t, z: F.cross_entropy(z(1, 3, 2), t([[0, 3]])), "cross_entropy", [3], [[0, 1]], 3),
    "volume": Bad(lambda t, z: F.nll_loss(z(1, 3, 2, 1, 1), t([[[[0]], [[3]]]])), "nll_loss", [3], [[0, 1, 0, 0]], 3),
    "bce_input": Bad(lambda t, z: F.binary_cross_entropy(t([0.5, NAN]), z(2)), "binary_cross_entropy", ["nan"], [[1]]),
    "bce_target": Bad(lambda t, z: F.binary_cross_entropy(z(2), t([2.0, 1])), "binary_cross_entropy", [2.0], [[0]]),
    "multi_margin": Bad(lambda t, z: F.multi_margin_loss(z(1, 3), t([3])), "multi_margin_loss", [3], [[0]], 3),
    "multinomial": Bad(lambda t, z: t([[1, INF]]).multinomial(1), "multinomial", ["inf"], [[0, 1]]),
    "empty_row": Bad(lambda t, z: t([[1.0, 0], [0, 0]]).multinomial(1), "multinomial", [0.0], [[1]]),
    "bernoulli": Bad(lambda t, z: t([0.5, 1.5]).bernoulli(), "bernoulli", [1.5], [[1]]),
    "bernoulli_": Bad(lambda t, z: z(2).bernoulli_(t([-0.5, 1])), "bernoulli_", [-0.5], [[0]]),
    "poisson": Bad(lambda t, z: torch.poisson(t([1, -1.0])), "poisson", [-1.0], [[1]]),
    "assert": Bad(lambda t, z: torch._assert_async(t(False), "no"), "_assert_async", [0], [[]]),
}

# On these the GPU checks nothing, or only in some versions, so only the guard is tried.
OTHERS = {
    "renorm": Bad(lambda t, z: F.embedding(t([0, 5]), z(5, 2), max_norm=1.0), "embedding", [5], [[1]], 5),
    "empty_table": Bad(lambda t, z: z(0, 3).index_select(0, t([0])), "index_select", [0], [[0]], 0),
    "normal": Bad(lambda t, z: torch.normal(z(2), t([1, -1.0])), "normal", [-1.0], [[1]]),
    "multilabel": Bad(
        lambda t, z: F.multilabel_margin_loss(z(4), t([0, 4, -1, 9])), "multilabel_margin_loss", [4], [[1]], 4
    ),
    "ctc": Bad(lambda t, z: F.ctc_loss(z(4, 1, 3), t([[1, 3, 99]]), [4], [2]), "ctc_loss", [3], [[0, 1]], 3),
    "ctc_flat": Bad(lambda t, z: F.ctc_loss(z(4, 2, 3), t([1, -1]), t([4, 4]), t([1, 1])), "ctc_loss", [-1], [[1]], 3),
    "lu_unpack": Bad(lambda t, z: torch.lu_unpack(z(2, 2), t([1, 3], torch.int32)), "lu_unpack", [3], [[1]], 3),
    "offsets": Bad(lambda t, z: torch.segment_reduce(z(3), "sum", offsets=t([0, 4])), "segment_reduce", [4], [[1]]),
    "lengths": Bad(
        lambda t, z: torch.segment_reduce(z(3), "sum", lengths=t([4, -1]), unsafe=True), "segment_reduce", [-1], [[1]]
    ),
    "embedding_grad": Bad(
        lambda t, z: torch.ops.aten.embedding_dense_backward(z(1, 2), t([5]), 5, -1, False), "embedding", [5], [[0]], 5
    ),
    "margin_grad": Bad(
        lambda t, z: torch.ops.aten.multi_margin_loss_backward(z(), z(1, 3), t([3]), 1, 1),
        "multi_margin_loss",
        [3],
        [[0]],
        3,
    ),
    "pool_grad": Bad(
        lambda t, z: torch.ops.aten.adaptive_max_pool2d_backward(z(1, 1, 1), z(1, 2, 2), t([[[4]]])),
        "max_pool2d",
        [4],
        [[0, 0, 0]],
        4,
    ),
}
if hasattr(torch, "_grouped_mm"):
    OTHERS["grouped_mm"] = Bad(
        lambda t, z: torch._grouped_mm(z(4, 8), z(2, 8, 8), t([2, 5], torch.int32)), "grouped_mm", [5], [[1]]
    )


def make(bad, device):
    bad.make(
        lambda values, dtype=None: torch.tensor(values, dtype=dtype, device=device),
        lambda *shape: torch.zeros(shape, device=device),
    )


def assert_matches(finding, bad):
    assert finding is not None
    assert (finding.call, finding.bad_values, finding.bad_positions, finding.bound) == bad[1:], finding
    assert finding.site.file == __file__, finding.site
