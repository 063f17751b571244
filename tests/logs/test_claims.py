"""What an explanation says, and what it must not."""

import bz2
import gzip
import io
import json
import lzma
import random
import subprocess
import sys

import pytest

from cudadoc.capture.errors import stopped_call
from cudadoc.cli import main
from cudadoc.logs import explain_stream, explain_text
from cudadoc.logs.table import CHECKS
from tests.logs.samples import BACKWARD, ERROR, LABEL, LABELS, NATIVE, NOTEBOOK, SAMPLES, TRACEBACK, ranked, threads


def said(log):
    return " ".join(explain_text(log).to_text().split())


def test_thousands_of_lines_fold_into_one_statement():
    text = said(LABELS * 600 + TRACEBACK + ERROR)
    assert text.startswith("A class label is negative, or not below the number of classes")
    assert "reported 3,000 times" in text
    assert "nn.CrossEntropyLoss" in text
    assert "probably innocent: it waits for the GPU" in text
    assert "cudadoc run SCRIPT" in text


def test_a_log_without_a_kernel_line_names_no_operator_even_if_the_traceback_does():
    result = explain_text(TRACEBACK.replace("loss.item()", "F.cross_entropy(out, y)") + ERROR)
    assert (result.kernel, result.ops, result.calls) == (None, [], [])
    assert "cannot be told" in result.headline


def test_a_traceback_that_ends_in_a_candidate_is_not_called_innocent():
    log = threads(f"{NATIVE}/ScatterGatherKernel.cu:1: operator():", "idx_dim >= 0 && idx_dim < index_size")
    log += TRACEBACK.replace("loss.item()", "F.one_hot(y, 5)") + ERROR
    assert explain_text(log).ops[0] == "one_hot"
    assert "innocent" not in said(log)


def test_an_error_raised_in_backward_does_not_move_the_kernel_there():
    result = explain_text(LABELS + BACKWARD + ERROR)
    assert (result.backward, result.raised_in_backward) == (False, True)


def test_an_extension_that_copied_pytorchs_words_is_not_taken_for_pytorch():
    result = explain_text(threads("/w/flock/csrc/loss.cu:9: flock_loss:", LABEL))
    assert (result.ops, result.calls) == (["flock_loss"], [])


def test_the_failing_rank_is_followed_through_interleaved_tracebacks():
    peer = TRACEBACK.replace("22", "99") + "RuntimeError: Connection closed by peer\n"
    lines = zip(ranked(TRACEBACK + ERROR, 2).splitlines(), ranked(peer, 0).splitlines(), strict=False)
    result = explain_text(ranked(LABELS, 2) + "".join(f"{own}\n{other}\n" for own, other in lines))
    assert (result.ranks, result.site.line) == ([2], 22)


@pytest.mark.parametrize(("error", "status"), [("device-side assert triggered", "assert"), ("unknown error", "other")])
def test_an_error_that_only_nccls_watchdog_saw(error, status):
    result = explain_text(
        f"[PG ID 0 Rank 5] Process group watchdog thread terminated with exception: CUDA error: {error}"
    )
    assert (result.status, result.error, result.ops) == (status, f"CUDA error: {error}", [])
    assert ("The error was raised on rank 5." in result.notes) == (status == "assert")


@pytest.mark.parametrize(
    ("frames", "line"),
    [
        ("│ /w/fit.py:22 in epoch     │\n│   21 │   step()   │\n│ ❱ 22 │   loss.item()   │\n╰────╯\n", 22),
        ("fit.py:9: in test\n    epoch()\nfit.py:22: in epoch\n    loss.item()\nE   ", 22),
        ("fit.py:9: in test\n    epoch()\n_ _ _\n\n    def epoch():\n>       loss.item()\nE       ", None),
    ],
    ids=["rich", "pytest_short", "pytest_long"],
)
def test_other_tracebacks_give_the_right_line_or_none(frames, line):
    site = explain_text(frames + ERROR).site
    assert (site and (site.line, site.code)) == (line and (line, "loss.item()"))


def test_a_call_that_cudadoc_stopped_is_no_dead_gpu():
    error = stopped_call("cross_entropy got label 9, but the model has 5 classes")
    log = f"{TRACEBACK}cudadoc.{type(error).__name__}: {error}\n"
    result = explain_text(log)
    assert (result.status, result.site.line) == ("stopped", 22)
    assert "got label 9" in result.error and "innocent" not in said(log)
    later = explain_text(log + LABELS + TRACEBACK.replace("22", "40") + ERROR)
    assert (later.status, later.site.line) == ("assert", 40)


def test_a_second_kernel_is_mentioned_after_the_first():
    log = SAMPLES["thc"].text + LABELS
    assert explain_text(log).ops[0] == "embedding"
    assert "nll_loss_forward_reduce_cuda_kernel_2d failed too" in said(log)


