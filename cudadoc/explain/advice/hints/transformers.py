"""Sequences of tokens that a model has no room for: their ids, types, positions, cache slots and image features."""

import ast
import re

from torch import nn

from ....program.adapters import transformers
from ....program.namespace import Layer
from ....program.objects import peek
from ....program.source.document import Statement
from ....program.source.edits import Edit, after, before, operand, replace, with_keywords
from ....program.source.flow import calls_among
from ....program.source.nodes import argument, called, constant, last_name, receiver, variable_of
from ....program.source.usage import nodes_in
from ....program.vocabularies import Vocabulary
from .. import thresholds
from ..facts import Facts
from ..fixes import samples
from ..fixes.resize import resized
from ..hypothesis import Hypothesis, Readings, Remedy, remedy
from ..phrases import numbered, quoted, some, the_size

_DEFAULT_NEW_TOKENS = 20
_FED = "decoder_input_ids"
_FROZEN = " LoRA freezes the embeddings, so train and save the new rows with `modules_to_save`, or they stay random."


def outside_vocabulary(facts: Facts) -> Readings:
    vocabulary, model = facts.vocabulary, _pretrained_model(facts)
    if vocabulary is None:
        yield from _just_past_the_end(facts, model) if model else ()
        return
    texts = [f"{number} ({quoted(text)})" for number in facts.numbers if (text := vocabulary.text(number))]
    if len(texts) < len(facts.numbers):
        return
    text = f"`{vocabulary.path}` gives {numbered('id', texts)}, but {the_size(facts)}. "
    is_ordinary = vocabulary.is_tokenizer and facts.numbers[0] < vocabulary.base_size
    if model and is_ordinary and (checkpoint := transformers.checkpoint_name(model.module)):
        text += (
            "These are not added tokens, so the tokenizer probably belongs to another model, and resizing would "
            "leave every id meaning the wrong word. Use this model's own tokenizer."
        )
        yield Hypothesis("wrong_tokenizer", text, _own_tokenizer(facts, vocabulary, checkpoint), "shown")
    elif model and not is_ordinary:
        text += "Tokens were probably added without resizing the model. Do that before you create the optimizer."
        edits, is_frozen = _resized_embeddings(facts, model, vocabulary), _has_frozen_rows(facts, model)
        edits += _trainable_embeddings(facts, model) if is_frozen and edits else []
        remedies = remedy(edits, new_size=_rows_for(facts, vocabulary), keeps_rows=True)
        yield Hypothesis("tokens_added", text + _FROZEN * is_frozen, remedies, "shown")
    else:
        fitting = (
            each for each in facts.vocabularies if each.base_size == facts.bound and not each.text(facts.largest)
        )
        if (other := next(fitting, None)) and any(other.text(n) != vocabulary.text(n) for n in (1, facts.bound - 1)):
            text += f"That is the size of `{other.path}`, so the two vocabularies are probably mixed up."
        else:
            text += f"It was probably sized by a count that leaves some ids out, and needs `{vocabulary.size_code}`."
        yield Hypothesis("tokens_added", text, _for_vocabulary(facts, vocabulary), "shown")


def _rows_for(facts: Facts, vocabulary: Vocabulary) -> int:
    rows = max(facts.largest, vocabulary.base_size - 1)
    while vocabulary.text(rows) is not None:
        rows += 1
    return rows


def _for_vocabulary(facts: Facts, vocabulary: Vocabulary) -> list[Remedy]:
    """Sizes the table for a vocabulary: by its own size, if it has stopped growing when the table is built."""
    changed = facts.bindings.of_name(variable_of(vocabulary.path), None)
    size, order = facts.size, facts.bindings.program.top_level
    is_settled = size and changed and size.statement in order and order.index(changed[0]) < order.index(size.statement)
    return resized(facts, _rows_for(facts, vocabulary), vocabulary.size_code if is_settled else None)


def _resized_embeddings(facts: Facts, model: Layer, vocabulary: Vocabulary) -> list[Edit]:
    """Resizes once the model and the new tokens are there, and if possible before the model is wrapped for LoRA."""
    bindings, order = facts.bindings, facts.bindings.program.top_level
    added = [each for each in bindings.of_name(variable_of(vocabulary.path), None)[:1] if each in order]
    resize = f".resize_token_embeddings({vocabulary.size_code})"
    for statement, call in bindings.calls_to("get_peft_model"):
        if call.args and statement in order and all(order.index(each) < order.index(statement) for each in added):
            return [before(statement, statement.code(call.args[0]) + resize)]
    places = [*added, *filter(None, [bindings.definition(variable_of(model.path))])]
    return [after(each, model.path + resize) for each in sorted(places, key=order.index)[-1:]]


