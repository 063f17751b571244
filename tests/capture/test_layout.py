"""Whatever an argument's strides, the bytes that the recorder copies stand for its values."""

import marshal
import random

import torch

from cudadoc.capture.ring import lay_out
from cudadoc.capture.rules import Check
from tests.capture.forks import on_gpu


def random_view(draw):
    shape = [draw.randint(1, 4) for _ in range(draw.randint(0, 3))]
    dtype = draw.choice([torch.int64, torch.int32, torch.uint8])
    view = torch.arange(torch.Size(shape).numel(), dtype=dtype).view(shape).cuda()
    for _ in range(draw.randint(0, 3)):
        dim, change = draw.randint(0, view.dim()), draw.choice(["expand", "transpose", "slice"])
        if change == "expand" or dim == view.dim():
            view = view.unsqueeze(dim).expand(*view.shape[:dim], draw.randint(1, 3), *view.shape[dim:])
        elif change == "transpose":
            view = view.transpose(dim, -1)
        else:
            view = view[(slice(None),) * dim + (slice(draw.randrange(view.shape[dim]), None, draw.randint(1, 2)),)]
    return view


@on_gpu
def test_the_copied_bytes_expand_to_the_argument():
    draw, in_place = random.Random(0), 0
    for _ in range(500):
        view = random_view(draw)
        description, size, [(part, copied, offset)] = lay_out(b"", [Check(view, None, "index", "index", "", 0, 9)])
        [(_, shape)] = marshal.loads(description)[2]
        flat = part.as_strided((copied // part.itemsize,), (1,)).cpu()
        assert torch.equal(flat.view(shape).expand(view.shape), view.cpu()), (view.shape, view.stride())
        assert offset >= len(description) and offset + copied <= size and size % 16 == offset % 16 == 0
        in_place += part is view and not view.is_contiguous()
    assert in_place > 50