def test_a_compiled_kernel_gives_its_bound():
    assert explain_text(SAMPLES["triton"].text).bound == 900


@pytest.mark.parametrize("rest", ["", "], 3]}", "]}]}]"])
def test_a_damaged_notebook_is_read_as_plain_text_and_that_is_said(rest):
    start = '{"cells": [{"outputs": [' + json.dumps({"text": LABELS})
    assert explain_text(start + rest).count == 5
    assert "damaged or cut short" in said(start + rest)
    assert "damaged" not in said(start + "]}]}")


def test_a_saved_notebook_error_is_read():
    error = {"ename": "AcceleratorError", "evalue": "CUDA error: device-side assert triggered"}
    error |= {"output_type": "error", "traceback": [f"\x1b[31m{line}\x1b[39m" for line in NOTEBOOK.splitlines()]}
    result = explain_text(json.dumps({"cells": [{"outputs": [error]}]}))
    assert (result.site.cell, result.site.code) == (6, "seen += loss.item()")
    assert "%load_ext cudadoc" in result.next_steps[0]


@pytest.mark.parametrize(
    ("content", "status"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf \r\n", "empty"),
        (gzip.compress(bytes(range(256))), "binary"),
        (bz2.compress(random.Random(0).randbytes(2000)), "binary"),
        (bytes(range(256)) * 20, "binary"),
        (b"epoch 1: loss 0.3\nAssertionError: shapes differ\n", "unrelated"),
        (b"python: ../src/tree.c:41: grow: Assertion `depth > 0' failed.\n", "unrelated"),
        (b'if "device-side assert triggered" in str(error):\n', "unrelated"),
        (json.dumps({"cells": [{"source": [LABELS], "outputs": []}]}).encode(), "unrelated"),
        (ERROR.replace("device-side assert triggered", "invalid device ordinal").encode(), "other"),
        (b"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n", "other"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_an_assert_blames_nothing(content, status):
    result = explain_stream(io.BytesIO(content))
    assert (result.status, result.kernel, result.ops) == (status, None, [])
    assert result.next_steps


def test_every_text_in_the_table_leads_to_its_own_row():
    for check in CHECKS:
        for text in check.texts:
            log = threads(f"{NATIVE}/{(*check.files, 'Other')[0]}.cu:1: operator():", text)
            assert explain_text(log).condition == check.condition, text
        assert len(check.ops) <= 8


@pytest.mark.parametrize(
    ("file", "text", "op"),
    [
        ("EmbeddingBag", "end >= begin", "embedding_bag"),
        ("Repeat", "repeat >= 0", "repeat_interleave"),
        ("MultinomialKernel", "!(val < zero)", "multinomial"),
        ("Distributions", "lambda >= 0", "poisson"),
        ("TensorCompare", "", "index_put"),
        ("TensorCompare", "my own message", "_assert_async"),
        ("NanCheck", "!isnan(data[i])", "nccl_collective"),
    ],
)
def test_a_common_text_counts_only_in_its_own_file(file, text, op):
    here, elsewhere = (explain_text(threads(f"{NATIVE}/{name}.cu:1: operator():", text)) for name in (file, "Other"))
    assert (here.ops[0], bool(here.condition), elsewhere.condition) == (op, True, None)


def test_exit_statuses(tmp_path, capsys):
    (tmp_path / "bad.log").write_text(LABELS)
    (tmp_path / "good.log").write_text("done")
    assert main(["explain", "--json", str(tmp_path / "bad.log")]) == 0
    assert json.loads(capsys.readouterr().out)["format"] == 1
    assert [main(["explain", str(tmp_path / name)]) for name in ("good.log", "none.log", ".")] == [1, 2, 2]


@pytest.mark.parametrize("compress", [gzip.compress, lzma.compress])
def test_a_damaged_compressed_log_is_named_as_such(tmp_path, capsys, compress):
    whole, path = compress(LABELS.encode()), tmp_path / "log"
    for content in (whole[:8], whole[:-20], whole[:30] + bytes(20) + whole[50:]):
        path.write_bytes(content)
        assert main(["explain", str(path)]) == 2
        assert "damaged or cut short" in capsys.readouterr().err


def test_the_callers_file_stays_open():
    for content in (LABELS.encode(), gzip.compress(LABELS.encode())):
        file = io.BytesIO(content)
        assert explain_stream(file).count == 5
        assert not file.closed


def test_standard_input_is_read_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "cudadoc", "explain"]
    result = subprocess.run(command, input=LABELS, capture_output=True, text=True, check=True)
    assert "class label" in result.stdout
    assert not {line.split()[-1] for line in result.stderr.splitlines()} & {"torch", "IPython", "numpy"}
