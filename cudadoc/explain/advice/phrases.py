"""Parts of sentences that several causes need."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ...program.source.document import Statement
from ...report.render.words import listed
from .facts import Facts
from .facts.nodes import where

_MAX_LISTED = 5
_MAX_CODE = 60
_NOUNS = {"token": "ids", "category": "ids", "node": "node numbers", "timestep": "timesteps", "position": "positions"}


def quoted(code: str) -> str:
    """The user's text as a short span of code."""
    code = re.sub(r"\s+", " ", code).replace("`", "'")
    return f"`{code if len(code) <= _MAX_CODE else code[: _MAX_CODE - 3] + '...'}`"


def some(items: Iterable[object]) -> str:
    """As in "1, 2 and 3", with the rest of a long list counted."""
    texts = [str(item) for item in items]
    rest = len(texts) - _MAX_LISTED
    return listed([*texts[:_MAX_LISTED], f"{rest:,} more"] if rest > 1 else texts)


def at(statement: Statement | None) -> str:
    return f" ({where(statement)})" if statement else ""


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def noun(facts: Facts) -> str:
    return "labels" if facts.is_class else _NOUNS.get(facts.role, "indices")


def the_size(facts: Facts) -> str:
    """A clause that gives the bound, and where it was set."""
    finding, limit, call = facts.finding, facts.finding.limit, facts.call
    if (finding.valid.kind == "label" and finding.call != "one_hot") or (
        finding.valid.kind == "index" and facts.table is not None
    ):
        clause = f"the model has {facts.bound:,} output{'' if facts.bound == 1 else 's'}"
    elif finding.valid.kind == "token":
        clause = f"the table has {facts.bound:,} row{'' if facts.bound == 1 else 's'}"
    elif call and call.other and len(finding.tensors) > 1:
        sources = (hop.statement for hop in facts.flow_of(call.statement, call.other))
        made = next((each for each in sources if each is not call.statement), None)
        dim = finding.tensors[1].limit_dim
        along = f" in dimension {dim}" if dim is not None and len(finding.tensors[1].shape) > 1 else ""
        return f"{quoted(call.statement.code(call.other))}{at(made)} has size {facts.bound:,}{along}"
    else:
        clause = f"the call has room for {facts.bound:,}"
    if size := facts.size:
        code = "set at" if size.code.isdecimal() else f"{quoted(size.code)},"
        return f"{clause} ({code} {where(size.statement)})"
    return f"{clause} (`{limit.setting}`)" if limit and limit.setting else clause


def how_many(facts: Facts) -> str:
    """As in "3 of 64 samples"."""
    found = facts.prevalence
    is_batch = not found.complete and not facts.origin.surveyed
    kind = "samples of the batch" if is_batch else "samples" if found.complete else "samples looked at"
    return f"{found.affected:,} of {found.surveyed:,} {kind}"
