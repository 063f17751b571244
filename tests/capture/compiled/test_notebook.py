"""`torch.compile` on the GPU, in a real kernel."""

import pytest

from tests.kernel import LOAD_PROTECTED as LOAD

pytestmark = pytest.mark.colab

MODEL = """import torch, torch.nn.functional as F
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.buckets = torch.nn.Embedding(50, 4), torch.nn.Embedding(7, 4)
    def forward(self, ids, labels, times):
        hidden = self.tokens(ids)
        hidden = hidden + self.buckets((times * 0.5).long())
        return F.cross_entropy(hidden, labels)
net = Net().cuda()
model = torch.compile(net)
def step(ids=(1, 2), labels=(0, 3), times=(0.0, 1.0)):
    loss = model(*(torch.tensor(values, device="cuda") for values in (ids, labels, times)))
    loss.backward()
    return loss.item()
first = step()"""
WRAPPED = "hasattr(torch._dynamo.output_graph.OutputGraph.call_user_compiler, '__wrapped__')"


@pytest.mark.thorough_on_colab
def test_a_compiled_model_from_loading_to_a_real_assert(needs_gpu, start_notebook):
    notebook = start_notebook(preloaded=False)
    notebook.ok(LOAD, "import sys, torch\nassert 'torch._dynamo' not in sys.modules", MODEL)

    for arguments, code, value, bound in [
        ("ids=(1, 50)", "hidden = self.tokens(ids)", 50, 50),
        ("labels=(0, 4)", "return F.cross_entropy(hidden, labels)", 4, 4),
    ]:
        result = notebook.run(f"step({arguments})")
        report = notebook.report()
        finding = report["finding"]
        assert "device-side assert" in result.error and report["context"] == "alive"
        assert (finding["site"]["code"], finding["bad_values"], finding["bound"]) == (code, [value], bound)
        assert finding["valid"]["low"] == 0 and finding["device"] == "cuda:0"
        assert report["error"]["site"]["code"] == code and "cudadoc/capture" not in result.tracebacks[-1]

    # Before torch 2.13, Inductor counts a negative id from the end, and such a program must still run.
    wraps = notebook.value("torch.__version__ < '2.13'")
    assert (notebook.run("step(ids=(1, -1))").error is None) == wraps

    notebook.run("%%cudadebug\nstep(times=(0.0, 14.0))")
    finding = notebook.report()["finding"]
    assert "self.buckets" in finding["site"]["code"] and (finding["bad_values"], finding["bound"]) == ([7], 7)

    notebook.ok("assert step() == first", "%unload_ext cudadoc", f"assert step() == first and not {WRAPPED}", LOAD)
    assert "cudadoc stopped" in notebook.run("step(ids=(1, 50))").error
    assert notebook.value("torch._dynamo.utils.counters['stats']['unique_graphs']") == 1

    result = notebook.run("step(times=(0.0, 14.0))")
    report = notebook.report()
    assert report["context"] == "lost" and not report["finding"]
    assert report["error"]["site"]["code"] != "def forward(self, ids, labels, times):"
    notes = " ".join(report["notes"])
    assert "buckets.num_embeddings" in notes and "tokens" not in notes


def test_the_recorder_sees_a_compiled_graphs_inputs(notebook):
    notebook.ok(LOAD + "\n%config CudaDoc.protect = False", MODEL)
    notebook.run("step(labels=(0, 4))")
    report = notebook.report()
    assert report["context"] == "lost" and report["finding"]["bad_values"] == [4]
    assert report["finding"]["site"]["code"] == "return F.cross_entropy(hidden, labels)"
    assert notebook.report("replay")["replay"]["state"] == "reproduced"
