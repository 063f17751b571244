"""Programs to resume, and the reference for each: the same program, which skips its bad batches itself."""

import ast

from tests.kernel import LOAD_PROTECTED

TOOLS = f"""{LOAD_PROTECTED}
%config CudaDoc.snapshot = False
%config CudaDoc.replay_seconds = 0
import contextlib, cudadoc, gc, itertools, random, sys, weakref
import numpy as np, torch, torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm"""
SET_UP = """torch.manual_seed(0); random.seed(0); np.random.seed(0); rng = np.random.default_rng(0)
inputs, labels = torch.randn(120, 4), torch.arange(120) % 3
labels[[33, 81]] = 7
data = TensorDataset(inputs, labels)
loader = DataLoader(data, 6, shuffle=True, {options})
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3)).cuda()
opt = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
schedule = torch.optim.lr_scheduler.StepLR(opt, 7, 0.9)
history = []"""
STEP = "loss = F.cross_entropy(model(x.cuda()), y.cuda()); opt.zero_grad(); loss.backward(); opt.step()"
EPOCHS = f"""for epoch in range(2):
    for x, y in loader:  # batches
        {STEP}
        history.append(epoch)"""
STATE = """[history, schedule.last_epoch, [each.tolist() for each in model.state_dict().values()], model.training,
    [each['momentum_buffer'].tolist() for each in opt.state.values()], torch.is_grad_enabled(),
    torch.rand(1).item(), torch.rand(1, device='cuda').item(), random.random(), np.random.rand()]"""


def set_up(options=""):
    return SET_UP.format(options=options)


def skipping(cell):
    """Puts the body of each loop that is marked `# batches` in `try: ... except StoppedCallError: continue`."""
    lines = [line for line in cell.splitlines() if not line.startswith("%%")]
    tree = ast.parse("\n".join(line.replace("%who_ls", "pass") for line in lines))
    for node in ast.walk(tree):
        if isinstance(node, ast.For | ast.While) and "# batches" in lines[node.lineno - 1]:
            handler = ast.parse("try: pass\nexcept cudadoc.StoppedCallError: continue").body[0]
            handler.body, node.body = node.body, [handler]
    return ast.unparse(tree)


def stop(notebook, *cells):
    """Runs cells, of which the last must be stopped. Returns what the report says of a resume."""
    notebook.ok(*cells[:-1])
    result = notebook.run(cells[-1])
    assert result.tracebacks and result.reports, result.error
    return notebook.report()["resume"]


def expected(notebook, *cells, state=STATE):
    notebook.ok(*map(skipping, cells))
    return notebook.value(state)


def assert_resumes(notebook, *cells, between=(), state=STATE):
    """One resume must end where the reference does. Returns the result of its cell."""
    reference = expected(notebook, *cells, state=state)
    assert stop(notebook, *cells) == {"state": "offered", "detail": None, "skipped": []}
    for cell in between:
        notebook.run(cell)
    result = notebook.ok("%cudadoc resume")
    assert notebook.report()["resume"]["state"] == "done", result.text
    assert notebook.value(state) == reference
    return result
