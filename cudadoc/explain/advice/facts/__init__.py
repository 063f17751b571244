"""Everything known about one failure. Each fact is worked out when first asked for, and none outlives `enrich`.

Causes rest on four of them: who made the value (`makers`), how widespread it is (`prevalence`), what the user
declared (`classes`, `vocabulary`, `splits`) and what role it has (`role`).
"""

from __future__ import annotations

import ast
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from types import FrameType

import torch
from torch import Tensor

from ....program.adapters import transformers
from ....program.objects import peek
from ....program.source import frames
from ....program.source.document import Statement
from ....report import Finding, Origin, Report
from ....report.usual_causes import Role
from ...stored_numbers import Reader, whole_counts
from .. import thresholds
from .bindings import Bindings
from .call import Call, read_call
from .columns import LABEL_WORDS, Column, find_column, other_splits
from .declared import Classes, declared_classes, marker_declaration
from .flow import Flow, Hop, Stage
from .limit import Limit
from .makers import Maker, Operation, find_makers
from .namespace import NamespaceIndex
from .nodes import argument, bare, called, last_name, loop_of, receiver
from .non_finite import NonFinite
from .prevalence import Prevalence, measure_prevalence
from .role import SEGMENTS, find_role
from .scope import Scope
from .size import Size, find_size
from .vocabulary import Vocabulary, find_vocabularies, vocabulary_of

_SELF_CALL = re.compile(r"(self\.[\w.]+)\(")
_NAN_AS_INDEX = {-(2**63), 2**63 - 1, -(2**31), 2**31 - 1}
_MAX_NEAR_STATEMENTS = 12
_MAX_VALUES = 2**24


