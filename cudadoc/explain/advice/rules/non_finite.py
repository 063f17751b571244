"""Where a NaN or inf came from. Replacing it by a number would hide that, so no advice does."""

import ast
import re

import torch

from ....program.objects import peek
from ....program.source.bindings import Located
from ....program.source.document import Statement
from ....program.source.edits import Edit, after, before, operand, put_through, replace, with_keywords
from ....program.source.flow import calls_among
from ....program.source.nodes import argument, bare, called, constant, last_name
from ....program.source.usage import nodes_in
from ....report.render.words import number
from .. import thresholds
from ..facts import Facts
from ..facts.non_finite import NonFiniteInput, float16_autocast, risky_among
from ..fixes.remedies import remedy
from ..hypothesis import Hypothesis
from ..phrases import at, quoted, some, spot

_ATTENTION = re.compile(r"attention|transformer_encoder")
_NORMALISES = re.compile(r"Categorical|logsumexp")
_NOT_OVERFLOW = re.compile(r"softmax|div|log|sqrt|reciprocal|acos|asin|atanh|std|var")  # these fail in any precision
_REQUIREMENTS = {
    "div": (
        "Its divisor is probably zero, as the total of an empty row or the spread of a constant column is. Find out "
        "why. Where that is expected, treat the case apart, or add a small epsilon."
    ),
    "log": "Its input is probably zero or negative. For probabilities, use `log_softmax` or `logsigmoid`.",
    "sqrt": "Its input is probably negative, or zero in backward. Add a small epsilon inside it.",
    "std": "The spread of a single element is NaN, and that of equal ones is zero. Skip the normalisation there.",
    "exp": "Its input is too large. Check the scale of the inputs and the learning rate, or use `logsumexp`.",
    "pow": "Its base is probably negative, or the result too large.",
    "acos": "Its input is probably just outside -1 to 1, from rounding.",
    "mean": "It is probably taken over no elements.",
}
_SAME_REQUIREMENT = {"rsqrt": "sqrt", "var": "std", "asin": "acos", "reciprocal": "div"}
_MINUS_INFINITY = re.compile(r"""-\s*(torch\.|math\.|np\.)?inf\b|["']-inf|-\s*float\(["']inf""")
_BFLOAT16 = "torch.bfloat16"


def _lead(facts: Facts) -> str:
    """Returns the sentence that opens the advice where the bad value is an index."""
    return "The bad index is a NaN or inf that was cast to an integer. " if facts.may_be_cast_nan else ""


def _autocast(facts: Facts, statements: list[Statement]) -> bool:
    """Says whether the statements or their callers run under float16 autocast, or the bad argument is float16."""
    return facts.dtype == "float16" or bool(float16_autocast([*statements, *facts.bindings.running]))


def tiny_temperature(facts: Facts) -> list[Hypothesis]:
    found = facts.non_finite
    if facts.role != "sampling_weight" or found.bad_parameters or not (temperature := _temperature(facts)):
        return []
    statement, node = temperature
    value = facts.bindings.number(node, statement)
    if found.first and (found.operator != "div" and "softmax" not in found.operator):
        return []
    text = f"The scores are divided by a temperature of {number(value)}{at(statement)}, which makes them infinite. "
    divided = [each.left for each in ast.walk(statement.node) if isinstance(each, ast.BinOp) and each.right is node]
    if not divided or value == 0:
        text += "To always take the likeliest token, use `argmax`, or `do_sample=False` in `generate`."
        return [Hypothesis("tiny_temperature", text, [], "shown")]
    text += "Take the `argmax` for such a temperature, or divide in float32."
    return [Hypothesis("tiny_temperature", text, remedy([put_through(statement, divided[0], "{x}.float()")]), "shown")]


