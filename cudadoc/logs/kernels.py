"""Reads what a failing kernel, or a tool that watched it, printed: its C++ signature, its place and its text."""

import functools
import re
from dataclasses import dataclass
from typing import Literal

from .marks import Mark, wrappable
from .table import KnownAssertion, by_kernel, by_text

_TRIPLE = r"\[[0-9, \n]{5,30}\]"
_POSITION = re.compile(
    rf"(?:{wrappable('block:')}\s{{0,2}}{_TRIPLE}[,\s]{{0,3}})(?:{wrappable('thread:')}\s{{0,2}}{_TRIPLE})?[:\s]*$"
)
# The colon after a file's line number is what sets it apart from a clock time or a mention of the file.
_SOURCE = re.compile(r"(?:\.(?:cu|cuh|hip|h|hpp|cpp|cc|inl|py)|unknown|>):([0-9]{1,7}):")
_PATH_BACKWARDS = re.compile(r"[\w.+~\\/-]*", re.ASCII)
_FAILED = re.compile(rf"(?:[`']\s{{0,2}}{wrappable('failed')}|\s{wrappable('failed')}(?=\.|\s*$|\n))")
_PYTORCH_PATH = re.compile(r"(?i)\b(?:aten|c10|THC|THCUNN|THH|torch/csrc|torch/headeronly)/|torchinductor|^unknown$")
_PYTORCH_SYMBOL = re.compile(r"\bat::|_ZN2at|THC|cunn_|^triton_")
_SANITIZER_PLACE = re.compile(r"\bat (?:0x[0-9a-f]+ in )?(.+)", re.DOTALL)
_SANITIZER_SOURCE = re.compile(r"([\w.-]{1,80}\.(?:cu|cuh|h|hpp|cpp|py)):([0-9]{1,7}):?")
_HOST_SOURCE = re.compile(r"\.(?:c|cc|cpp|cxx):[0-9]")
_GLIBC_QUOTES = re.compile(r"\s?`[^`]*'\s{0,2}failed")  # CUDA closes with a backtick

_MANGLED = re.compile(r"\b_Z[A-Z0-9]\w+")
# Literals (Li128E) and back references (S0_, T1_) hold digits that are not the length of a name.
_MANGLED_PART = re.compile(r"L[a-z]n?[0-9]+E|[STE][0-9A-Z]?_|([1-9][0-9]{0,2})|.")
_WORD = re.compile(r"[A-Za-z_]\w*")
_NOT_A_NAME = re.compile(r"\(anonymous namespace\)|\[with .*|__launch_bounds__\([^()]{0,40}\)")
_NAMELESS = {"operator", "lambda", "auto", "void", "unknown", "block", "thread"}  # the last two if a line is garbled
_LONGEST_NAME = 160
# These launch a functor, so the name that tells operators apart is among their template arguments.
_LAUNCHER = re.compile(r"(\w*elementwise_kernel|kernelPointwiseApply[0-9]|reduce_kernel|gpu_kernel\w*)")
_WORKER = re.compile(r"(?i)kernel|functor")

FailureKind = Literal["assert", "memory", "fault"]


@dataclass(frozen=True)
class KernelFailure:
    """One kernel's failure. The lines that its threads print differ only in position, and compare equal."""

    kind: FailureKind
    kernel: str | None
    file: str | None
    line: int | None
    text: str  # the asserted expression, or the sanitizer's complaint
    check: KnownAssertion | None
    recognised: bool  # `check` was matched by its text, not just by the kernel's name
    in_pytorch: bool | None  # None when the log does not say where the kernel is from
    whole: bool = True  # False when the line was cut short
    on_device: bool = True  # False when the line has neither a thread's position nor a text of PyTorch's kernels

    @property
    def damage(self) -> tuple[bool, ...]:
        return not self.whole, not self.recognised, not self.file, not self.kernel


def read_assertion(mark: Mark) -> tuple[KernelFailure, str] | None:
    """Returns the failure and its line as printed, or None for another kind of assertion, such as one on the host."""
    head, on_device = mark.before, mark.text[0] != "A"
    position = _POSITION.search(head[-90:])
    if position:
        head, on_device = head[: -len(position[0])], True
    text, printed, whole = _asserted_text(mark.after)
    if mark.text[-1] != "n":  # a thread's position alone
        text, printed, whole = "", "", False
    # What precedes the last line matters only if a terminal wrapped it.
    line = head[head.rfind("\n") + 1 :]
    if not _SOURCE.search(line) or line[0] not in "/.[" or line[:3] == ".cu":
        line = _unwrapped(head)
    start = _from_source(line)
    failure = _assertion(start, text, whole, on_device)
    if not (whole or text or failure.check):
        return None
    if not failure.on_device and (not whole or _GLIBC_QUOTES.match(printed) or _HOST_SOURCE.search(line)):
        return None
    return failure, _joined(f"{start}{position[0] if position else ''}{mark.text}{printed}")


def _joined(text: str) -> str:
    """Undoes a terminal's wrapping, and the indentation of a line that someone broke by hand."""
    return re.sub(r" *\n +", " ", text).replace("\n", "").strip()


def _asserted_text(after: str) -> tuple[str, str, bool]:
    """Returns the asserted expression, the same as it was printed, and whether its end is in the log."""
    failed = _FAILED.search(after, 0, 600)
    if failed and after.count("\n", 0, failed.start()) <= 3:
        return after[: failed.start()], after[: failed.end()] + ".", True
    cut = after[:200].partition("\n")[0]
    return cut, cut, False


