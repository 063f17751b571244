"""Where a NaN or inf came from. Replacing it by a number would hide that, so no advice does."""

import ast
import re
from dataclasses import replace as with_fields

import torch

from ....program.objects import peek
from ....program.source.edits import Edit, after, put_through, replace, with_keywords
from ....program.source.flow import Hop
from ....program.source.nodes import argument, called, constant
from ....report.render.words import number
from .. import thresholds
from ..facts import Facts
from ..facts.non_finite import float16_autocast, risky_among
from ..hypothesis import Hypothesis, Readings, remedy
from ..phrases import at, quoted, some, spot

_HOLDS_A_SOFTMAX = re.compile(r"attention|transformer_encoder|^sub .*(Categorical|logsumexp)")  # operator and line
_NOT_OVERFLOW = re.compile(r"softmax|div|log|sqrt|reciprocal|acos|asin|atanh|std|var")  # these fail in any precision
_MINUS_INFINITY = re.compile(r"""-\s*(torch\.|math\.|np\.)?inf\b|["']-inf|-\s*float\(["']inf|key_padding_mask""")
_FLOAT16 = re.compile(r"(?<!np)\.(half|float16)\b")
_REQUIREMENTS = {
    "div|reciprocal": (
        "Its divisor is probably zero, as the total of an empty row or the spread of a constant column is. Find out "
        "why. Where that is expected, treat the case apart, or add a small epsilon."
    ),
    "log(2|10|1p)?": "Its input is probably zero or negative. For probabilities, use `log_softmax` or `logsigmoid`.",
    "r?sqrt": "Its input is probably negative, or zero in backward. Add a small epsilon inside it.",
    "std|var": "The spread of a single element is NaN, and that of equal ones is zero. Skip the normalisation there.",
    "exp": "Its input is too large. Check the scale of the inputs and the learning rate, or use `logsumexp`.",
    "pow": "Its base is probably negative, or the result too large.",
    "acos|asin": "Its input is probably just outside -1 to 1, from rounding.",
    "mean": "It is probably taken over no elements.",
    ".*": "Look at the size of its inputs, and check that the model's inputs are scaled to about 1.",
}


def explain(facts: Facts) -> list[Hypothesis]:
    """Asks the rules that know why an operation failed, and then those that know only where the NaN lies."""
    found = list(_in_the_inputs(facts))
    if temperature := list(_tiny_temperature(facts)):
        found = temperature + found
    else:
        found += float16_overflow(facts) if facts.non_finite.first or not found else []
        found = [*fully_masked_softmax(facts), *(found or _in_the_weights(facts))]
    lead = "The bad index is a NaN or inf that was cast to an integer. " if facts.may_be_cast_nan else ""
    return [with_fields(each, text=lead + each.text) for each in found or _from_arithmetic(facts)]


def requirement_of(operator: str) -> str:
    """Says what probably went wrong with an operator's input."""
    return next(text for pattern, text in _REQUIREMENTS.items() if re.fullmatch(pattern, operator))


def _tiny_temperature(facts: Facts) -> Readings:
    """Recognises a tiny number that divides the scores before a softmax, or such a setting of `generate`."""
    found = facts.non_finite
    is_elsewhere = found.bad_parameters or (found.first and not re.search("^div$|softmax", found.operator))
    has_softmax = any(re.search("softmax|Categorical", called(hop.node)) for hop in facts.inputs)
    divisions = [hop for hop in facts.inputs if has_softmax and isinstance(getattr(hop.node, "op", None), ast.Div)]
    divisors = [(hop, getattr(hop.node, "right", getattr(hop.node, "value", None))) for hop in divisions]
    setting = Hop(facts.call.statement, facts.call.statement.node), facts.call.keyword("temperature")
    for hop, divisor in [*divisors, setting] if facts.role == "sampling_weight" and not is_elsewhere else ():
        value = facts.bindings.number(divisor, hop.statement)
        if value is not None and 0 <= value <= thresholds.TINY_TEMPERATURE:
            text = f"The scores are divided by a temperature of {number(value)}{at(hop.statement)}, which makes them "
            if value and isinstance(hop.node, ast.BinOp):
                text += "infinite. Take the `argmax` for such a temperature, or divide in float32."
                edits = [put_through(hop.statement, hop.node.left, "{x}.float()")]
            else:
                text += (
                    "infinite. To always take the likeliest token, use `argmax`, or `do_sample=False` in `generate`."
                )
                edits = []
            yield Hypothesis("tiny_temperature", text, remedy(edits), "shown")
            return