def _temperature(facts: Facts) -> Located | None:
    """Returns a tiny number that divides the scores before a softmax, or such a setting of `generate`."""
    found, call = [], facts.call
    if any("softmax" in called(hop.node) or called(hop.node) == "Categorical" for hop in facts.inputs):
        for hop in facts.inputs:
            match hop.node:
                case ast.BinOp(_, ast.Div(), divisor) | ast.AugAssign(_, ast.Div(), divisor):
                    found.append(Located(hop.statement, divisor))
    if call and isinstance(call.node, ast.Call) and (given := argument(call.node, None, "temperature")):
        found.append(Located(call.statement, given))
    values = ((each, facts.bindings.number(each.node, each.statement)) for each in found)
    tiny = (each for each, value in values if value is not None and 0 <= value <= thresholds.TINY_TEMPERATURE)
    return next(tiny, None)


def fully_masked_softmax(facts: Facts) -> list[Hypothesis]:
    finding, found, operator = facts.finding, facts.non_finite, facts.non_finite.operator
    code = "\n".join(each.text for each in found.statements)
    is_masked = _MINUS_INFINITY.search(code) or "key_padding_mask" in code
    if found.first:
        # These hold a softmax among other steps, any of which could be at fault.
        is_composite = _ATTENTION.search(operator) or (operator == "sub" and _NORMALISES.search(found.first.site.code))
        if ("softmax" not in operator and not (is_composite and is_masked)) or tiny_temperature(facts):
            return []
        text = f"The first NaN came from a softmax ({found.first.site.where}), so one row was probably all -inf"
    else:
        shape, count = facts.shape or [1], finding.bad_count
        has_softmax = re.search(r"(?i)softmax|categorical", code)
        may_be_weights = found.bad_parameters or (count == facts.count and facts.report.context != "alive")
        is_whole_rows = count is not None and count % shape[-1] == 0 and finding.bad_values == ["nan"]
        if not (is_whole_rows and is_masked and has_softmax) or may_be_weights or found.bad_input:
            return []
        text = f"Whole rows of {facts.subject('its input')} are NaN, so the mask probably hides every score in them"
    text += (
        ", and a softmax over nothing is 0/0. Find out why that row has no choice left, as with an empty sequence or a "
        "finished game. If it is expected, leave such rows unmasked and discard their results."
    )
    return [Hypothesis("softmax_fully_masked", text, [], "shown" if found.first else "likely")]


def in_the_inputs(facts: Facts) -> list[Hypothesis]:
    found = facts.non_finite
    source = found.bad_input
    if source is None or (found.first and source.operation and not found.bad_parameters):
        return []
    text = _lead(facts) + _spoiled_weights(facts)
    if hop := source.operation:
        kind = "std" if re.search(r"\.(std|var)\(\)", ast.unparse(hop.node)) else called(hop.node) or "div"
        if _autocast(facts, [hop.statement]):
            return []
        text += f"`{source.name}` holds NaN or inf, probably from {spot(hop)}. {advice_for(facts, kind)}"
        return [Hypothesis("nan_from_arithmetic", text)]
    within = f" in {some(map(quoted, source.columns))}" if source.columns else ""
    text += f"`{source.name}`{at(source.statement)} already holds NaN or inf{within}"
    if source.is_computed:
        text += ". Check what that line computes it from."
        return [] if found.first or _autocast(facts, found.statements) else [Hypothesis("nan_in_inputs", text)]
    if source.mapping:
        text += (
            f". `map`{at(source.mapping)} gives NaN for each value that its table lacks, so look for another "
            "spelling, case or type, or for a second run of that line."
        )
        return [Hypothesis("nan_in_inputs", text, [], "shown")]
    may_drop = source.share <= thresholds.FEW_SAMPLES or (facts.may_be_cast_nan and source.share < 1)
    text += ", so the fault is in the data. "
    if not source.columns or source.share == 1:
        text += "Find out why those values are missing, and fill them or drop their rows where the data is loaded."
        return [Hypothesis("nan_in_inputs", text, [], "shown")]
    if may_drop:
        text += "Drop the rows with missing values."
    else:
        text += f"Up to {source.share:.0%} of the rows lack a value, so fill them in, for instance with the median."
    remedies = remedy(_without_gaps(source, may_drop), remakes_values=True, drops_bad_samples=may_drop)
    return [Hypothesis("nan_in_inputs", text, remedies, "shown")]


