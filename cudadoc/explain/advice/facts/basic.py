"""The facts that the others are worked out from: the finding, the failing call and the value's way through the code."""

import ast
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import FrameType
from typing import Any

from torch import Tensor

from ....program.adapters import transformers
from ....program.namespace import Layer, NamespaceIndex
from ....program.objects import peek
from ....program.source import frames
from ....program.source.bindings import Bindings, CallAt
from ....program.source.call import NO_STATEMENT, THIN_WRAPPER, code_of, read_call
from ....program.source.document import Document, Statement
from ....program.source.flow import Flow, Hop, ItemPath, calls_among, keys_in
from ....program.source.nodes import argument, bare, called, receiver, variable_of
from ....report import Finding, LimitSource, Origin, Report
from ...samples.link import is_cast_of_non_finite
from ...samples.targets import denoted
from ...stored_numbers import NumberReader, Numbers

_MAX_NEAR_STATEMENTS = 12
_MAX_VALUES = 2**24


@dataclass
class Limit:
    """What sets the bound."""

    source: LimitSource | None = None
    layer: Layer | None = None  # the embedding or the output layer
    configured: Layer | None = None  # the model whose `config` holds the size
    key: str | None = None  # the size's name in that config


class BasicFacts:
    """Each fact is worked out when it is first asked for."""

    def __init__(
        self,
        report: Report,
        finding: Finding,
        values: Tensor | None,
        variables: Mapping[str, object],
        documents: Sequence[Document],
        stack: Sequence[FrameType] = (),
    ) -> None:
        self.report, self.finding, self.variables, self._stack = report, finding, variables, stack
        self._documents = documents
        # The bad argument on the CPU, if it is at hand. An expanded one can be far larger than its memory.
        self.values = values if values is not None and 0 < values.numel() <= _MAX_VALUES else None
        self.origin = finding.origin or Origin()
        self.reader = NumberReader(gpu_alive=report.context == "alive")
        self.call, self.limit = read_call(finding), Limit()
        self.indexed = finding.tensors[:2][-1]  # the argument that sets the bound, if there is one
        self.kind, self.ignored, self.bound = finding.valid.kind, finding.valid.ignore, finding.bound or 0
        self.shape, self.dtype = finding.tensors[0].shape, finding.tensors[0].dtype  # of the bad argument
        self.count = math.prod(self.shape)
        self.numbers = [value for value in finding.bad_values if isinstance(value, int)]
        self.is_negative = bool(self.numbers) and self.numbers[0] < 0
        self.largest = int(max([finding.spread.maximum or 0, *self.numbers]))
        # An end of its integer type is what a cast makes of NaN, but programs also use one as a mark.
        self.may_be_cast_nan = self.origin.from_non_finite or is_cast_of_non_finite(finding)
        self.has_loader = self.origin.link is not None and not self.origin.arrays  # it was seen to supply the value
        # The loop's own reads have changed the stored data, which so says nothing of what the GPU got.
        self.is_data_changed = self.origin.changes_when_read and not self.origin.link
        is_scanned = report.scan and report.scan.state == "done" and report.scan.conclusive
        self.scanned = report.scan.splits if report.scan and is_scanned else []  # the failing split first

    def release(self) -> None:
        """Drops all facts. They refer to each other, and would keep the user's tensors alive until a collection."""
        vars(self).clear()

    def is_valid(self, value: int) -> bool:
        return (self.finding.valid.low or 0) <= value < self.bound

    @cached_property
    def batch_counts(self) -> dict[int, int]:
        """Counts each value but the ignored one in the bad argument. Empty if that was not seen whole."""
        values, picture = self.values, self.finding.picture
        if values is not None and not values.is_floating_point():
            counts = Numbers(values.long()).counts
        elif picture and self.numbers and all(bar.low == bar.high for bar in picture.bars):
            counts = {int(bar.low): bar.count for bar in picture.bars if bar.low.lstrip("-").isdecimal()}
        else:
            counts = {}
        return {value: count for value, count in counts.items() if value != self.ignored and count}

    # The program

    @cached_property
    def bindings(self) -> Bindings:
        def instance_of(class_name: str) -> object:
            return self.namespace.instance_of(class_name, self.origin.dataset or self.origin.loader)

        return Bindings(self._documents, self.variables, self._stack, instance_of)

    def stored_at(self, path: str) -> object:
        return denoted(path, self.variables)

    @property
    def running(self) -> list[Statement]:
        """Lists the user's statements on the stack, outermost first. After an assert, only the last is known."""
        return [each for each in [*self.bindings.running, self.call.statement] if each is not NO_STATEMENT]

    def value(self, node: ast.AST | None) -> Any:
        """Returns the value of an expression on the failing line."""
        return self.bindings.value(node, self.call.statement)

    def number(self, node: ast.AST | None, hop: Hop | None = None) -> Any:
        """Returns the number that an expression stands for, at a hop or else on the failing line."""
        return self.bindings.number(node, (hop or self.call).statement)

    def shift_at(self, hop: Hop) -> int:
        """Returns the whole number that a hop adds to values, or else 0."""
        match hop.node:
            case ast.BinOp(left, op, right) | ast.AugAssign(left, op, right) if isinstance(op, (ast.Add, ast.Sub)):
                is_size = isinstance(hop.node, ast.BinOp) and self.number(left, hop) is not None
                if type(amount := self.number(right, hop)) is int and not is_size:
                    return amount if isinstance(op, ast.Add) else -amount
        return 0

    @property
    def callee(self) -> Any:
        """Returns the module or function that the failing line calls."""
        return self.value(getattr(self.call.node, "func", None))

    @property
    def makers_of_callee(self) -> list[CallAt]:
        """Lists the calls that may have made the loss function that the failing line calls."""
        return calls_among(self.flow_of(self.call.statement, node.func)) if (node := self.call.direct_call) else []

    def runs(self, pattern: str, innermost: bool = False) -> bool:
        """Says whether the file and function of a library's frame around the failing call match a pattern."""
        library = self.finding.frames[-1:] if innermost else self.finding.frames
        return any(re.search(pattern, f"{frame.file} {frame.function}") for frame in library)

    @cached_property
    def namespace(self) -> NamespaceIndex:
        return NamespaceIndex(self.variables, set(self.distances), list(self.bindings.locals.values()))

    @cached_property
    def distances(self) -> dict[str, int]:
        """Returns the names that the failing call depends on, with a number that grows further back."""
        found, program = dict.fromkeys(self.call.names, 0), self.bindings.program
        callers = [(each, program.effects(each).reads) for each in reversed(self.bindings.running[:-1])]
        for statement, names in [(self.call.statement, self.call.names), *callers]:
            found = dict.fromkeys(names, len(found)) | found
            for source, _ in itertools.islice(program.behind(names, statement), _MAX_NEAR_STATEMENTS):
                found = dict.fromkeys(program.effects(source).reads, len(found)) | found
        return found

    def distance(self, path: str) -> float:
        """Returns how far from the failing call the code last mentions the variable that a path starts with."""
        return self.distances.get(variable_of(path), math.inf)

    @property
    def near_models(self) -> list[Layer]:
        return [each for each in self.namespace.models if self.distance(each.path) < math.inf]

    def subject(self, otherwise: str) -> str:
        """Names the bad argument for use in a sentence: by the user's own name for it, if that is short."""
        hop = self.passed
        code = hop.statement.code(bare(hop.node)) if hop and not hop.keys else ""
        return f"`{code}`" if re.fullmatch(r"[\w.\[\]'\":, -]{1,40}", code) else otherwise

    # The value's way

    @cached_property
    def passed(self) -> Hop | None:
        """Returns the expression on the failing line that holds the bad values. Its keys lead into a `**batch`."""
        call = self.call
        if call.bad:
            return Hop(call.statement, call.bad)
        if not (node := call.invocation) or not self.numbers:
            return None
        for option in [*node.args, *(keyword.value for keyword in node.keywords if keyword.arg)]:
            numbers = self.reader.numbers(self.value(bare(option)))
            if numbers and set(self.numbers) <= numbers.counts.keys():
                return Hop(call.statement, option)
        if given := argument(node, None, self._field):
            return Hop(call.statement, given)
        unpacked = next((keyword.value for keyword in node.keywords if keyword.arg is None), None)
        return Hop(call.statement, unpacked, (self._field,)) if unpacked else None

    @property
    def _field(self) -> str:
        """Returns what a batch for a library's model calls the bad argument."""
        if self.kind == "token":
            return "token_type_ids" if transformers.TOKEN_TYPE_WORDS.search(self.library_code) else "input_ids"
        return "labels"

    @cached_property
    def _on_failing_line(self) -> list[Hop]:
        """Lists the expressions on the failing line that may hold the bad values."""
        if self.passed or not (node := self.call.invocation):
            return [self.passed] if self.passed else []
        given = [receiver(node), *node.args, *(keyword.value for keyword in node.keywords)]
        keys = (self._field,) if self.numbers and not node.args else ()
        return [Hop(self.call.statement, each, keys) for each in given if each]

    def _traced(self) -> Iterator[Hop]:
        """Yields the assignments on other lines that a replay saw touch the value."""
        for step in reversed(self.origin.trail):
            at = None if step.inferred or not step.op else frames.statement_at(step.site)
            match at and at is not self.call.statement and at.node:
                case ast.Assign([ast.Name()], value) if at:
                    is_collator = self.origin.made_by == "collator" and at is self.made_at
                    hop = Hop(
                        at, value, (), "collator" if is_collator else "loop" if at.definition or at.loop else "data"
                    )
                    yield hop._replace(stage="transform") if at.site.function == "__getitem__" else hop

    @cached_property
    def made_at(self) -> Statement | None:
        """Returns the statement that was seen to compute the bad value from good ones."""
        is_computed = self.origin.made_by in ("transform", "collator", "loop", "model")
        return frames.statement_at(self.origin.made_at) if is_computed and self.origin.made_at else None

    @cached_property
    def flow_in_dataset(self) -> list[Hop]:
        """Lists the expressions that give the field which was seen to hold the value, from the user's `__getitem__`."""
        link, dataset = self.origin.link, self.origin.dataset
        if not link or link.collated or not dataset:
            return []
        own_class = self.bindings.program.definitions.get(peek.class_name(self.stored_at(dataset)))
        method = own_class.method("__getitem__") if own_class else None
        keys = keys_in(link.path)
        returns = [each for each in (method.body if method else ()) if isinstance(each.node, ast.Return)]
        starts = (Hop(each, each.node.value, keys, "transform") for each in returns)  # type: ignore[attr-defined]
        return Flow(self.bindings).behind(*starts)

    @property
    def in_sample(self) -> ItemPath:
        """Returns the keys of the samples' field, if a collator was seen to put that elsewhere in the batch."""
        path = self.origin.link.path if self.origin.link else ""
        return () if (self.origin.batch_field or path).startswith(path) else keys_in(path)

    @cached_property
    def flow(self) -> list[Hop]:
        """Lists the expressions that carry the bad value, nearest to the failure first."""
        is_needless_guess = not self.passed and self.flow_in_dataset
        flow = Flow(self.bindings, in_sample=self.in_sample)
        hops = [] if is_needless_guess else flow.behind(*self._on_failing_line)
        reached = {hop.statement for hop in hops}
        hops = hops + flow.behind(*(hop for hop in self._traced() if hop.statement not in reached))
        return hops + [hop for hop in self.flow_in_dataset if hop not in hops]

    def flow_of(self, statement: Statement, node: ast.expr) -> list[Hop]:
        """Lists the expressions that carry another value, such as the loss function."""
        return Flow(self.bindings).behind(Hop(statement, node))

    @cached_property
    def flow_of_table(self) -> list[Hop]:
        """Lists the expressions that carry the argument which sets the bound, such as the indexed tensor."""
        return self.flow_of(self.call.statement, self.call.other) if self.call.other else []

    def inputs_of(self, *hops: Hop) -> list[Hop]:
        """Lists everything that the hops are computed from, and not only what carries their values."""
        return Flow(self.bindings, wide=True).behind(*hops)

    @cached_property
    def inputs(self) -> list[Hop]:
        """Lists everything that the bad argument is computed from."""
        return self.inputs_of(*self._on_failing_line, *self._traced())

    @cached_property
    def is_filtered(self) -> bool:
        """Says whether some rows may have been chosen by their values on the way."""
        for hop in self.flow:
            match hop.node:
                case ast.Call() if called(hop.node) in ("Subset", "filter", "query"):
                    return True
                case ast.ListComp(_, [first, *_]) if first.ifs:
                    return True
                case ast.Subscript(_, index) if hop.stage == "data":
                    chooser = [each.node for each in self.flow_of(hop.statement, index)]
                    if any(isinstance(node, ast.Compare) or called(node) in ("isin", "where") for node in chooser):
                        return True
        return False

    # The table or layer that is too small

    @property
    def table(self) -> object:
        return self.limit.layer.module if self.limit.layer else None

    @property
    def is_pretrained(self) -> bool:
        """Says whether the size is set by the config of a transformers model."""
        return bool(self.limit.configured and transformers.is_pretrained_model(self.limit.configured.module))

    @cached_property
    def library_code(self) -> str:
        """Returns the library's own words for the failing call, or "" if the user's line made that call itself."""
        library = (frame for frame in reversed(self.finding.frames) if not THIN_WRAPPER.search(frame.file or ""))
        return next((code_of(frame) for frame in library if frame.function != "__torch_function__"), "")
