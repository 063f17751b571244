"""Finite numbers that are not the probabilities, weights or scales that a call takes."""

import ast
import re

import torch
from torch import nn

from ....program.objects import peek
from ....program.source.edits import Edit, replace
from ....program.source.flow import Hop, calls_among
from ....program.source.nodes import bare, called
from ....report.render.words import number
from .. import thresholds
from ..facts import Facts
from ..fixes import recode
from ..hypothesis import Hypothesis, Readings, Remedy, remedy
from ..phrases import at, spot


def _range(facts: Facts, otherwise: str) -> tuple[float, float, str]:
    """Returns the ends of the bad argument's values, and a clause that gives them."""
    low, high = facts.finding.spread.minimum or 0, facts.finding.spread.maximum or 0
    return low, high, f"The values in {facts.subject(otherwise)} run from {number(low)} to {number(high)}"


def _last_layer(facts: Facts) -> str:
    """Names the last module or function that the values came out of, in lower case."""
    for statement, call in calls_among(facts.flow):
        module = facts.bindings.value(call.func, statement)
        while peek.is_a(module, nn.Sequential) and (parts := list(peek.attributes(module)["_modules"].values())):
            module = parts[-1]
        if peek.package_of(type(module)) == "torch" and peek.is_a(module, nn.Module):
            return peek.class_name(module).lower().replace("logsoftmax", "log_softmax")
        if re.fullmatch(r"sigmoid|softmax|log_softmax|logsigmoid|tanh|relu", called(call)):
            return called(call)
        if bare(call) is call and not facts.bindings.function_behind(call.func, statement):
            break  # what an unknown call does to its input is not known
    return next((name for name in ("sigmoid", "tanh") if any(name in op for op in facts.origin.operators[-4:])), "")


def _arithmetic(facts: Facts) -> Hop | None:
    """Returns the nearest arithmetic or sum on the value's way."""
    hops = (hop for hop in facts.flow if isinstance(hop.node, (ast.BinOp, ast.AugAssign)) or called(hop.node) == "sum")
    return next(hops, None)


def predictions(facts: Facts) -> Readings:
    """Tells raw scores from probabilities that arithmetic took out of their range."""
    (low, high, text), last = _range(facts, "the input"), _last_layer(facts)
    if (miss := max(-low, high - 1)) < thresholds.ROUNDING or last in ("sigmoid", "softmax"):
        if hop := _arithmetic(facts):
            cure, edits = _back_in_range(facts, hop, miss)
            text += f". They probably were probabilities until {spot(hop)}. {cure}"
            yield Hypothesis("not_probabilities", text, remedy(edits))
    elif facts.finding.op != "aten::binary_cross_entropy":
        text += ", so they are probably not probabilities. Put scores through a sigmoid, divide pixels by 255, and do "
        yield Hypothesis("not_probabilities", text + "not normalise them.")
    elif last in ("tanh", "relu", "log_softmax", "logsigmoid"):
        text += f", after a `{last}`. End in a sigmoid, or in no activation with `BCEWithLogitsLoss`."
        yield Hypothesis("bce_logits", text)
    else:
        text += (
            ", so they are probably raw scores that never went through a sigmoid. Use the loss that applies one "
            "itself, and compare the scores with 0, not 0.5, to predict."
        )
        yield Hypothesis("bce_logits", text, remedy(_with_logits(facts)))


def _with_logits(facts: Facts) -> list[Edit]:
    """Changes the loss to the one that applies a sigmoid itself."""
    if (node := facts.call.direct_call) and called(node) == "binary_cross_entropy":
        return [replace(facts.call.statement, {node.func: f"{facts.call.callee}_with_logits"})]
    for statement, maker in facts.makers_of_callee:
        if called(maker) == "BCELoss":
            loss = statement.code(maker.func).replace("BCELoss", "BCEWithLogitsLoss")
            return [replace(statement, {maker.func: loss if "." in loss else f"nn.{loss}"})]
    return []