def fully_masked_softmax(facts: Facts) -> Readings:
    found, count = facts.non_finite, facts.finding.bad_count
    code = "\n".join(each.text for each in found.statements)
    is_masked = _MINUS_INFINITY.search(code)
    if first := found.first:
        may_be_within = is_masked and _HOLDS_A_SOFTMAX.search(f"{found.operator} {first.site.code}")
        fits = "softmax" in found.operator or bool(may_be_within)
        text = f"The first NaN came from a softmax ({first.site.where}), so one row was probably all -inf"
    else:
        may_be_weights = found.bad_parameters or (count == facts.count and facts.report.context != "alive")
        is_whole_rows = count and count % (facts.shape or [1])[-1] == 0 and facts.finding.bad_values == ["nan"]
        has_softmax = is_masked and re.search(r"(?i)softmax|categorical", code)
        fits = bool(is_whole_rows and has_softmax and not may_be_weights and not found.bad_input)
        text = f"Whole rows of {facts.subject('its input')} are NaN, so the mask probably hides every score in them"
    text += (
        ", and a softmax over nothing is 0/0. Find out why that row has no choice left, as with an empty sequence or a "
        "finished game. If it is expected, leave such rows unmasked and discard their results."
    )
    if fits:
        yield Hypothesis("softmax_fully_masked", text, [], "shown" if first else "likely")


def _in_the_inputs(facts: Facts) -> Readings:
    found, text = facts.non_finite, _spoiled_weights(facts)
    if (source := found.bad_input) is None:
        return
    if hop := source.operation:
        kind = "std" if re.search(r"\.(std|var)\(\)", ast.unparse(hop.node)) else called(hop.node) or "div"
        text += f"`{source.name}` holds NaN or inf, probably from {spot(hop)}. {requirement_of(kind)}"
        if (found.bad_parameters or not found.first) and not found.is_float16([hop.statement]):
            yield Hypothesis("nan_from_arithmetic", text)
        return
    within = f" in {some(map(quoted, source.columns))}" if source.columns else ""
    text += f"`{source.name}`{at(source.statement)} already holds NaN or inf{within}"
    if source.is_computed:
        if not found.first and not found.is_float16(found.statements):
            yield Hypothesis("nan_in_inputs", f"{text}. Check what that line computes it from.")
        return
    drops = source.share <= thresholds.FEW_SAMPLES or facts.may_be_cast_nan
    name, columns, line = source.name, source.columns, ""
    if source.mapping:
        text += f". `map`{at(source.mapping)} gives NaN for each value that its table lacks, so look for another "
        text += "spelling, case or type, or for a second run of that line."
    elif not columns or source.share == 1:
        text += (
            ", so the fault is in the data. Find out why those values are missing, and fill them or drop their rows."
        )
    elif drops:
        text += ", so the fault is in the data. Drop the rows with missing values."
        line = f"{name} = {name}.dropna(subset={columns}).reset_index(drop=True)"
    else:
        text += (
            f", in up to {source.share:.0%} of the rows. Fill those missing values in, for instance with the median."
        )
        line = f"{name} = {name}.fillna({name}[{columns}].median())"
    edits = [after(source.statement, line)] if line and source.statement and not source.statement.definition else []
    yield Hypothesis("nan_in_inputs", text, remedy(edits, remakes_values=True, drops_bad_samples=drops), "shown")


def _spoiled_weights(facts: Facts) -> str:
    """Returns the sentences on parameters that hold NaN or inf, or "" if none does."""
    names, site = some(f"`{name}`" for name in facts.non_finite.bad_parameters), facts.origin.parameters_changed_at
    since = f", and were last changed at {site.where}" if site else ""
    cure = "They stay so: load a checkpoint or build the model again."
    return f"The weights hold NaN or inf ({names}){since}. {cure} " if names else ""


