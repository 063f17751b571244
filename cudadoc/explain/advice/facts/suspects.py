"""The steps on the bad value's way that could have turned good values bad, checked against the values themselves."""

import ast
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from ....program.objects import peek
from ....program.source.document import Statement
from ....program.source.flow import FlowStage, Hop
from ....program.source.nodes import argument, called, constant, last_name, receiver
from ...origin.reach import could_reach
from .basic import BasicFacts

OperationKind = Literal[
    "write",  # x[chosen] = -100
    "pad",  # pad_sequence(..., padding_value=-1)
    "fill",  # torch.full(..., 1000)
    "default",  # vocab.get(word, -1), fillna(-1)
    "draw",  # randint, randperm, arange
    "add",
    "subtract",
    "encode",  # cat.codes, factorize, fit_transform
    "bucket",  # bucketize, searchsorted
    "empty",
    "narrow",  # a cast to an integer type that is too small
    "round",  # a cast or a rounding to a whole number, which gave the bound itself
    "search",  # argmax, topk
]
WRITING: tuple[OperationKind, ...] = ("write", "pad", "fill", "default")  # these put a constant among the values

# The calls that write a constant, and its position among their arguments.
_WRITERS: dict[OperationKind, dict[str, int]] = {
    "fill": {"full": 1, "full_like": 1, "new_full": 1, "fill_": 0, "fill": 0},
    "pad": {"pad": 3, "pad_sequence": 2},
    "default": {"get": 1, "fillna": 0},
}
_PADDING_KEYWORDS = ("padding_value", "constant_values", "fill", "fillcolor", "label_pad_token_id", "pad_token_id")
_NARROW_TYPES = {"int8": 2**7, "char": 2**7, "int16": 2**15, "short": 2**15}


class Suspect(NamedTuple):
    statement: Statement
    node: Any  # the operation
    stage: FlowStage
    kind: OperationKind
    operand: Any = None  # the node of the constant written, the end of the draw or the boundaries
    amount: int = 0  # what a shift adds, the largest value of a draw or a type, or the number of boundaries


def find_suspects(facts: BasicFacts) -> list[Suspect]:
    """Lists the suspects, nearest to the failing call first. What was seen of the samples or in a replay rules out."""
    found = {id(suspect.node): suspect for hop in facts.flow if facts.numbers for suspect in _suspects(facts, hop)}
    origin, suspects = facts.origin, list(found.values())
    if seen := [suspect for suspect in suspects if suspect.statement is facts.made_at]:
        return seen
    if origin.made_by in ("data", "transform", "sample") and not origin.conversion:
        suspects = [suspect for suspect in suspects if suspect.stage in ("data", "transform")]
    return [suspect for suspect in suspects if not _misses_the_samples(facts, suspect)]


def _misses_the_samples(facts: BasicFacts, suspect: Suspect) -> bool:
    """Says whether a write into stored data goes to other rows than those of the bad samples."""
    origin, statement = facts.origin, suspect.statement
    is_named = origin.made_at and origin.made_at.is_same_line(statement.site)
    is_stored_write = suspect.kind == "write" and suspect.stage == "data" and origin.samples
    return bool(is_stored_write and not is_named and not could_reach(statement, origin.samples, facts.bindings))


def _suspects(facts: BasicFacts, hop: Hop) -> Iterator[Suspect]:
    node, place = hop.node, (hop.statement, hop.node, hop.stage)
    yield from (Suspect(*place, *each) for each in _constants(node) if facts.number(each[1], hop) in facts.numbers)
    if (amount := facts.shift_at(hop)) and all(0 <= value - amount < facts.bound for value in facts.numbers):
        yield Suspect(*place, "add" if amount > 0 else "subtract", amount=amount)
    match node:
        case ast.Attribute(_, "codes"):
            yield Suspect(*place, "encode")
        case ast.Call():
            yield from _called_suspects(facts, hop, node)


def _called_suspects(facts: BasicFacts, hop: Hop, call: ast.Call) -> Iterator[Suspect]:
    name, place, lowest, bound = called(call), (hop.statement, call, hop.stage), facts.numbers[0], facts.bound
    casts = call.args if name in ("astype", "to", "type") else []
    types = [name, *(last_name(each) or str(constant(each)) for each in [*casts, argument(call, None, "dtype")])]
    if type(stop := facts.number(end := _end_of_draw(call), hop)) is int:
        highest = stop if ast.unparse(call.func) == "random.randint" else stop - 1
        if bound <= facts.largest <= highest:
            yield Suspect(*place, "draw", end, highest)
    elif name in ("factorize", "fit_transform", "ngroup") or argument(call, None, "return_inverse"):
        yield Suspect(*place, "encode")
    elif name in ("bucketize", "digitize", "searchsorted") and bound <= lowest <= facts.largest <= bound + 1:
        edges = argument(call, 0 if name == "searchsorted" else 1, "boundaries", "bins", "sorted_sequence")
        yield Suspect(*place, "bucket", edges, peek.length(facts.bindings.value(edges, hop.statement)) or 0)
    elif name in ("empty", "empty_like", "new_empty") and (facts.largest > 2 * bound or lowest < -1):
        yield Suspect(*place, "empty")
    elif name in ("argmax", "argmin", "argsort", "topk", "nonzero", "multinomial"):
        yield Suspect(*place, "search")
    elif facts.numbers == [bound] and any(re.fullmatch(r"long|u?int\d*|round|ceil|floor", it) for it in types[:-1]):
        yield Suspect(*place, "round")
    for limit in (_NARROW_TYPES[each] for each in types if each in _NARROW_TYPES):
        if -limit <= lowest < -1 and lowest + 2 * limit < bound:
            yield Suspect(*place, "narrow", amount=limit - 1)


def _constants(node: ast.AST) -> Iterator[tuple[OperationKind, ast.expr | None]]:
    """Yields what a node may put among the values as a constant."""
    match node:
        case ast.Assign([ast.Subscript()], value):
            yield "write", value
        case ast.BinOp(ast.List([value]), ast.Mult()):
            yield "pad", value
        case ast.BinOp(left, ast.Add(), right):
            yield from (("pad", each.elts[0]) for each in (left, right) if isinstance(each, ast.List) and each.elts)
        case ast.BinOp(left, ast.Mult(), right) if called(left) in ("ones", "ones_like"):
            yield "fill", right
        case ast.IfExp(_, first, second):
            yield from (("default", each) for each in (first, second) if not isinstance(each, ast.Subscript))
        case ast.Call():
            yield "pad", argument(node, None, *_PADDING_KEYWORDS)
            name = called(node)
            for kind in (kind for kind, positions in _WRITERS.items() if name in positions):
                yield kind, argument(node, _WRITERS[kind][name], "value", "fill_value")
            if name.startswith("masked_fill"):
                yield "write", argument(node, 1 if receiver(node) else 2, "value")
            elif name == "where":
                yield from (("write", each) for each in node.args[1:])


def _end_of_draw(call: ast.Call) -> ast.expr | None:
    """Returns the argument that limits what a call draws or counts out, or None for another call."""
    name, numbers = called(call), [each for each in call.args if not isinstance(each, (ast.Tuple, ast.List))]
    if ast.unparse(call.func) == "torch.randint" and not argument(call, None, "size"):
        numbers = call.args[:-1]
    if name in ("randint", "randint_like", "integers", "randrange", "arange", "range", "random_"):
        ends = call.args[1:] if name == "randint_like" else numbers[:2]
        return argument(call, None, "high", "end") or (ends[-1] if ends else None)
    return argument(call, 0) if name in ("randperm", "permutation", "choice") else None