def _unwrapped(head: str) -> str:
    """Returns the last line, joined to those above it for as long as they can be its beginning."""
    *above, line = head.rsplit("\n", 24)
    for previous in reversed(above):
        source = _SOURCE.search(line)
        starts_in_path = source and not re.search(r"[\s:]", line[: source.start()])
        is_path = re.search(r"[\\/][\w.+-]*$", previous[-80:]) and not re.search(r"\.py$|[0-9]/[0-9]+$", previous[-20:])
        if source and not (starts_in_path and is_path and len(previous) >= 40):
            break
        line = previous + line
    return line


def _from_source(line: str) -> str:
    """Drops the prefixes and progress bars before the source path. The rest is alike in every thread, so it caches."""
    sources = list(_SOURCE.finditer(line))
    if not sources:
        word = re.search(r"(?:^|\s)((?:\w{1,120}|operator\(\)): ?)$", line[-130:])
        return word[1] if word else ""
    start = sources[-1].start()
    path = _PATH_BACKWARDS.match(line[max(start - 300, 0) : start][::-1])
    return line[start - (path.end() if path else 0) :]


@functools.lru_cache(maxsize=64)
def _assertion(head: str, text: str, whole: bool, on_device: bool) -> KernelFailure:
    """Identifies an assertion from its text, and from the path and signature in `head`."""
    path, line, signature = "", None, head
    if source := _SOURCE.search(head):
        path = head[: source.start(1) - 1].replace("\\", "/")
        line, signature = int(source[1]), head[source.end() :]
    generated = path.endswith(("unknown", ">")) or "torchinductor" in path
    file = path.rpartition("/")[2] if path and not path.endswith(("unknown", ">")) else None
    text = _joined(text)
    text = text[1:].strip() if text.startswith(("`", "'")) else text
    text = text.removesuffix("`").strip()
    in_pytorch = bool(generated or _PYTORCH_PATH.search(path)) or (False if "/" in path else None)

    check = by_text(text, None if generated else file, signature, in_pytorch)
    recognised = check is not None
    if check is None and in_pytorch is not False and not generated:
        check = by_kernel(" ".join(identifiers(signature)), file)
    # Triton prints "unknown", or whichever Python function happened to load the kernel.
    kernel = None if generated and "triton" not in signature else _kernel_name(signature)
    if kernel is None and "operator" in signature:
        kernel = f"operator() in {file}" if file else "operator()"
    in_pytorch, on_device = recognised or in_pytorch, recognised or on_device
    return KernelFailure("assert", kernel, file, line, text, check, recognised, in_pytorch, whole, on_device)


def read_fault(mark: Mark) -> KernelFailure:
    """Reads a report of cuda-memcheck or compute-sanitizer, which names a kernel but no assertion."""
    place = _SANITIZER_PLACE.search(mark.after.partition("by thread")[0].partition("\n==== ")[0])
    signature = re.split(r"\n[^\n=]{0,80}===|===", place[1])[0].replace("\n", "") if place else ""
    signature, text = re.sub(r"\+0x[0-9a-f]+", "", signature), mark.text.lstrip("= ")
    kind: FailureKind = "fault" if "nstruction" in text else "memory"
    file = line = None
    if source := _SANITIZER_SOURCE.search(signature):
        file, line = source[1], int(source[2])
        # The file stands before the name ("in FILE:LINE:NAME") or after it ("NAME in FILE:LINE").
        signature = signature[source.end() :].strip() or signature[: source.start()].rpartition(" in ")[0]
    kernel = _kernel_name(signature)
    in_pytorch = bool(_PYTORCH_SYMBOL.search(signature)) or None
    check = by_kernel(" ".join(identifiers(signature)), None) if in_pytorch else None
    return KernelFailure(kind, kernel, file, line, text, check, False, in_pytorch)


def identifiers(signature: str) -> list[str]:
    """Returns every identifier in a signature, mangled or not, in order."""
    return _WORD.findall(_MANGLED.sub(lambda symbol: " ".join(_demangle(symbol[0])[1]), signature))


def _kernel_name(signature: str) -> str | None:
    """Returns the function's own name, without namespaces, templates or arguments. A lambda has none."""
    mangled = _MANGLED.search(signature)
    name = _demangle(mangled[0])[0] if mangled else _declared_name(signature)
    if name and _LAUNCHER.fullmatch(name):
        workers = (word for word in identifiers(signature) if _WORKER.search(word) and not _LAUNCHER.fullmatch(word))
        name = next(workers, name)
    return name and name[:_LONGEST_NAME]


def _declared_name(signature: str) -> str | None:
    outside, depth = [], 0
    for part in re.split(r"(->|[<>(])", _NOT_A_NAME.sub("", signature)):
        if part == "(" and not depth:
            break
        if part in ("<", ">"):
            depth = max(depth + (1 if part == "<" else -1), 0)
        elif not depth:
            outside.append(part)
    return next((word for word in reversed(_WORD.findall(" ".join(outside))) if word not in _NAMELESS), None)


def _demangle(symbol: str) -> tuple[str | None, list[str]]:
    """Returns the function's name and all identifiers. Each follows its length (Itanium ABI), outermost first."""
    found: list[str] = []
    name, in_name, position = None, True, 2
    while part := _MANGLED_PART.match(symbol, position):
        position = part.end()
        if part[1]:
            found.append(symbol[position : position + int(part[1])])
            position += int(part[1])
            if in_name:
                name, in_name = found[-1], symbol.startswith("_ZN")
        elif found:
            in_name = False
    return name or None, found