def _spoiled_weights(facts: Facts) -> str:
    found = facts.non_finite
    if not (names := found.bad_parameters):
        return ""
    step = found.last_change
    since = f", and were last changed at {step.where}" if step else ""
    return (
        f"The weights hold NaN or inf ({some(f'`{name}`' for name in names)}){since}. They stay so: load a "
        "checkpoint or build the model again. "
    )


def float16_overflow(facts: Facts) -> list[Hypothesis]:
    found = facts.non_finite
    model, operator = found.half_model, found.operator
    if tiny_temperature(facts) or (not found.first and in_the_inputs(facts)):
        return []
    if found.first and not (model and found.bad_parameters):
        if found.first.dtype != "float16" or _NOT_OVERFLOW.search(operator):
            return []
        text = f"The first inf or NaN came from `{operator}` ({found.first.site.where})"
    elif model or (_autocast(facts, found.statements) and not found.bad_parameters):
        text = f"`{model}` runs" if model else "This runs"
    else:
        return []
    if model and found.bad_parameters and found.last_change:
        text = (
            f"{_spoiled_weights(facts)}`{model}` is trained with float16 weights, in which gradients overflow and "
            "Adam's epsilon rounds to zero. Keep the weights in float32, and use autocast with a `GradScaler`."
        )
        return [Hypothesis("float16_overflow", text, [], "shown")]
    text += (
        f" in float16, which ends at 65504, so a value probably overflowed. {_spoiled_weights(facts)}bfloat16 has the "
        "range of float32 in the same memory. (A T4 or older GPU only emulates it, so prefer float32 there.)"
    )
    edits = ([] if model else _wider_autocast(facts)) or _wider_weights(facts, model)
    return [Hypothesis("float16_overflow", _lead(facts) + text, remedy(edits), "shown" if found.first else "likely")]


def in_the_weights(facts: Facts) -> list[Hypothesis]:
    found = facts.non_finite
    if not found.bad_parameters or in_the_inputs(facts) or float16_overflow(facts):  # those name the weights too
        return []
    text = _lead(facts) + _spoiled_weights(facts)
    if not found.last_change:
        text += "No training step is in sight, so check the checkpoint that they came from."
        return [Hypothesis("nan_in_weights", text, [], "shown")]
    optimizers = (value for _, value in facts.namespace.others if peek.is_a(value, torch.optim.Optimizer))
    rates = [group.get("lr") for each in optimizers for group in peek.attributes(each).get("param_groups", ())]
    highest = max((rate for rate in rates if type(rate) in (int, float)), default=0)
    if found.first:
        text += f"The first came from `{found.operator}` ({found.first.site.where}). "
    if unscaled := _unscaled(facts):
        text += f"{unscaled} "
    elif highest >= thresholds.HIGH_LEARNING_RATE:
        text += f"Training has probably diverged: the learning rate is {number(highest)}. Lower it. "
    else:
        text += "Either training diverged, or one step got a NaN from its inputs or from a log, root or division. "
    text += "A loss that grows before it fails means divergence. Stop at the first bad one to see its batch."
    return [Hypothesis("nan_in_weights", text, [], "shown", check=_stop_at_bad_loss(facts))]


def from_arithmetic(facts: Facts) -> list[Hypothesis]:
    """Names the operation itself, where nothing more is known of why it failed."""
    found = facts.non_finite
    if any(rule(facts) for rule in RULES if rule is not from_arithmetic):
        return []
    if found.first and (name := found.operator):
        text = f"The first NaN or inf came from `{name}` ({found.first.site.where}). {advice_for(facts, name)}"
        return [Hypothesis("nan_from_arithmetic", _lead(facts) + text, [], "shown")]
    risky = risky_among(facts.inputs)
    if len({hop.statement for hop in risky}) != 1:
        return []
    text = f"On its way, {spot(risky[0])} can give NaN or inf. {advice_for(facts, called(risky[0].node) or 'div')}"
    return [Hypothesis("nan_from_arithmetic", _lead(facts) + text, [], "open")]