def float16_overflow(facts: Facts) -> Readings:
    found, weights = facts.non_finite, _spoiled_weights(facts)
    model, first = found.half_model, found.first
    if model and weights:
        text = (
            f"{weights}`{model}` has float16 weights, in which gradients overflow and Adam's epsilon rounds to zero. "
            "Keep the weights in float32, and use autocast with a `GradScaler`."
        )
        yield Hypothesis("float16_overflow", text, [], "shown")
        return
    if first:
        fits = first.dtype == "float16" and not _NOT_OVERFLOW.search(found.operator)
        text = f"The first inf or NaN came from `{found.operator}` ({first.site.where})"
    else:
        fits = bool(model) or (found.is_float16(found.statements) and not weights)
        text = f"`{model}` runs" if model else "This runs"
    text += (
        f" in float16, which ends at 65504, so a value probably overflowed. {weights}bfloat16 has the range of float32 "
        "in the same memory. (A T4 or older GPU only emulates it, so prefer float32 there.)"
    )
    if fits:
        edits = ([] if model else _wider_autocast(facts)) or _wider_weights(facts, model or "")
        yield Hypothesis("float16_overflow", text, remedy(edits), "shown" if first else "likely")


def _in_the_weights(facts: Facts) -> Readings:
    found, text = facts.non_finite, _spoiled_weights(facts)
    optimizers = facts.namespace.of_type(torch.optim.Optimizer).values()
    rates = [group.get("lr") for each in optimizers for group in peek.attributes(each).get("param_groups", ())]
    text += f"The first came from `{found.operator}` ({found.first.site.where}). " if found.first else ""
    if (highest := max(filter(peek.is_number, rates), default=0)) >= thresholds.HIGH_LEARNING_RATE:
        text += f"Training has probably diverged: the learning rate is {number(highest)}. Lower it. "
    else:
        text += "Unless they were loaded so, training diverged, or one step got a NaN from its inputs or arithmetic. "
    if found.bad_parameters:
        yield Hypothesis("nan_in_weights", f"{text}Train under `%%cudadebug --nan` to stop at that step.", [], "shown")


def _from_arithmetic(facts: Facts) -> Readings:
    """Names the operation itself, where nothing more is known of why it failed."""
    found, risky = facts.non_finite, risky_among(facts.inputs)
    if found.first and (name := found.operator):
        text = f"The first NaN or inf came from `{name}` ({found.first.site.where}). {requirement_of(name)}"
        yield Hypothesis("nan_from_arithmetic", text, [], "shown")
    elif len({hop.statement for hop in risky}) == 1:
        text = f"On its way, {spot(risky[0])} can give NaN or inf. {requirement_of(called(risky[0].node) or 'div')}"
        yield Hypothesis("nan_from_arithmetic", text, [], "open")


def _wider_autocast(facts: Facts) -> list[Edit]:
    if header := float16_autocast([*facts.non_finite.statements, *facts.running, *facts.bindings.statements]):
        call, wider = header.calls("autocast")[0], "torch.bfloat16"
        given = argument(call, None if "cuda.amp" in header.text else 1, "dtype")
        return [replace(header, {given: wider}) if given else with_keywords(header, call, dtype=wider)]
    settings = [each for each in facts.bindings.calls if constant(argument(each[1], None, "fp16")) is True]
    return [with_keywords(*each, fp16=None, bf16=True) for each in settings[:1]]


def _wider_weights(facts: Facts, model: str) -> list[Edit]:
    """Changes the statement that made the model or the tensor float16."""
    statements = sorted([*facts.non_finite.statements, *facts.bindings.statements], key=lambda it: model not in it.text)
    casts = [replace(each, {}) for each in statements if _FLOAT16.search(each.text) and "autocast" not in each.text]
    return [edit._replace(code=_FLOAT16.sub(".bfloat16", edit.code)) for edit in casts[:1]]