def _pretrained_model(facts: Facts) -> Layer | None:
    """Returns the outermost transformers model around the table or the head that stands for the vocabulary."""
    layer = facts.limit.layer if facts.limit.key == "vocab_size" or facts.kind == "token" else None
    around = layer.lineage if layer else []
    return next((each for each in around if transformers.is_pretrained_model(each.module)), None)


def _own_tokenizer(facts: Facts, vocabulary: Vocabulary, checkpoint: str) -> list[Remedy]:
    """Tokenizes with the model's own tokenizer. The one in use is replaced only if no other model may need it."""
    code, wrong = f"AutoTokenizer.from_pretrained({checkpoint!r})", facts.variables.get(vocabulary.path)
    names = {each.path: transformers.tokenizer_name(facts.variables.get(each.path)) for each in facts.vocabularies}
    own = next((path for path, name in names.items() if name == checkpoint), None)
    if own or names[vocabulary.path] in {transformers.checkpoint_name(each.module) for each in facts.namespace.layers}:
        uses = [(at, each) for at, call in calls_among(facts.inputs) for each in (call.func, receiver(call))]
        uses = [(at, each) for at, each in uses if wrong is not None and facts.bindings.value(each, at) is wrong]
    else:
        uses = [made] if (made := facts.bindings.only_source(vocabulary.path, facts.call.statement)) else []
        for at, maker in uses:
            if isinstance(maker, ast.Call) and "AutoTokenizer" in ast.unparse(maker.func) and maker.args:
                uses, code = [(at, maker.args[0])], repr(checkpoint)  # its other arguments stay
    return remedy([replace(at, {each: own or code}) for at, each in uses], remakes_values=True)


def _has_frozen_rows(facts: Facts, model: Layer) -> bool:
    if configs := facts.bindings.calls_to("LoraConfig"):
        return not re.search(r"embed|wte|trainable_token", ast.unparse(configs[0][1]))
    return any(transformers.is_peft_model(each.module) for each in model.lineage)


def _trainable_embeddings(facts: Facts, model: Layer) -> list[Edit]:
    """Adds the embedding and the head to the modules that the user's LoraConfig trains."""
    table = facts.limit.layer
    names = [table.path.rpartition(".")[2]] if table and peek.is_a(table.module, nn.Embedding) else []
    names += ["lm_head"] if names and peek.attribute(model.module, "lm_head") is not None else []
    for statement, call in facts.bindings.calls_to("LoraConfig") if names else ():
        given = argument(call, None, "modules_to_save")
        code = f"[*{statement.code(given)}, {str(names)[1:]}" if given else str(names)
        return [with_keywords(statement, call, modules_to_save=code)]
    return []


def _just_past_the_end(facts: Facts, model: Layer) -> Readings:
    """Recognises added tokens with no tokenizer to ask, by ids that follow a pretrained table's last row."""
    is_special = facts.writer or transformers.special_id_settings(model.module, facts.largest)
    if facts.role == "token" and facts.limit.key == "vocab_size" and not is_special:
        text = f"The ids reach {facts.largest:,}, but {the_size(facts)}. "
        if facts.largest < facts.bound + thresholds.MAX_ADDED_TOKENS:
            text += "So tokens were probably added. Call `resize_token_embeddings` with the tokenizer's length."
            yield Hypothesis("tokens_added", text + _FROZEN * _has_frozen_rows(facts, model))
        elif len(facts.numbers) > 1:
            yield Hypothesis("wrong_tokenizer", f"{text}So they probably come from another model's tokenizer.")


def special_id(facts: Facts) -> Readings:
    """Recognises an id that the model's own settings put into its input, and that it has no row for."""
    model, (number, *others) = _pretrained_model(facts), facts.numbers
    if model and not others and (settings := transformers.special_id_settings(model.module, number)):
        text = f"The model puts {number} into its input, from {some(f'`{model.path}.{each}`' for each in settings)}, "
        text += f"but {the_size(facts)}. Set that to the tokenizer's id for the token."
        yield Hypothesis("special_token_id", text, [], "shown")


def token_types(facts: Facts) -> Readings:
    text, hop = f"The token types go up to {facts.largest:,}, but {the_size(facts)}. ", facts.passed
    if facts.largest >= thresholds.MAX_TOKEN_TYPES:
        text += "These are probably token ids or positions, passed in the wrong place. Pass the arguments by name."
        edits = []
    else:
        text += "They probably come from another model's tokenizer, or number too many segments. Leave them out."
        edits = [replace(hop.statement, {hop.node: "None"})] if hop else []
        if hop and hop.keys:
            edits = [before(hop.statement, f'{operand(hop.statement, hop.node)}.pop("token_type_ids", None)')]
    yield Hypothesis("token_types", text, remedy(edits, skipped=facts.numbers, remakes_values=True))


