"""Explains a log's facts, and claims no more than they show. Only a kernel's own line can name an operator."""

import re

from ..report.render.words import counted, name_ranks
from . import errors
from .errors import CudaErrorKind
from .evidence import CountedFailure, LogFacts, RaisedError
from .explanation import Explanation
from .kernels import KernelFailure
from .table import COMPILED, by_cpu_error, call_of
from .tracebacks import PrintedTraceback

_BACKWARD_KERNEL = re.compile(r"(?i)backward|_bwd|updateGradInput|accGradParameters|compute_grad")
_FORWARD_KERNEL = re.compile(r"(?i)forward|updateOutput")
_BOUND = re.compile(r"index out of bounds: .* < ([0-9]{1,18})$")
_ONLY_MOVES_DATA = re.compile(r"\.(?:cuda|to)\(|manual_seed|empty_cache|torch\.load\(")
_ONLY_WAITS = re.compile(r"\.(?:item|cpu|tolist|numpy|synchronize)\(|_cuda_synchronize")
# How an operator shows in a line of source, where that is not its name.
_SPELLINGS = {"index": r"\w\[[^\]]*[A-Za-z]", "index_put": r"index_put|\] *[-+*/]?= ", "max_unpool": "max_unpool"}

_RUN = "To get the line and the values, run it again with `cudadoc run SCRIPT`, or `%load_ext cudadoc` in a notebook."
_RESTART = (
    "Restart the notebook's kernel, put `%load_ext cudadoc` first, and run the cells again for the line and values."
)
_GUARD = "To get the sample, run it again with `cudadoc run --guard SCRIPT`, or `%load_ext cudadoc` in a notebook."
RERUN_STEPS = (_RUN, _RESTART)
_FOREIGN_KERNEL = "It is not one of PyTorch's own kernels, so the log does not show which call or input is at fault."
_BLOCKING = "Run it again with {}=1 set before Python starts, so that the traceback stops at the launch."


def diagnose(facts: LogFacts) -> Explanation | None:
    """Returns the explanation, or None if the log shows no failure."""
    kind = next((kind for kind in errors.KINDS if kind in facts.error_kinds), None)
    failures = _distinct_failures(facts)
    first = failures[0] if failures else None
    if first:
        result = _about_kernel(first)
    elif kind:
        unknown = "" if kind in errors.SURVIVABLE else " The operator cannot be told from this log."
        result = Explanation(kind.status, f"{kind.headline}.{unknown}", notes=[kind.meaning])
    else:
        return facts.on_cpu and _about_cpu_error(*facts.on_cpu)

    failed_ranks = first.ranks if first else set()
    telling = (one for one in facts.raised.values() if not (first and one.kind in errors.SURVIVABLE))
    raised = max(telling, key=lambda one: (one.weight, one.rank in failed_ranks), default=None)
    stack = raised.stack if raised else None
    if raised:
        result.error = raised.message
        if first and raised.kind is errors.LIBRARY:
            result.notes.append("The cuBLAS or cuDNN error is a consequence: every GPU call fails after a kernel has.")
    if stack:
        result.site = stack.users or stack.innermost
        result.raised_in_backward = stack.in_backward
    if result.status not in ("other", "stopped"):
        _judge_backward(result, first, raised)
        if stack and result.status != "library":
            result.notes.append(_judge_traceback(result, stack))
    ranks = [one.rank for one in facts.raised.values() if one.rank is not None and one.kind not in errors.SURVIVABLE]
    if ranks and not first:
        result.notes.append(f"The error was raised on {name_ranks(ranks)}.")
    for other in failures[1:4]:
        what = _condition(other.failure) or f"`{other.failure.text}`"
        result.notes.append(f"{_subject(other.failure)} failed too, later in the log: {what}.")
    if facts.aborted and result.status != "other":
        result.notes.append("The process then aborted, as it does when C++ code meets the error while cleaning up.")
    result.next_steps = _next_steps(result, first, kind, stack)
    return result