def _back_in_range(facts: Facts, hop: Hop, miss: float) -> tuple[str, list[Edit]]:
    """Says how to keep this arithmetic on probabilities within their range, and gives the edits for that."""
    match hop.node:
        case ast.BinOp(left, ast.Add(), right) if 0 < (facts.number(right, hop) or 0) < thresholds.ROUNDING:
            cure = "That epsilon takes a 1 just past the end. The loss guards its own logarithm, so it needs none."
            return cure, [replace(hop.statement, {hop.node: hop.statement.code(left)})]
    if miss <= min(thresholds.ROUNDING_STEPS * torch.finfo(getattr(torch, facts.dtype)).eps, thresholds.ROUNDING):
        cure = "They miss the range by no more than a rounding error, so here it is safe to clamp them."
        return cure, facts.call.with_bad("{x}.clamp(0, 1)")
    return "Average them rather than add them, or combine the scores before the sigmoid.", []


def targets(facts: Facts) -> Readings:
    low, high, text = _range(facts, "the target")
    distinct = facts.values.unique().tolist() if facts.values is not None else []
    is_whole = bool(distinct) and all(value == int(value) for value in distinct)
    has_void = len(distinct) == 3 and distinct[1] == 1 and high >= thresholds.BRIGHT
    if has_void or (is_whole and low < 0 and distinct != [-1, 1]):
        text += ". The value outside 0 to 1 probably marks missing labels, which this loss cannot skip."
        yield Hypothesis("ignore_index", f"{text} Select the others from both its arguments.")
    elif low >= 0 and thresholds.BRIGHT <= high <= 255 and (high == 255 or len(facts.shape) >= 3):
        text += ", so they are probably pixels that were never scaled. Divide them by 255."
        yield Hypothesis("bce_target_255", text, _divided_by_255(facts))
    elif distinct in ([-1, 1], [1, 2]):
        text += ", and those two are probably the classes. Make them 0 and 1 in every split."
        cause, template = ("labels_signed", "({x} + 1) / 2") if low < 0 else ("labels_one_based", "{x} - 1")
        yield Hypothesis(cause, text, recode.recode(facts, recode.arithmetic(template, {int(low): 0, int(high): 1})))
    elif is_whole:
        text += ". These are probably class numbers, and this loss is for two classes, 0 and 1."
        yield Hypothesis("bce_targets", f"{text} Use `CrossEntropyLoss`, with an output for each class.")
    else:
        text += f", after {spot(hop)}" if (hop := _arithmetic(facts)) else ""
        text += (
            ". This loss needs targets from 0 to 1, also where they are normalised, smoothed or noisy. Keep them "
            "within that, use `MSELoss` if they are quantities, or check that the prediction comes first."
        )
        yield Hypothesis("bce_targets", f"{text} `BCEWithLogitsLoss` would end the error, but not the fault.")


def _divided_by_255(facts: Facts) -> list[Remedy]:
    """Scales the targets. Where the model reads the same picture, scaling it at the loss alone would not do."""
    remedies, call = recode.recode(facts, recode.arithmetic("{x} / 255", {}, 255)), facts.call
    behind = facts.inputs_of(Hop(call.statement, call.other)) if call.other else []
    fields = [{(id(hop.node), hop.keys) for hop in hops if hop.keys} for hops in (behind, facts.flow)]
    return [each for each in remedies if not (each.promise.at_call and fields[0] & fields[1])]


def sampling_weights(facts: Facts) -> Readings:
    (low, high, text), last = _range(facts, "the weights"), _last_layer(facts)
    if facts.kind == "row_total":
        hop = _arithmetic(facts) or next((each for each in facts.flow if isinstance(each.node, ast.Assign)), None)
        text = (
            f"A whole row of {facts.subject('the weights')} is zero{at(hop.statement if hop else None)}. A mask, a "
            "filter such as top-p, or an underflow has probably removed every choice. Keep one, or leave such rows out."
        )
        yield Hypothesis("no_choice_left", text)
    elif last != "softmax" and low <= -thresholds.ROUNDING:
        is_log = high <= 0 or last == "log_softmax"
        kind, cure = ("log-probabilities", "exp()") if is_log else ("raw scores", "softmax(-1)")
        text += f", so they are probably {kind}. Apply `{cure}`, or pass them to `Categorical` as `logits=`."
        yield Hypothesis("not_probabilities", text, remedy(facts.call.with_bad(f"{{x}}.{cure}")))


def negative_scale(facts: Facts) -> Readings:
    text = f"{_range(facts, 'it')[2]}, so it is probably a layer's raw output or a logarithm. "
    text += "Make it positive with `softplus` or `exp` where it is computed."
    yield Hypothesis("negative_scale", text, remedy(facts.call.with_bad("torch.nn.functional.softplus({x})")))