class Facts:
    def __init__(
        self,
        report: Report,
        finding: Finding,
        values: Tensor | None,
        variables: Mapping[str, object],
        stack: Sequence[FrameType] = (),
    ) -> None:
        self.report, self.finding = report, finding
        # The bad argument on the CPU, if it is at hand. An expanded one can be far larger than its memory.
        self.values = values if values is not None and 0 < values.numel() <= _MAX_VALUES else None
        self.origin = finding.origin or Origin()
        self.scope = Scope(variables, stack)
        self.reader = Reader(gpu_alive=report.context == "alive")
        self.limit: Limit | None = None
        self.bound = finding.bound or 0
        self.count = math.prod(finding.tensors[0].shape)  # of the bad argument's elements
        self.numbers = [value for value in finding.bad_values if isinstance(value, int)]
        self.largest = int(max([finding.spread.maximum or 0, *self.numbers]))
        self.is_cast_nan = self.origin.from_non_finite or bool(_NAN_AS_INDEX.intersection(self.numbers))
        self.is_non_finite = self.is_cast_nan or any(isinstance(value, str) for value in finding.bad_values)
        # The loop's own reads have changed the stored data, which so says nothing of what the GPU got.
        self.is_data_changed = self.origin.changes_when_read and not self.origin.link
        self.scanned = bool(report.scan and report.scan.state == "done" and report.scan.conclusive)

    def release(self) -> None:
        """The facts refer to each other, and would otherwise keep the user's tensors alive until a collection."""
        vars(self).clear()

    # The program

    @cached_property
    def bindings(self) -> Bindings:
        return Bindings(
            self.finding.site, self.scope, lambda name: self.namespace.instance_of(name, self.origin.dataset)
        )

    @cached_property
    def call(self) -> Call | None:
        return read_call(self.finding)

    @cached_property
    def namespace(self) -> NamespaceIndex:
        return NamespaceIndex(self.scope.variables, set(self._distances), list(self.scope.locals.values()))

    @cached_property
    def names_in_call(self) -> set[str]:
        call = self.call
        nodes = ast.walk(call.other or call.node or call.statement.node) if call else ()
        return {node.id for node in nodes if isinstance(node, ast.Name)}

    @cached_property
    def _distances(self) -> dict[str, int]:
        found = dict.fromkeys(self.names_in_call, 0)
        if self.call is None:
            return found
        program = self.bindings.program
        callers = [(each, program.effects(each).reads) for each in reversed(self.scope.running[:-1])]
        for statement, names in [(self.call.statement, self.names_in_call), *callers]:
            found = dict.fromkeys(names, len(found)) | found
            for source, _ in itertools.islice(program.behind(names, statement), _MAX_NEAR_STATEMENTS):
                found = dict.fromkeys(program.effects(source).reads, len(found)) | found
        return found

    def distance(self, path: str) -> float:
        """How far from the failing call the code last mentions the variable that this expression starts with."""
        return self._distances.get(re.split(r"\W", path)[0], math.inf)

    def is_in_loop(self, statement: Statement) -> bool:
        """Whether it is a loop's header, or runs anew at each pass of one."""
        return isinstance(statement.node, ast.For) or loop_of(statement) is not None

    def is_current(self, name: str, at: Statement) -> bool:
        """Whether a global still holds what it held at this statement."""
        running = [*self.scope.running[:1], *([self.call.statement] if self.call else [])]
        now = next((each for each in running if not each.definition), None)
        return at.definition is not None or self.bindings.definition(name, at) is self.bindings.definition(name, now)

    # Who made the value

    @cached_property
    def passed(self) -> Hop | None:
        """The expression on the failing line that holds the bad values. Its keys lead into a `**batch`."""
        call = self.call
        if call and call.bad:
            return Hop(call.statement, call.bad)
        if not call or not isinstance(node := call.node, ast.Call) or not self.numbers:
            return None
        options = [*node.args, *(keyword.value for keyword in node.keywords if keyword.arg)]
        for option in options:
            numbers = self.reader.numbers(self.bindings.value(bare(option), call.statement))
            if numbers and set(self.numbers) <= whole_counts(numbers.values).keys():
                return Hop(call.statement, option)
        named = [each for each in options if self._field == "labels" and LABEL_WORDS.search(ast.unparse(bare(each)))]
        named += [each for each in options if "edge" in last_name(each) and self.finding.valid.kind == "index"]
        if given := argument(node, None, self._field) or next(iter(named), None):
            return Hop(call.statement, given)
        unpacked = next((keyword.value for keyword in node.keywords if keyword.arg is None), None)
        return Hop(call.statement, unpacked, (self._field,)) if unpacked else None

    @property
    def _field(self) -> str:
        """What a batch for a library's model calls the bad argument."""
        if self.finding.valid.kind == "token":
            return "token_type_ids" if SEGMENTS.search(self.table_words) else "input_ids"
        return "labels"

    @cached_property
    def starts(self) -> list[Hop]:
        """Where the search for the value's source begins: the failing line, and those seen to touch it."""
        call, found = self.call, [self.passed] if self.passed else []
        if call and not found and isinstance(node := call.node, ast.Call):
            given = [receiver(node), *node.args, *(keyword.value for keyword in node.keywords)]
            keys = (self._field,) if self.numbers and not node.args else ()
            found = [Hop(call.statement, each, keys) for each in given if each]
        for step in reversed(self.origin.trail):
            statement = None if step.inferred or not step.op else frames.statement_at(step.site)
            if statement and not (call and statement is call.statement):
                match statement.node:
                    case ast.Assign([ast.Name()], value):
                        found.append(Hop(statement, value, (), _stage_of(statement)))
        return found

    @cached_property
    def flow(self) -> list[Hop]:
        """The expressions that carry the bad value, nearest to the failure first."""
        flow, failing = Flow(self.bindings), self.call and self.call.statement
        own = [hop for hop in self.starts if hop.statement is failing]
        hops = flow.behind(*own)
        reached = {hop.statement for hop in hops}
        return hops + flow.behind(*(hop for hop in self.starts if hop.statement not in reached))

    def flow_of(self, statement: Statement, node: ast.expr) -> list[Hop]:
        """The same for another expression, such as the indexed tensor or the loss function."""
        return Flow(self.bindings).behind(Hop(statement, node))

    @cached_property
    def flow_of_call(self) -> list[Hop]:
        """Everything that the bad argument is computed from, and not only what carries its values."""
        return Flow(self.bindings, wide=True).behind(*self.starts)

    @cached_property
    def names_on_the_way(self) -> list[str]:
        return list(dict.fromkeys(name for hop in self.flow if (name := last_name(hop.node))))

    @cached_property
    def makers(self) -> list[Maker]:
        return find_makers(self) if self.numbers else []

    def maker(self, *operations: Operation) -> Maker | None:
        return next((maker for maker in self.makers if maker.operation in operations), None)

    def other_encoders(self, encoder: Maker) -> list[Statement]:
        """The other statements that number categories in the same way."""
        wanted = f"{called(encoder.node)}(" if called(encoder.node) else ".codes"
        return [
            each for each in self.bindings.statements if wanted in each.text and each.text != encoder.statement.text
        ]

    @cached_property
    def non_finite(self) -> NonFinite:
        return NonFinite(self)

    # How widespread it is

    @cached_property
    def batch_counts(self) -> dict[int, int]:
        """How often each value but the ignored one occurs in the bad argument. Empty if it was not seen whole."""
        values, picture = self.values, self.finding.picture
        if values is not None and not values.is_floating_point():
            counts = whole_counts(values.long())
        elif picture and self.numbers and all(bar.low == bar.high for bar in picture.bars):
            counts = {int(bar.low): bar.count for bar in picture.bars if bar.low.lstrip("-").isdecimal()}
        else:
            counts = {}
        return {value: count for value, count in counts.items() if value != self.finding.valid.ignore and count}

    @cached_property
    def column(self) -> Column | None:
        """The stored data that the bad argument is a batch of."""
        is_made_later = self.origin.made_by == "collator" or self.origin.conversion
        return find_column(self) if self.numbers and not is_made_later and not self.is_data_changed else None

    @cached_property
    def prevalence(self) -> Prevalence:
        return measure_prevalence(self)

    @cached_property
    def is_filtered(self) -> bool:
        """Whether some rows may have been chosen by their values on the way."""
        for hop in self.flow:
            node = hop.node
            if called(node) in ("Subset", "filter", "query") or (
                isinstance(node, ast.ListComp) and node.generators[0].ifs
            ):
                return True
            if isinstance(node, ast.Subscript) and hop.stage == "data":
                chooser = self.flow_of(hop.statement, node.slice)
                if any(
                    isinstance(each.node, ast.Compare) or called(each.node) in ("isin", "where") for each in chooser
                ):
                    return True
        return False

    @property
    def has_few_offenders(self) -> bool:
        """For a sample's length, which `prevalence` does not measure."""
        scan, origin = self.report.scan, self.origin
        affected, surveyed = (
            (scan.offender_count, scan.scanned) if scan and self.scanned else (origin.affected, origin.surveyed)
        )
        return bool(surveyed) and affected <= thresholds.FEW_SAMPLES * surveyed

    def fills_row_ends(self, value: int) -> bool:
        """Whether it lies only at the ends of sequences, as padding does."""
        stored = self.column.numbers if self.column else None
        rows = stored.values if stored and stored.values.dim() == 2 else self.values
        if rows is None or rows.dim() != 2 or rows.shape[1] < 2:
            return False
        marked = (rows == value).to(torch.int8)
        return bool(marked.sum() > 1 and (marked.diff(dim=1) >= 0).all() and not marked[:, 0].any())

    def is_valid(self, value: int) -> bool:
        return (self.finding.valid.low or 0) <= value < self.bound

    # What the user declared

    @cached_property
    def splits(self) -> list[Column]:
        return other_splits(self, self.column) if self.column else []

    @cached_property
    def classes(self) -> list[Classes]:
        return declared_classes(self) if self.is_class else []

    def marker_declaration(self, value: int) -> str | None:
        return marker_declaration(self, value)

    @cached_property
    def vocabularies(self) -> list[Vocabulary]:
        return find_vocabularies(self.namespace)

    @cached_property
    def vocabulary(self) -> Vocabulary | None:
        return vocabulary_of(self)

    @cached_property
    def size(self) -> Size | None:
        return find_size(self)

    @property
    def is_pretrained(self) -> bool:
        """Whether the size is set by the config of a transformers model."""
        owner = self.limit and self.limit.configured
        return bool(owner and transformers.is_pretrained_model(owner.module))

    @property
    def table(self) -> object:
        return self.limit.layer.module if self.limit and self.limit.layer else None

    @property
    def reserves_zero(self) -> bool:
        """Whether 0 is set aside for padding, so that it cannot become a class."""
        return self.finding.valid.ignore == 0 or peek.integer(self.table, "padding_idx") == 0

    # What role it has

    @cached_property
    def role(self) -> Role:
        return find_role(self)

    @property
    def is_class(self) -> bool:
        return self.role in ("label", "mask", "box_label", "ctc_target")

    @cached_property
    def table_name(self) -> str:
        """What the innermost line calls the embedding table, as in "self.position_embeddings"."""
        call, library = self.call, self.finding.frames
        if call and call.direct:
            return call.callee if library and "sparse" in (library[0].file or "") else ""
        for frame in reversed(library):
            code = frame.code[slice(*frame.columns)] if frame.columns else frame.code
            if "sparse" not in (frame.file or "") and len(found := _SELF_CALL.findall(code)) == 1:
                return str(found[0])
        return ""

    @property
    def table_words(self) -> str:
        """The names that the table or the indexed tensor goes by."""
        limit, call = self.finding.limit, self.call
        path = (limit.module or limit.variable or "") if limit else ""
        indexed = ast.unparse(call.other) if call and call.other and self.finding.valid.kind != "label" else ""
        return f"{path.rpartition('.')[2]} {self.table_name} {indexed}"

    def subject(self, otherwise: str) -> str:
        """The bad argument for use in a sentence: the user's name for it, if it has a short one."""
        hop = self.passed
        code = hop.statement.code(bare(hop.node)) if hop and isinstance(hop.node, ast.expr) and not hop.keys else ""
        return f"`{code}`" if re.fullmatch(r"[\w.\[\]'\":, -]{1,40}", code) else otherwise


def _stage_of(statement: Statement) -> Stage:
    function = statement.site.function or ""
    if function == "__getitem__":
        return "transform"
    if "collat" in function:
        return "collator"
    return "loop" if statement.definition or loop_of(statement) else "data"