def advice_for(facts: Facts, operator: str) -> str:
    """Says what probably went wrong with an operator's input."""
    operator = "log" if operator in ("log2", "log10", "log1p") else _SAME_REQUIREMENT.get(operator, operator)
    if operator not in ("div", "log", "sqrt", "std", "acos", "mean") and (unscaled := _unscaled(facts)):
        return unscaled
    return _REQUIREMENTS.get(operator, "Look at the size of its inputs.")


def _unscaled(facts: Facts) -> str:
    """Returns a sentence on a model's input that is large, or "" if there is none."""
    for statement, call in calls_among(hop for hop in facts.inputs if hop.calls_module(facts.bindings)):
        given = bare(call.args[0]) if call.args else None
        tensor = facts.bindings.value(given, statement)
        if given and peek.is_a(tensor, torch.Tensor) and facts.reader.has_non_finite(tensor) is False:
            largest = max(abs(float(end)) for end in torch.aminmax(tensor.detach()))
            if largest >= thresholds.UNSCALED:
                return (
                    f"The model's input {quoted(statement.code(given))} reaches {largest:,.0f}, so it is probably not "
                    "scaled. Normalise the inputs to about 1."
                )
    return ""


def _wider_autocast(facts: Facts) -> list[Edit]:
    if header := float16_autocast([*facts.non_finite.statements, *facts.bindings.running, *facts.bindings.statements]):
        call = header.calls("autocast")[0]
        given = argument(call, None if "cuda.amp" in header.text else 1, "dtype")
        return [replace(header, {given: _BFLOAT16}) if given else with_keywords(header, call, dtype=_BFLOAT16)]
    for statement, call in facts.bindings.calls:
        if constant(argument(call, None, "fp16")) is True:
            return [with_keywords(statement, call, fp16=None, bf16=True)]
    return []


def _wider_weights(facts: Facts, model: str | None) -> list[Edit]:
    """Changes the statement that made the model or the tensor float16."""
    statements = [*facts.non_finite.statements, *facts.bindings.statements]
    for statement in sorted(statements, key=lambda each: (model or "") not in each.text):
        changes: dict[ast.AST, str] = {}
        for node in () if "autocast" in statement.text else nodes_in(statement.node):
            if isinstance(node, ast.Attribute) and node.attr in ("half", "float16") and last_name(node.value) != "np":
                changes[node] = f"{statement.code(node.value)}.bfloat16"
        if changes:
            outermost = next(iter(changes))
            is_nested = any(node in ast.walk(outermost) for node in list(changes)[1:])
            return [replace(statement, {outermost: changes[outermost]} if is_nested else changes)]
    return []


def _without_gaps(table: NonFiniteInput, drop: bool) -> list[Edit]:
    name, columns = table.name, table.columns
    if table.statement is None or table.statement.definition:
        return []
    cure = f"dropna(subset={columns}).reset_index(drop=True)" if drop else f"fillna({name}[{columns}].median())"
    return [after(table.statement, f"{name} = {name}.{cure}")]


def _stop_at_bad_loss(facts: Facts) -> list[Edit]:
    """Stops at the first step whose loss is not finite, before it spoils the weights."""
    for statement, call in facts.bindings.calls_to("backward"):
        if isinstance(call.func, ast.Attribute):
            return [before(statement, f"assert {operand(statement, call.func.value)}.isfinite().all()")]
    return []


RULES = (tiny_temperature, fully_masked_softmax, in_the_inputs, float16_overflow, in_the_weights, from_arithmetic)
