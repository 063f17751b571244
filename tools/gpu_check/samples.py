"""PyTorch's own valid samples must never be stopped."""

from __future__ import annotations

import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db

from cudadoc.selfcheck import row
from cudadoc.selfcheck.trials import Shell
from cudadoc.support import faults
from tests.capture.rules.test_opinfo import NAMES, outcome

MOST_SAMPLES = 20  # pooling has thousands


def never_stopped(options: dict[str, bool], deterministic: bool, every: int) -> None:
    warnings.simplefilter("ignore")
    torch.use_deterministic_algorithms(deterministic, warn_only=True)
    shell, count, wrong = Shell(snapshot=False, **options), 0, []
    for info in [info for info in op_db if NAMES.search(info.name)][::every]:
        dtype = torch.float32 if torch.float32 in info.supported_dtypes("cuda") else torch.int64
        samples = list(info.sample_inputs("cuda", dtype, requires_grad=info.supports_autograd and dtype != torch.int64))
        samples = samples[:: len(samples) // MOST_SAMPLES + 1]
        shell.variables.update(outcome=outcome, operator=info.op, samples=samples)
        error = shell.run("for sample in samples:\n    outcome(operator, sample, lambda: None)")
        count += len(samples)
        if error or shell.finding:
            wrong.append(f"{info.name}: {shell.finding.bad_values if shell.finding else error}")
    wrong += [fault.partition("\n")[0] for fault in faults.recent()]
    mode = ("the guard" if options.get("guard") else "protection") + (
        ", in deterministic mode" if deterministic else ""
    )
    row(f"OpInfo's samples under {mode}", not wrong, "; ".join(wrong) or f"none of {count:,} was stopped")
