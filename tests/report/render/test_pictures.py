"""A picture tells the truth about its tensor, and its size does not depend on the tensor's."""

import base64
import io
import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cudadoc.capture.evidence.picture import name_tokens
from cudadoc.report.picture import Plane
from cudadoc.report.render import to_html, to_text
from cudadoc.report.render.neighbours import around
from cudadoc.report.render.pictures import explored
from tests.report.render import samples
from tests.report.render.hostile import Page
from tests.report.render.samples import randint, report_on

SHAPES = st.lists(st.integers(1, 14), min_size=1, max_size=4).filter(lambda shape: math.prod(shape) > 1)
INTEGERS = [-(2**63), -100, -1, 0, 3, 9, 10, 255, 2**63 - 1]
REALS = [-math.inf, -3e38, -1e-30, 0, 0.5, 1, 1.0000001, 7, 3e38, math.inf, math.nan]


@st.composite
def tensors_and_reports(draw):
    shape = draw(SHAPES)
    dtype = draw(st.sampled_from([torch.int64, torch.uint8, torch.float32, torch.float16, torch.bfloat16]))
    pool = draw(st.lists(st.sampled_from(REALS if dtype.is_floating_point else INTEGERS), min_size=1, max_size=9))
    values = torch.tensor(pool)[randint(len(pool), *shape)].to(dtype)
    values.view(-1)[draw(st.integers(0, values.numel() - 1))] = 77
    if draw(st.booleans()):
        values = values.transpose(0, -1)
    if dtype.is_floating_point:
        return values, ~((values >= 0) & (values <= 1)), report_on(values, "probability", 0, 1)
    bad = ((values < 0) | (values > 9)) & (values.long() != -100)
    return values, bad, report_on(values, draw(st.sampled_from(["label", "token", "index"])), ignore=-100)


@given(tensors_and_reports())
def test_neighbours_are_the_tensors_own_elements_and_the_histogram_counts_each_once(drawn):
    values, bad, report = drawn
    finding = report.finding
    assert around(finding.picture, finding.bad_positions[0])
    for at in finding.bad_positions[:10]:
        elements = [element for row in around(finding.picture, at) for element in row]
        assert at in [element.position for element in elements]
        for element in elements:
            actual = values[tuple(element.position)].item()
            assert element.bad == bad[tuple(element.position)]
            if isinstance(actual, int):
                assert int(element.text) == actual
            else:
                assert float(element.text) == pytest.approx(actual, rel=1e-3, nan_ok=True)
    bars = report.finding.picture.bars
    assert sum(bar.count for bar in bars) == values.numel()
    assert sum(bar.count for bar in bars if bar.state == "bad") == bad.sum()


def images(html):
    sources = Page(html).attribute("src")
    return [Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))).convert("RGBA") for source in sources]


def lit(image):
    """The x and y of each red pixel, as fractions of the image's size."""
    pixels = torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8).view(image.height, image.width, 4)
    y, x = ((pixels[..., 0] > 200) & (pixels[..., 1] < 80) & (pixels[..., 3] == 255)).nonzero().T
    return x / image.width, y / image.height


@pytest.mark.parametrize("shape", [(1_000_000,), (1000, 1000), (4, 500, 500), (250, 4000), (40, 1, 100, 250)])
@pytest.mark.parametrize("flat", [0, 654_321, 999_999])
def test_one_bad_element_in_a_million_is_visible(shape, flat):
    values = randint(10, *shape)
    values.view(-1)[flat] = 10
    html = to_html(report_on(values))
    (image,) = images(html)
    x, y = lit(image)
    assert len(x) >= 60
    assert x.mean() == pytest.approx(flat % shape[-1] / shape[-1], abs=0.08)
    if len(shape) > 1:
        assert y.mean() == pytest.approx(flat // shape[-1] % shape[-2] / shape[-2], abs=0.08)
    (bar,) = [found["style"] for _, found in Page(html).elements if found.get("title") == "10: 1 element"]
    assert "height:5px" in bar


@pytest.mark.parametrize("kind", ["label", "token", "index"])
@pytest.mark.parametrize("shape", [(500_000,), (700, 700), (32, 128, 128), (300, 40, 40), (2, 3, 2, 3, 2, 3, 40, 40)])
@pytest.mark.parametrize("bad_share", [0.0005, 0.5])
def test_a_report_stays_under_200_kb(shape, kind, bad_share):
    huge = 2**62
    values = randint(huge, *shape)
    values[randint(10_000, *shape).flip(0) < bad_share * 10_000] *= -1
    report = report_on(values, kind, 0, huge)
    name_tokens(report.finding.picture, lambda number: '"表' * 500)
    stored = {"text/plain": to_text(report), "text/html": to_html(report), "json": report.to_dict()}
    as_in_a_notebook = json.dumps({"cells": [{"outputs": [{"data": stored}]}]}, indent=1, ensure_ascii=False)
    assert len(as_in_a_notebook.encode()) < 200_000


@pytest.mark.parametrize(
    ("sample", "kind"), [(samples.labels, "strip"), (samples.tokens, "tokens"), (samples.mask, "mask")]
)
def test_the_picture_suits_the_data(sample, kind):
    assert sample().finding.picture.kind == kind


def test_a_mask_shows_the_slice_with_the_bad_pixels():
    text = Page(to_html(samples.mask())).text
    assert "target[2, :, :]: 6 bad" in text and "target[0, :, :]" not in text


def test_a_long_strip_is_cut_around_the_bad_element():
    titles = Page(explored(samples.needle().finding, [654_321])).attribute("title")
    assert 9 <= len(titles) <= 20
    assert abs(titles.index("[654321]") - len(titles) // 2) <= 1


def test_a_tokenizer_that_raises_leaves_the_id():
    report = report_on(torch.tensor([1, 2, 50]), "token")
    name_tokens(report.finding.picture, ["a", "b", "c"].__getitem__)
    assert "1 'b'  2 'c'  >50<" in to_text(report)


@pytest.mark.parametrize("plane", [Plane([], 1, 2, 2, "!"), Plane([], 1, 2, 2, "AAAA"), Plane([], 1, 10**9, 9, "")])
def test_a_damaged_plane_is_left_out(plane):
    assert "<img" not in explored(samples.mask().finding, None, plane)


def test_sketching_ignores_the_default_device():
    values = samples.randint(12, 20, 20)
    expected = report_on(values).finding.picture
    with torch.device("meta"):
        assert report_on(values).finding.picture == expected
