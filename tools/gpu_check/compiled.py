"""`torch.compile` with its default backend, which on a real GPU is Inductor and Triton."""

from __future__ import annotations

from cudadoc import last_report
from cudadoc.capture import context
from cudadoc.selfcheck import row
from cudadoc.selfcheck.trials import Shell

from .forks import first_line, forked, was_stopped

# Each is valid for ids below 50.
CALLS = {
    "embedding": "F.embedding(ids, table)",
    "cross_entropy": "F.cross_entropy(table.t()[: len(ids)] * 2, ids)",
    "gather": "table.gather(0, ids[:, None])",
    "index": "table[ids]",
    "index_select": "table.index_select(0, ids)",
    "index_add": "table.index_add(0, ids, table[: len(ids)] * 2)",
    "embedding_bag": "F.embedding_bag(ids.view(-1, 4), table.detach()) + table[0]",
    "cut rows": "F.embedding(ids, table.detach()).narrow(0, 0, 7).sum() + table[0]",
    "label smoothing": "torch.full_like(table[:40, :50], 0.01).scatter_(1, ids[:, None], 0.5) * table[0, 0]",
    "one_hot": "F.one_hot(ids, 50) * table[:, 0]",
}
_CELL = """
table, good = torch.randn(50, 64, device="cuda", requires_grad=True), torch.arange(40, device="cuda")
def loss(table, ids):
    result = {call}
    return result.square().sum()
compiled = torch.compile(loss, **{options})
def step(ids, function=compiled):
    table.grad = None
    value = function(table, ids)
    value.backward()
    return value.item(), table.grad.clone()
"""


def check(name: str, options: dict[str, object]) -> None:
    title = f"Compiled `{name}`" + "".join(f", {option}={value}" for option, value in options.items())
    cell = _CELL.format(call=CALLS[name], options=options)
    for value in (50, -1):
        ran = forked(_try, cell, value)
        if ran.status:
            row(f"{title}, given {value}", False, ran.ending())
            continue
        stopped, line, killed, said = ran.value
        fate = f"asserts: {ran.assertion_text()} {said}" if killed else "goes on"
        good = stopped == bool(killed) and (not stopped or line == f"result = {CALLS[name]}")
        row(f"{title}, given {value}", good, f"{f'Stopped at `{line}`' if stopped else 'Not stopped'}. The GPU {fate}")


def _try(cell: str, value: int) -> tuple[bool, str | None, str, str]:
    shell = Shell(snapshot=False)
    shell.ok(
        cell, "for _ in range(3):\n    torch.testing.assert_close(step(good), step(good, loss), rtol=1e-4, atol=1e-4)"
    )
    shell.ok(f"bad = good.clone(); bad[7] = {value}")
    raised = shell.run("step(bad);")
    stopped = was_stopped(raised)
    if raised and not stopped and not context.failure():
        raise raised
    line = shell.finding and shell.finding.site.code
    if stopped:
        shell.ok("step(good);", "%config CudaDoc.protect = False")
        shell.run("step(bad);")
    report = last_report()
    said = f"The report finds {shell.finding.call}." if shell.finding else " ".join(report.notes) if report else ""
    return stopped, line, first_line(context.failure()), said


def triton_kernel() -> None:
    """Nothing can stop a hand-written kernel, so the end of the cell must notice it."""
    shell = Shell()
    shell.ok(
        "import triton\nimport triton.language as tl\n"
        "@triton.jit\ndef positive(values):\n    tl.device_assert(tl.load(values + tl.arange(0, 8)) > 0, 'positive')"
    )
    raised = shell.run("positive[(1,)](torch.zeros(8, device='cuda'), debug=True);")
    report = last_report()
    good = report is not None and report.context == "lost" and report.finding is None
    row("An assert in a Triton kernel is reported, and no call is blamed", good, report.notes if report else raised)
