"""%%cudadebug and %cudadoc, and life among IPython's other features."""

import re

import pytest

from tests.kernel import LOAD

SETUP = "table = torch.randn(5, 2).cuda()\nrows = torch.tensor([1, 7]).cuda()"


@pytest.fixture
def watching(guarded):
    guarded.ok("%config CudaDoc.guard = False", SETUP)
    return guarded


@pytest.mark.parametrize("head", ["%%cudadebug", "\n%%cudadebug\n", "%%cudadebug\n%%time", "%%time\n%%cudadebug"])
@pytest.mark.colab
def test_cudadebug_stops_the_call_at_the_editors_line(watching, head):
    cell = f"{head}\nbefore = 1\npicked = table[rows]\nafter = 1"

    site = watching.run(cell).reports[0]["finding"]["site"]

    assert (site["code"], site["line"]) == ("picked = table[rows]", head.count("\n") + 3)
    assert watching.value("['before' in dir(), 'after' in dir(), rows.tolist()]") == [True, False, [1, 7]]
    assert watching.value("__import__('cudadoc').status()") == "watching"


@pytest.mark.colab
def test_cudadebug_leaves_an_ordinary_cell(watching):
    awaited = watching.ok("%%cudadebug\nimport asyncio\nawait asyncio.sleep(0)\n6 * 7")
    failing = watching.send("%%cudadebug\n\ntable[rows]", stop_on_error=True)
    queued = watching.send("pass", stop_on_error=True)
    result = watching.wait(failing)

    assert awaited.shown == "42"
    assert result.error.startswith("BadValueError")
    assert re.search(r"-> 3 table\[rows\]", re.sub("\x1b\\[[0-9;]*m", "", result.tracebacks[0]))
    assert watching.wait(queued).error.startswith("aborted")


@pytest.mark.colab
def test_cudadebug_guards_a_cell_that_a_converted_notebook_passes_to_it(watching):
    result = watching.run("get_ipython().run_cell_magic('cudadebug', '', 'table[rows]')")

    assert [report["finding"]["evidence"] for report in result.reports] == ["guarded"]


def test_cudadebug_works_with_no_gpu_and_can_be_replayed(start_notebook):
    notebook = start_notebook(CUDA_VISIBLE_DEVICES="")
    notebook.ok(LOAD, "import torch\nlabels = torch.tensor([0, 3])")
    assert "no state is saved" in notebook.ok("%cudadoc restore").text

    result = notebook.run("%%cudadebug\nlabels += 1\ntorch.nn.functional.cross_entropy(torch.randn(2, 4), labels)")
    report = notebook.report("replay")

    assert result.reports[0]["finding"]["bad_values"] == [4]
    assert report["finding"]["origin"]["trail"][-1]["site"]["code"] == "labels += 1"


@pytest.mark.colab
def test_the_status_the_usage_and_explain(watching):
    log = "Loss.cu:250: nll_loss_forward_reduce_cuda_kernel_2d: block: [0,0,0], thread: [3,0,0] "
    log += "Assertion `t >= 0 && t < n_classes` failed."

    assert "cudadoc is watching" in watching.ok("%cudadoc").text
    assert "nothing has failed" in watching.ok("%cudadoc replay").text
    for wrong in ("%cudadoc wrong", "%cudadoc restore --all", "%cudadoc scan {1 / 0}", "%%cudadoc replay\nx"):
        assert "Use %cudadoc, %cudadoc replay" in watching.run(wrong).text
    assert "cross_entropy" in watching.ok(f"%%cudadoc explain\n{log}").text


@pytest.mark.colab
def test_loading_twice_autoreload_and_unloading(watching):
    def footprint():
        hooks = "[len(get_ipython().events.callbacks[name]) for name in ('pre_run_cell', 'post_run_cell')]"
        wrapped = "__import__('cudadoc').capture.intercept._interceptor is not None"
        return watching.value(f"[{hooks}, len(get_ipython().input_transformers_cleanup), {wrapped}]")

    loaded = footprint()
    watching.ok("%load_ext cudadoc", "%reload_ext cudadoc")
    assert footprint() == loaded

    watching.ok("%unload_ext cudadoc")
    assert footprint() == [[count - 1 for count in loaded[0]], loaded[1] - 1, False]
    assert "not found" in watching.run("%%cudadebug\npass").text
    assert watching.value("__import__('cudadoc').status()") == "off"

    watching.run("%load_ext autoreload\n%autoreload 2")  # that of IPython 7 cannot be imported on Python 3.13
    watching.ok("%load_ext cudadoc")
    assert len(watching.run("%%cudadebug\ntable[rows]").reports) == 1
    watching.run("%autoreload 0")
