"""The phrases that the text of advice is made of."""

import ast
import re
from collections.abc import Iterable, Sequence

from ...program.source.document import Statement
from ...program.source.flow import Hop
from ...report.render.words import counted, listed
from .facts import Facts
from .facts.suspects import Suspect

_MAX_LISTED = 5
_MAX_CODE = 60
_MAX_PLACES = 3
_NOUNS = {"token": "ids", "category": "ids", "node": "node numbers", "timestep": "timesteps", "position": "positions"}


def quoted(code: str) -> str:
    """Returns the user's text as a short span of code."""
    code = re.sub(r"\s+", " ", code).replace("`", "'")
    return f"`{code if len(code) <= _MAX_CODE else code[: _MAX_CODE - 3] + '...'}`"


def some(items: Iterable[object]) -> str:
    """Lists items as in "1, 2 and 3", and counts the rest of a long list."""
    texts = [str(item) for item in items]
    rest = len(texts) - _MAX_LISTED
    return listed([*texts[:_MAX_LISTED], f"{rest:,} more"] if rest > 1 else texts)


def numbered(kind: str, items: Sequence[object]) -> str:
    """Names items as in "sample 4" or "samples 4 and 9"."""
    return f"{kind}{'s' if len(items) > 1 else ''} {some(items)}"


def spot(hop: Hop | Suspect) -> str:
    """Quotes an expression, with its place."""
    return f"{quoted(hop.statement.code(hop.node))}{at(hop.statement)}"


def at(statement: Statement | None) -> str:
    """Returns a statement's place in brackets, to follow a phrase, or "" for no statement."""
    return f" ({statement.where})" if statement else ""


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def noun(facts: Facts) -> str:
    """Returns what the bad values are called in a sentence, such as "labels"."""
    return "labels" if facts.is_class else _NOUNS.get(facts.role, "indices")


def the_size(facts: Facts) -> str:
    """Returns a clause that gives the bound, and where it was set."""
    finding, limit, call = facts.finding, facts.finding.limit, facts.call
    if (facts.kind == "label" and finding.call != "one_hot") or (facts.kind == "index" and facts.table is not None):
        clause = f"the model has {counted(facts.bound, 'output')}"
    elif facts.kind == "token":
        clause = f"the table has {counted(facts.bound, 'row')}"
    elif call.other and len(finding.tensors) > 1:
        sources = (hop.statement for hop in facts.flow_of_table)
        made = next((each for each in sources if each is not call.statement), None)
        dim = finding.tensors[1].limit_dim
        along = f" in dimension {dim}" if dim is not None and len(finding.tensors[1].shape) > 1 else ""
        return f"{quoted(call.statement.code(call.other))}{at(made)} has size {facts.bound:,}{along}"
    else:
        clause = f"the call has room for {facts.bound:,}"
    if size := facts.size:
        code = "set at" if size.code.isdecimal() else f"{quoted(size.code)},"
        return f"{clause} ({code} {size.statement.where})"
    return f"{clause} (`{limit.setting}`)" if limit and limit.setting else clause


def how_many(facts: Facts) -> str:
    """Counts the bad samples, as in "3 of 64 samples"."""
    found = facts.prevalence
    is_batch = not found.complete and not facts.origin.surveyed
    extent = " of the batch" if is_batch else "" if found.complete else " looked at"
    return f"{found.bad_samples:,} of {found.samples:,} {'sample' if is_batch else facts.origin.unit}s{extent}"


def route(facts: Facts) -> str:
    """Returns a sentence on the lines that compute the value, nearest first, or "" if none is known."""
    if made_at := facts.origin.made_at:
        return f" It comes by way of {made_at.where}."
    failing = facts.call.statement
    hops = (hop for hop in facts.flow if hop.statement is not failing and not isinstance(hop.node, ast.Name))
    places = list(dict.fromkeys(hop.statement.where for hop in hops))
    return f" By the source, it may come by way of {'; '.join(places[:_MAX_PLACES])}." if places else ""
