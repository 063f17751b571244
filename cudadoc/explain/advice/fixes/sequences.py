"""Lines that keep a sequence within the model's positions, or a cache large enough for it."""

from __future__ import annotations

import ast
import re

from ....program.adapters import transformers
from ....program.source.flow import calls_among
from ....program.source.nodes import argument, called, last_name, receiver
from ..facts import Facts
from .edits import Edit, operand, replace, twins, with_keywords

_TOKENIZES = re.compile(r"(?i)\w*tok\w*|encode|encode_plus|batch_encode_plus|apply_chat_template|processor")
_DEFAULT_NEW_TOKENS = 20


def new_tokens(facts: Facts, call: ast.Call) -> int:
    given = argument(call, None, "max_new_tokens")
    count = facts.bindings.number(given, facts.call.statement) if facts.call else None
    return int(count or _DEFAULT_NEW_TOKENS)


def truncated(facts: Facts, most: int) -> list[Edit]:
    """Adds truncation to the call of the tokenizer that feeds the failing call, and to those for the other splits."""
    for statement, call in [*calls_among(facts.inputs), *facts.bindings.calls]:
        if _TOKENIZES.fullmatch(called(call)):
            owners = [call.func, receiver(call)]
            is_known = any(transformers.is_tokenizer(facts.bindings.value(each, statement)) for each in owners)
            if is_known or (last_name(call.func) == "tokenizer" and call.keywords):
                calls = twins(facts, statement, call)
                return [with_keywords(*each, truncation=True, max_length=most) for each in calls]
    return []


def sliding_window(facts: Facts, most: int) -> list[Edit]:
    """Gives the model only the end of a sequence that a loop extends."""
    bindings = facts.bindings
    for statement, call in bindings.calls_to("cat"):
        match statement.node, call.args[:1]:
            case ast.Assign([ast.Name(name)]), [ast.List([ast.Name(first), *_]) | ast.Tuple([ast.Name(first), *_])]:
                if first != name or not (loop := statement.loop):
                    continue
                for user, use in bindings.calls:
                    given = next((each for each in use.args[:1] if last_name(each) == name), None)
                    if given and user.loop is loop and bindings.function_behind(use.func, user):
                        return [replace(user, {given: f"{name}[:, -{most}:]"})]
    return []


def larger_cache(facts: Facts) -> list[Edit]:
    """Adds the number of steps of the decoding loop to `max_cache_len`."""
    if not (call := facts.call):
        return []
    steps = None
    if isinstance(call.node, ast.Call) and argument(call.node, None, "max_new_tokens"):
        steps = new_tokens(facts, call.node)
    elif (loop := call.statement.loop) and called(counter := getattr(loop.node, "iter", loop.node)) == "range":
        steps = facts.bindings.number(counter.args[:2][-1], loop)  # type: ignore[union-attr]
    for statement, maker in facts.bindings.calls:
        if steps and (size := argument(maker, None, "max_cache_len")):
            is_prompt_too_long = facts.count > 1
            code = str(facts.largest + 1 + steps) if is_prompt_too_long else f"{operand(statement, size)} + {steps}"
            return [replace(statement, {size: code})]
    return []
