"""Lines that keep a sequence within the model's positions, or a cache large enough for it."""

from __future__ import annotations

import ast
import re

from ....program.adapters import transformers
from ..facts import Facts
from ..facts.nodes import argument, called, last_name, loop_of, receiver
from .edits import Edit, operand, replace, twins, with_keywords

_TOKENIZES = re.compile(r"(?i)\w*tok\w*|encode|encode_plus|batch_encode_plus|apply_chat_template|processor")
_DEFAULT_NEW_TOKENS = 20


def new_tokens(facts: Facts, call: ast.Call) -> int:
    given = argument(call, None, "max_new_tokens")
    count = facts.bindings.number(given, facts.call.statement) if facts.call else None
    return int(count or _DEFAULT_NEW_TOKENS)


def truncated(facts: Facts, most: int) -> list[Edit]:
    """The call of the tokenizer that feeds the failing call, and those for the other splits, with truncation."""
    fed = [(hop.statement, hop.node) for hop in facts.flow_of_call if isinstance(hop.node, ast.Call)]
    for statement, call in [*fed, *facts.bindings.calls]:
        if _TOKENIZES.fullmatch(called(call)):
            owners = [call.func, receiver(call)]
            is_known = any(transformers.is_tokenizer(facts.bindings.value(each, statement)) for each in owners)
            if is_known or (last_name(call.func) == "tokenizer" and call.keywords):
                return [
                    with_keywords(*twin, truncation=True, max_length=most) for twin in twins(facts, statement, call)
                ]
    return []


def sliding_window(facts: Facts, most: int) -> list[Edit]:
    """Where a loop extends a sequence and gives it to the model, the model gets only its end."""
    bindings = facts.bindings
    for statement, call in bindings.calls:
        match statement.node, call.args[:1]:
            case ast.Assign([ast.Name(name)]), [ast.List([ast.Name(first), *_]) | ast.Tuple([ast.Name(first), *_])]:
                if called(call) != "cat" or first != name or not (loop := loop_of(statement)):
                    continue
                for user, use in bindings.calls:
                    given = next((each for each in use.args[:1] if last_name(each) == name), None)
                    if given and loop_of(user) is loop and bindings.function_behind(use.func, user):
                        return [replace(user, {given: f"{name}[:, -{most}:]"})]
    return []


def larger_cache(facts: Facts) -> list[Edit]:
    """Adds the number of steps of the decoding loop to `max_cache_len`."""
    call = facts.call
    for statement, maker in facts.bindings.calls if call else ():
        if call and (size := argument(maker, None, "max_cache_len")):
            loop, steps = loop_of(call.statement), None
            if isinstance(call.node, ast.Call) and argument(call.node, None, "max_new_tokens"):
                steps = new_tokens(facts, call.node)
            elif loop and isinstance(loop.node, ast.For) and called(counter := loop.node.iter) == "range":
                steps = facts.bindings.number(counter.args[:2][-1], loop)  # type: ignore[attr-defined]
            is_prompt_too_long = facts.count > 1
            if steps and not is_prompt_too_long:
                return [replace(statement, {size: f"{operand(statement, size)} + {steps}"})]
            if steps:
                return [replace(statement, {size: str(facts.largest + 1 + steps)})]
    return []