def image_tokens(facts: Facts) -> Readings:
    width, chosen, held = (facts.shape or [1])[-1], facts.numbers[0], int(facts.finding.valid.high or 0)
    if len(facts.shape) < 2 or chosen % width or held % width or facts.indexed.shape[-1:] != [width]:
        text = (
            f"The mask, broadcast to {tuple(facts.shape)}, selects {chosen:,} elements. The source has only {held:,}."
        )
        yield Hypothesis("mask_larger_than_source", text)
    else:
        text = (
            f"The mask marks {chosen // width:,} tokens, but there are features for only {held // width:,}. In a "
            "vision-language model, the text then holds more image placeholder tokens than the images give features. "
            "Make both in one call of the model's own processor, with one placeholder for each image, and keep its "
            "image size and patch size."
        )
        yield Hypothesis("image_tokens", text)


def cache_full(facts: Facts) -> Readings:
    text = (
        f"The key-value cache is full: it has {facts.bound:,} slots, and this step writes to slot {facts.largest:,}. "
        "Its length (`max_cache_len`) must cover the prompt and all the new tokens. Reset a cache that is used again."
    )
    yield Hypothesis("cache_full", text, remedy(_larger_cache(facts)), "shown")


def too_long(facts: Facts) -> Readings:
    offset, limit = _unused_rows(facts), facts.finding.limit
    most, length = facts.bound - offset, facts.largest + 1 - offset
    setting = f" (`{limit.setting}`)" if limit and limit.setting else ""
    text = f"The sequence is too long: it has {length:,} tokens, and the model has positions for {most:,}{setting}."
    text += f" The first {offset} of the table's {facts.bound:,} rows are not used." if offset else ""
    cure, remedies = _shortened(facts, length, most)
    needs_count = bool(facts.origin.length_limit and facts.origin.samples and not remedies)
    yield Hypothesis("sequence_too_long", text + cure, remedies, "shown", needs_count=needs_count)


