"""Every sample gives its answer, however it was saved or pasted."""

import codecs
import gzip
import html
import io
import json
import lzma
import re

import pytest

from cudadoc.logs import explain_stream, reading
from tests.logs.samples import SAMPLES


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines())


def wrapped(width):
    return each_line(lambda line: "\n".join(line[at : at + width] for at in range(0, len(line), width)))


def coloured(escape):
    return lambda text: re.sub(r"\w+", lambda word: f"{escape}[38;5;28m{word[0]}{escape}[0m", text)


def notebook(text):
    decoy = ["# RuntimeError: CUDA error: misaligned address\n"]
    outputs = [
        {"output_type": "display_data", "data": {"image/png": "iVBO" * 30_000}, "metadata": {}},
        {"output_type": "stream", "name": "stderr", "text": text.splitlines(keepends=True)},
    ]
    return json.dumps({"cells": [{"cell_type": "code", "outputs": outputs, "source": decoy}], "nbformat": 4}, indent=1)


BAR = "\r 41%|████▏     | 82/200 [00:09<00:13,  8.71it/s, loss=2.3]"
SHAPES = {
    "as_printed": str,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf16_big_endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf32": lambda text: text.encode("utf-32"),
    "utf16_unmarked": lambda text: text.encode("utf-16-le"),
    "utf16_appended": lambda text: b"started\r\n" * 50 + text.encode("utf-16-le"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip_of_utf16": lambda text: gzip.compress(text.encode("utf-16")),
    "xz": lambda text: lzma.compress(text.encode(), preset=0),
    "invalid_bytes": lambda text: b"\xff\xc3( \x80\n" + text.encode().replace(b"\n", b"\n\xe9\n", 1),
    "colours": coloured("\x1b"),
    "colours_pasted": coloured("\ufffd"),
    "progress_bar": lambda text: BAR * 3000 + text,
    "html": lambda text: "<pre>" + html.escape(text).replace("\n", "<br>") + "</pre>",
    "html_twice": lambda text: html.escape(html.escape(text)),
    "one_line": lambda text: " ".join(text.split()),
    "line_breaks_dropped": lambda text: text.replace("\n", ""),
    "backticks_eaten": lambda text: text.replace("`", ""),
    "quoted": each_line(lambda line: f"> {line}"),
    "timestamps": each_line(lambda line: f"2031-04-05T06:07:08.123Z {line}"),
    "srun": each_line(lambda line: f" 12: {line}"),
    "ray": each_line(lambda line: f"\x1b[36m(Trainer pid=812, ip=10.0.0.4)\x1b[0m {line}"),
    "json_lines": each_line(lambda line: json.dumps({"log": line + "\n", "stream": "stderr"})),
    "one_json_string": lambda text: json.dumps({"stderr": text}),
    "python_repr": repr,
    "notebook": notebook,
    "notebook_cut_short": lambda text: notebook(text).rpartition('"source"')[0],
    "wrapped_at_80": wrapped(80),
    "wrapped_at_120": wrapped(120),
}


def answer(content):
    result = explain_stream(io.BytesIO(content if isinstance(content, bytes) else content.encode()))
    line = result.site and result.site.line
    return result.kernel, next(iter(result.ops), None), result.count, line, result.status, result.backward


@pytest.mark.parametrize("shape", SHAPES)
def test_the_answer_survives(shape):
    answers = {name: answer(SHAPES[shape](sample.text)) for name, sample in SAMPLES.items()}
    assert answers == {name: sample[1:] for name, sample in SAMPLES.items()}


@pytest.mark.parametrize("shape", ["as_printed", "bom", "utf16", "utf16_big_endian", "gzip_of_utf16"])
def test_a_path_outside_ascii_survives(shape):
    content = SHAPES[shape](SAMPLES["current"].text.replace("birds", "Vögel_鳥"))
    result = explain_stream(io.BytesIO(content if isinstance(content, bytes) else content.encode()))
    assert result.site.file == "/home/ada/Vögel_鳥/fit.py"


def test_a_terminal_of_any_width():
    for width in range(60, 200):
        for name, sample in SAMPLES.items():
            assert answer(wrapped(width)(sample.text)) == sample[1:], (name, width)


@pytest.mark.parametrize("shape", ["colours", "utf16", "one_line", "html", "one_json_string"])
def test_it_does_not_matter_where_a_chunk_ends(shape):
    sample = SAMPLES["current"]
    size, unit = len(SHAPES[shape](sample.text)), len(SHAPES[shape]("- " * 2)) - len(SHAPES[shape]("- "))
    for back in range(0, size, size // 40):
        padding = "- " * ((reading.CHUNK - back) // unit)
        assert answer(SHAPES[shape](padding + sample.text + "- " * 300)) == sample[1:], back