def _about_cpu_error(message: str, stack: PrintedTraceback | None) -> Explanation:
    check = by_cpu_error(message)
    assert check
    result = Explanation("cpu", _sentence(check.condition), error=message, condition=check.condition)
    result.ops, result.calls = list(check.ops), [call_of(op) for op in check.ops]
    result.site = (stack.users or stack.innermost) if stack else None
    result.notes.append(
        "PyTorch raised this at the call itself, as it does on the CPU, so the traceback can be trusted."
    )
    result.next_steps = [check.advice, _GUARD]
    return result


def _sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."


def _distinct_failures(facts: LogFacts) -> list[CountedFailure]:
    """Returns the distinct failures in the log's order, with damaged copies of a line folded into the intact one."""
    kept: list[CountedFailure] = []
    found = [one for one in facts.failures.values() if one.failure.on_device]
    if not found and errors.ASSERT in facts.error_kinds:  # a kernel did assert, and only an abridged line names it
        found = list(facts.failures.values())
    for one in sorted(found, key=lambda one: one.failure.damage):
        if twin := next((other for other in kept if _is_copy(other.failure, one.failure)), None):
            twin.count += one.count
            twin.ranks |= one.ranks
        elif one.failure.whole or not kept:
            kept.append(one)
    return sorted(kept, key=found.index)


def _is_copy(intact: KernelFailure, other: KernelFailure) -> bool:
    if intact.kind != other.kind:
        return False
    if other.file and (intact.file, intact.line) == (other.file, other.line):
        return True
    same_name = intact.kernel == other.kernel or not other.kernel or not other.file
    return intact.check is not None and intact.check is other.check and same_name


def _about_kernel(first: CountedFailure) -> Explanation:
    failure, check = first.failure, first.failure.check
    result = Explanation(failure.kind, "", kernel=failure.kernel, count=first.count, ranks=sorted(first.ranks))
    result.source = failure.file and f"{failure.file}:{failure.line}"
    result.assertion = first.printed if failure.kind == "assert" else None
    result.condition = _condition(failure)
    if check:
        result.ops = list(check.ops)
        result.calls = [call_of(op) for op in check.ops]
    elif failure.kernel and not failure.kernel.startswith("operator()"):
        result.ops = [failure.kernel]  # nothing is known of what launches it, but its name is what to search for
    if check is COMPILED and (bound := _BOUND.match(failure.text)):
        result.bound = int(bound[1])
        result.condition = f"an index is outside 0 to {result.bound - 1:,} in code that torch.compile generated"

    if failure.kind != "assert":
        fact = f"{_subject(failure)} {result.condition}"
    elif result.condition:
        fact = f"{_subject(failure)} failed an assertion: {result.condition}"
    else:
        fact = f"{_subject(failure)} failed " + (f"the assertion `{failure.text}`" if failure.text else "an assertion")
    result.headline = f"{fact}."
    if failure.recognised and result.condition:
        result.headline = _sentence(result.condition)
    if result.calls:
        origin = f"It is reached by {', '.join(result.calls)}."
    else:
        origin = _FOREIGN_KERNEL if failure.in_pytorch is False else "The log does not show which call launched it."
        result.notes.append(origin)
    result.summary = f"{fact}. {origin}"
    if not failure.on_device:
        result.notes.append("The assertion lacks its block and thread. It is taken to be the kernel's, abridged.")
    if check is COMPILED:
        result.notes.append("A generated kernel fuses several operators, so only their family can be named.")
    if failure.kind == "memory":
        result.notes.append("This is not an assert. A bad index can cause it, and so can a fault in the kernel itself.")
    return result


def _subject(failure: KernelFailure) -> str:
    if failure.kernel and not failure.kernel.startswith("operator()"):
        return f"The kernel {failure.kernel}"
    return f"A kernel in {failure.file}" if failure.file and failure.check is not COMPILED else "A kernel"


