"""The `cudadoc run` line for a cell's shell command, and the reader of a running program's output."""

import sys
import tracemalloc
from unittest import mock

import pytest

from cudadoc.logs import explain_text
from cudadoc.notebook import shell_output, stream_tap
from cudadoc.notebook.extension import runs_program
from cudadoc.notebook.shell_output import lines_with_cudadoc
from tests.logs.samples import ERROR, LABELS, TRACEBACK

LINES = {
    "!python train.py --lr {lr} --out $out": "!cudadoc run train.py --lr {lr} --out $out",
    "for n in (1, 2):\n    ! python3 'my train.py' {n}": "!cudadoc run 'my train.py' {n}",
    "!python -m birds.fit 2>&1 | tee log": "!cudadoc run -m birds.fit 2>&1 | tee log",
    "!cd w && CUDA_VISIBLE_DEVICES=0 python a.py": "!cd w && CUDA_VISIBLE_DEVICES=0 cudadoc run a.py",
    "!python run.py \\\n  --epochs 3": "!cudadoc run run.py \\\n  --epochs 3",
    "!python -u a.py": "!python -u -m cudadoc run a.py",
    "!{sys.executable} a.py": "!{sys.executable} -m cudadoc run a.py",
    "!/opt/env/bin/python3.11 a.py": "!/opt/env/bin/python3.11 -m cudadoc run a.py",
    "!torchrun --nproc-per-node 2 a.py b.py": "!torchrun --nproc-per-node 2 -m cudadoc run a.py b.py",
    "!accelerate launch a.py": "!accelerate launch -m cudadoc run a.py",
    "!python -m pip install x && python a.py": "!python -m pip install x && cudadoc run a.py",
    "%%time\n!python a.py": "!cudadoc run a.py",
    "%%bash\npython a.py": "!cudadoc run a.py",
    "%%shell\ncd w\n# python old.py\npython a.py": "cudadoc run a.py",
    "!python -c 'import a'": None,
    "!cudadoc run a.py": None,
    "!python -m cudadoc run a.py": None,
    "!echo python a.py": None,
    "!bash train.sh": None,
    "subprocess.run(['python', 'a.py'])": None,
}


@pytest.mark.parametrize("cell", LINES)
def test_the_line_to_run(cell):
    assert runs_program(cell)
    assert list(lines_with_cudadoc(cell)) == list(filter(None, [LINES[cell]]))


def test_an_ordinary_cell_runs_no_program():
    assert not runs_program("%%time\nif a != b:\n    print('python a.py!')")
    assert not runs_program("!cudadoc explain train.log")


class KernelStream:
    pub_thread = None

    def write(self, text):
        return len(text)


def tapped(pieces):
    """Returns what the tap has kept of these writes."""
    with mock.patch("sys.stdout", KernelStream()):
        stream_tap.listen(afresh=True)
        for piece in pieces:
            sys.stdout.write(piece)
        stream_tap.stop()
    return stream_tap.printed()


@pytest.mark.parametrize("piece", [100, 70_001])
def test_an_assert_is_found_amid_megabytes_of_output(piece):
    progress = "step 1: loss 0.3\n" * 80_000
    text = progress + LABELS * 1500 + TRACEBACK + ERROR + progress
    result = explain_text(tapped(text[start : start + piece] for start in range(0, len(text), piece)))
    assert (result.count, result.site.line, result.ops[0]) == (7500, 22, "cross_entropy")


def test_output_is_not_hoarded():
    tracemalloc.start()
    kept = tapped(f"\r{step:>1000}" for step in range(20_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4_000_000 and not kept


@pytest.mark.parametrize(
    "text", ["notes.md: what device-side assert triggered means\n", "RuntimeError: CUDA out of memory\nAssertionError"]
)
def test_other_output_is_no_assert(text):
    assert shell_output.explain(None, "!python a.py", tapped(text)) is None


@pytest.mark.parametrize("report", ["cudadoc: embedding got id 9", "step 1\n[rank3]: cudadoc: embedding got id 9"])
def test_a_programs_own_report_is_noticed_however_the_output_is_split(report):
    output = tapped([*report, "\n", "step 1: loss 0.3\n" * 80_000, ERROR])
    assert "!cudadoc show" in shell_output.explain(None, "!python a.py", output)