def _shortened(facts: Facts, length: int, most: int) -> tuple[str, list[Remedy]]:
    """Says how to keep a sequence of `length` tokens within `most` positions, and gives the remedies for that."""
    call, text, new_tokens = facts.call, "", facts.number(facts.call.keyword("max_new_tokens"))
    lineage = facts.limit.layer.lineage if facts.limit.layer else []
    reads_prompt_apart = facts.count > 1 and any(transformers.is_encoder_decoder(each.module) for each in lineage)
    if called(call.node) == "generate" and not reads_prompt_apart:
        text += " The prompt and the new tokens both count."
        if length == most + 1:
            return f"{text} Stop in time.", remedy(call.with_keywords(max_new_tokens=None, max_length=most))
        most -= min(new_tokens or _DEFAULT_NEW_TOKENS, most // 2)
    elif transformers.is_pipeline(facts.callee):
        edits = call.with_keywords(truncation=True, max_length=most - min(new_tokens or 0, most // 2))
        return " Split the text, or let the pipeline cut it.", remedy(edits)
    if length == most + 1 and (edits := _sliding_window(facts, most)):
        return f"{text} It grows while you generate, so give the model only the last {most:,}.", remedy(edits)
    if long_ones := samples.known_bad_samples(facts) if facts.origin.length_limit else []:
        text += f" {numbered('Sample', long_ones)} {'are' if len(long_ones) > 1 else 'is'} longer than that."
    if edits := _truncated(facts, most):
        return f"{text} Split the text, or let the tokenizer truncate it.", remedy(edits, remakes_values=True)
    affected = sum(split.bad_samples for split in facts.scanned) or facts.origin.affected
    surveyed = sum(split.samples for split in facts.scanned) or facts.origin.surveyed
    if long_ones and surveyed and affected <= thresholds.FEW_SAMPLES * surveyed:
        return f"{text} Split or truncate such samples, or leave them out.", samples.left_out(facts)
    if not call.direct:
        return f"{text} Split or truncate the inputs to {most:,} tokens.", []
    text += f" Crop the inputs to {most:,}"
    if facts.kind == "index":
        return f"{text}, or compute the table for the longest position: {the_size(facts)}.", []
    text += ". Or, if the model is still to be trained, give the table a row for each position of the longest."
    longest = max([length, *(int(split.high or 0) for split in facts.scanned if facts.origin.length_limit)])
    return text, resized(facts, longest)


def _unused_rows(facts: Facts) -> int:
    """Counts the first rows of the table that the model leaves unused, as BART and RoBERTa do."""
    if facts.call.direct:
        return 0
    if (offset := peek.integer(facts.table, "offset")) is not None:
        return offset
    if (padding := peek.integer(facts.table, "padding_idx")) is not None:
        return padding + 1
    return max(0, min(2, facts.largest + 1 - facts.shape[-1])) if facts.count > 1 else 0


def _truncated(facts: Facts, most: int) -> list[Edit]:
    """Adds truncation to the call of the tokenizer that feeds the failing call, and to those for the other splits."""
    for statement, call in [*calls_among(facts.inputs), *facts.bindings.calls]:
        is_encoding = called(call) in ("encode", "encode_plus", "batch_encode_plus", "apply_chat_template")
        if transformers.is_tokenizer(facts.bindings.value(receiver(call) if is_encoding else call.func, statement)):
            twins = facts.bindings.twins(statement, call)
            same = [each for each in twins if ast.dump(each[1].func) == ast.dump(call.func)]
            return [with_keywords(*each, truncation=True, max_length=most) for each in same]
    return []


def _sliding_window(facts: Facts, most: int) -> list[Edit]:
    """Gives the model only the end of a sequence that a loop extends."""
    for statement, call in facts.bindings.calls_to("cat"):
        match statement.node, getattr(argument(call, 0), "elts", None):
            case ast.Assign([ast.Name(name)]), [ast.Name(first), *_] if first == name and statement.loop:
                for user, use in (each for each in facts.bindings.calls if each[0].loop is statement.loop):
                    if last_name(argument(use, 0)) == name and facts.bindings.function_behind(use.func, user):
                        return [replace(user, {use.args[0]: f"{name}[:, -{most}:]"})]
    return []


def _larger_cache(facts: Facts) -> list[Edit]:
    """Adds the number of steps of the decoding loop to `max_cache_len`."""
    steps, loop = facts.number(facts.call.keyword("max_new_tokens")), facts.call.statement.loop
    if not steps and loop and called(counter := getattr(loop.node, "iter", None)) == "range":
        steps = facts.bindings.number(counter.args[:2][-1], loop)  # type: ignore[union-attr]
    for statement, maker in facts.bindings.calls:
        if steps and (size := argument(maker, None, "max_cache_len")):
            is_prompt_too_long = facts.count > 1
            code = str(facts.largest + 1 + steps) if is_prompt_too_long else f"{operand(statement, size)} + {steps}"
            return [replace(statement, {size: code})]
    return []


def placeholder(facts: Facts) -> Readings:
    """Recognises a negative id, other than the usual marks, among the tokens of a language model."""
    marker, *others = facts.numbers
    text, edits = f"{marker} is probably a placeholder for an image or the like. ", []
    if facts.runs(transformers.LOGITS_PROCESSOR, innermost=True):
        text += (
            "`repetition_penalty` looks up the score of every id in the prompt. Drop that option, or use a real id "
            "that the text never holds as the placeholder. The pad id will not do, since it is masked out."
        )
        edits = facts.call.with_keywords(repetition_penalty=None) if facts.call.keyword("repetition_penalty") else []
    else:
        text += (
            "It reached the embedding, so the step that puts the image's features in its place did not run. Check "
            "that the image is passed. If you build the embeddings yourself, look up a stand-in there and overwrite it."
        )
    if not others and marker not in (-1, -100) and marker > -1000:
        yield Hypothesis("placeholder", text, remedy(edits, skipped=[marker]))


def labels_as_decoder_input(facts: Facts) -> Readings:
    """Recognises an encoder-decoder that is given its labels, with their -100, as the decoder's input too."""
    model = _pretrained_model(facts)
    fits = facts.numbers == [-100] and model and transformers.is_encoder_decoder(model.module)
    if fits and (edits := [edit for each in facts.bindings.statements for edit in _without_decoder_input(each)]):
        text = (
            "The -100 that hides padding from the loss is probably in `decoder_input_ids` too, and an embedding cannot "
            "skip it. Pass only `labels`: the model then makes the decoder's input from them, one step late. Given the "
            "labels themselves, the decoder could copy its answer."
        )
        yield Hypothesis("ignore_index", text, remedy(edits, remakes_values=True, skipped=[-100]))


def _without_decoder_input(statement: Statement) -> list[Edit]:
    """Takes `decoder_input_ids` out of a call or a dict that has `labels` too."""
    for node in nodes_in(statement.node):
        if isinstance(node, ast.Call) and {_FED, "labels"} <= {each.arg for each in node.keywords}:
            return [with_keywords(statement, node, decoder_input_ids=None)]
        if isinstance(node, ast.Dict) and {_FED, "labels"} <= set(map(constant, node.keys)):
            pairs = [(key, value) for key, value in zip(node.keys, node.values, strict=True) if constant(key) != _FED]
            kept = (f"{f'{statement.code(key)}: ' if key else '**'}{statement.code(value)}" for key, value in pairs)
            return [replace(statement, {node: "{" + ", ".join(kept) + "}"})]
    return []