def _condition(failure: KernelFailure) -> str | None:
    if failure.kind == "assert":
        return failure.check.condition if failure.check and failure.recognised else None
    if access := re.search(r"(read|write|atomic) of size ([0-9]+)", failure.text):
        verb = {"read": "read", "write": "wrote", "atomic": "updated"}[access[1]]
        return f"{verb} {counted(int(access[2]), 'byte')} at an invalid address"
    return "used an invalid address" if failure.kind == "memory" else "ran an illegal instruction"


def _judge_backward(result: Explanation, first: CountedFailure | None, raised: RaisedError | None) -> None:
    """Sets `result.backward` where the log shows in which pass the kernel ran, and adds a note on that."""
    kernel = result.kernel or ""
    stem = first.failure.file.partition(".")[0] if first and first.failure.file else None
    if first and first.in_backward:
        result.backward = True
        note = f"It ran in backward: autograd launched it{f' from {first.node}' if first.node else ''}."
    elif _BACKWARD_KERNEL.search(kernel):
        result.backward, note = True, "It ran in backward, as its name shows."
    elif _FORWARD_KERNEL.search(kernel):
        result.backward, note = False, "It is a kernel of the forward pass"
        note += ", although the error surfaced in backward." if result.raised_in_backward else "."
    elif result.raised_in_backward and stem and raised and re.search(rf"[\\/]{re.escape(stem)}\.\w+:", raised.message):
        result.backward = True
        note = "It very likely ran in backward: the error was raised there, by a check in the kernel's own source file."
    elif result.raised_in_backward:
        note = "The error was raised in backward, but a kernel of the forward pass may have failed before that."
    elif first:
        note = "The log does not show whether it ran in the forward or the backward pass."
    else:
        return
    result.notes.append(note)


def _judge_traceback(result: Explanation, stack: PrintedTraceback) -> str:
    """Says how far the traceback can be trusted, and moves a candidate that it ends in to the front."""
    code = stack.innermost.code if stack.innermost else ""
    if result.calls:
        named = [op for op in result.ops if re.search(_SPELLINGS.get(op, rf"\b{op}(?:_|_loss|2d|_nd)?\("), code)]
        if named:
            # A subscript is in too many lines to outweigh the table's order.
            result.ops.sort(key=lambda op: op not in named or op in ("index", "index_put"))
            result.calls = [call_of(op) for op in result.ops]
            return (
                f"The traceback ends in what may be {call_of(named[0])}, so this line could be the one."
                " GPU errors are reported late, so an earlier call of that kind could be too."
            )
    if result.backward and stack.in_backward:
        return "The traceback shows only where backward was started. Look at the forward code that it differentiates."
    reason = "kernels run asynchronously, so the error surfaces at a later call."
    if _ONLY_WAITS.search(code):
        reason = "it waits for the GPU, which is when the failure of an earlier kernel is noticed."
    elif _ONLY_MOVES_DATA.search(code):
        reason = "copying, seeding and freeing cannot assert, so the GPU had already failed."
        if stack.in_notebook:
            reason += " That may have been in an earlier cell: every GPU call fails until the kernel is restarted."
    elif not result.count:
        return f"The traceback's line may well be innocent: {reason}"
    return f"The traceback's line is probably innocent: {reason}"


def _next_steps(
    result: Explanation, first: CountedFailure | None, kind: CudaErrorKind | None, stack: PrintedTraceback | None
) -> list[str]:
    rerun = _RESTART if stack and stack.in_notebook else _RUN
    on_rocm = kind is errors.ROCM or ".hip:" in (result.source or "")
    blocking = _BLOCKING.format("HIP_LAUNCH_BLOCKING" if on_rocm else "CUDA_LAUNCH_BLOCKING")
    if first is None:
        return [rerun if kind in (errors.ASSERT, errors.ROCM) else (kind and kind.next_step) or blocking]
    failure = first.failure
    if failure.check is None:
        place = f"Read the check at {result.source}, or report it" if result.source else "Report it"
        return [blocking, f"{place} to the kernel's authors with the shapes of its inputs."]
    advice = [failure.check.advice] if failure.recognised or failure.kind != "assert" else []
    return [*advice, rerun if failure.kind == "assert" else blocking]
