"""The cards of samples, and the library's line beside the user's."""

import base64
import importlib.util
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cudadoc.report import Error, Finding, Origin, Report, Sample, Site
from cudadoc.report.render import to_html, to_markdown, to_text
from tests.kernel import LOAD_PROTECTED
from tests.report.render import samples
from tests.report.render.hostile import TEXT, Page

Image.new("RGB", (2, 1), "red").save(PNG_FILE := io.BytesIO(), "PNG")
PIXELS = base64.b64encode(PNG_FILE.getvalue()).decode()
INSTALLED = "/env/lib/python3.11/site-packages"


def report_with(*shown_samples):
    finding = Finding("op", "f", "recorded", Site("", 1), origin=Origin(shown_samples=list(shown_samples)))
    return Report(Error("E", ""), finding)


def cards_html(*shown_samples):
    """The HTML without the folded sections, one of which repeats the report as Markdown."""
    return to_html(report_with(*shown_samples)).partition('<div style="margin-top:8px"><details')[0] + "</div>"


def test_a_card_shows_its_fields_everywhere_and_its_thumbnail_in_html():
    sample = Sample(4, {"text": "a <b>bold</b> claim\nand more"}, thumbnail=PIXELS)
    page = Page(cards_html(sample))
    assert page.attribute("src") == [f"data:image/png;base64,{PIXELS}"]
    for text in (page.text, to_text(report_with(sample)), to_markdown(report_with(sample))):
        assert "Sample 4" in text and r"text: a <b>bold</b> claim\nand more" in text


@given(TEXT, st.dictionaries(TEXT, TEXT, max_size=2), TEXT)
def test_a_samples_text_stays_text(row, parts, tail):
    page = Page(cards_html(*(Sample(4, parts, row=row, thumbnail=png) for png in (PIXELS, tail, PIXELS + tail))))
    assert page.tags <= {"div", "span", "code", "img", "strong"} and not page.unclosed
    assert set(page.attribute("src")) == {f"data:image/png;base64,{PIXELS}"}


def test_cards_stay_small_whatever_the_samples_hold():
    sample = Sample(4, {f"text {n}": "x" * 100_000 for n in range(20)}, thumbnail="iVBORw0KGgo" + "A" * 20_000)
    assert len(cards_html(*[sample] * 100)) < 110_000


def test_a_call_inside_a_library_is_shown_beside_the_users_line():
    report = samples.labels()
    processor = "RepetitionPenaltyLogitsProcessor.__call__"
    report.finding.frames = [
        Site("result = decode(ids)", 70, file=f"{INSTALLED}/transformers/generation/utils.py", function="generate"),
        Site("score = gather(ids)", 9, file=f"{INSTALLED}/transformers/generation/scores.py", function=processor),
        Site("return torch.gather(x)", 5, file=f"{INSTALLED}/torch/nn/functional.py", function="gather"),
    ]
    for text in (to_text(report), to_markdown(report).partition("<details>")[0]):
        assert f"transformers/generation/scores.py, line 9, in {processor}" in text and "score = gather(ids)" in text
        assert INSTALLED not in text and "decode(ids)" not in text and "functional.py" not in text
    assert processor in Page(to_html(report)).text.partition("Library frames")[0]


def test_torchs_own_frames_stay_folded():
    assert "loss.py" not in to_text(samples.mask())


def test_a_token_of_white_space_is_visible():
    report = samples.tokens()
    report.finding.picture.tokens.update({"0": "  ", "1": "\n", "2": " there", "3": "\t"})
    text = Page(to_html(report)).text
    assert all(shown in text for shown in ("␣␣0", r"\n1", " there2", r"\t3"))


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
def test_generate_names_the_repetition_penalty(needs_gpu, start_notebook):
    notebook = start_notebook(USE_HUB_KERNELS="NO", HF_HUB_OFFLINE="1")
    model = """
import torch
from transformers import GPT2Config, GPT2LMHeadModel
gpt = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=1)).cuda().eval()
prompt = torch.tensor([[3, -200, 7]]).cuda()
embedded = gpt.transformer.wte(prompt.clamp(min=0))"""
    call = "gpt.generate(prompt, inputs_embeds=embedded, repetition_penalty=1.2, max_new_tokens=1)"
    notebook.ok(LOAD_PROTECTED, model)
    text = notebook.run(call).bundles[0]["text/plain"]
    assert text.index("-200") < text.index(call) < text.index("in RepetitionPenaltyLogitsProcessor.__call__")
