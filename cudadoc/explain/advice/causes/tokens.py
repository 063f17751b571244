"""Token ids and token types that the model has no row for."""

from __future__ import annotations

import ast
import re

from ....program.adapters import transformers
from ....program.source.nodes import argument, variable_of
from .. import thresholds
from ..facts import Facts
from ..facts.namespace import Layer
from ..facts.vocabulary import Vocabulary
from ..fixes import resize
from ..fixes.edits import Edit, before, operand, replace, with_keywords
from ..phrases import quoted, some, the_size
from ..proposal import Proposal


def outside_vocabulary(facts: Facts) -> list[Proposal]:
    vocabulary, model = facts.vocabulary, _pretrained_model(facts)
    if facts.is_negative:
        return []
    if vocabulary is None:
        return _just_past_the_end(facts, model) if model else []
    texts = [vocabulary.text(number) for number in facts.numbers]
    if not all(texts):
        return []
    shown = some(f"{number} ({quoted(str(text))})" for number, text in zip(facts.numbers, texts, strict=True))
    text = f"`{vocabulary.path}` gives {'ids' if len(texts) > 1 else 'id'} {shown}, but {the_size(facts)}. "
    if model and vocabulary.is_tokenizer and facts.numbers[0] < vocabulary.base_size:
        if checkpoint := transformers.checkpoint_name(model.module):
            text += (
                "These are not added tokens, so the tokenizer probably belongs to another model, and resizing would "
                "leave every id meaning the wrong word. Load this model's own, and tokenize again."
            )
            return [Proposal("wrong_tokenizer", text, _own_tokenizer(facts, vocabulary, checkpoint), "shown")]
        text += "The config's `vocab_size` must be the tokenizer's."
        return [Proposal("tokens_added", text, resize.for_vocabulary(facts, vocabulary), "shown")]
    if model:
        text += "Tokens were probably added without resizing the model. Do that before you create the optimizer."
        edits = resize.resized_embeddings(facts, model, vocabulary.size_code, variable_of(vocabulary.path))
        return [Proposal("tokens_added", text, edits, "shown"), *_frozen_rows(facts, model)]
    fitting = (each for each in facts.vocabularies if each.base_size == facts.bound and each is not vocabulary)
    other = next((each for each in fitting if not each.text(facts.largest)), None)
    if other and any(other.text(each) != vocabulary.text(each) for each in (1, facts.bound - 1)):
        text += f"That is the size of `{other.path}`, so the two vocabularies are probably mixed up."
    else:
        text += f"It was probably sized by a count that leaves some ids out, and needs `{vocabulary.size_code}`."
    return [Proposal("tokens_added", text, resize.for_vocabulary(facts, vocabulary), "shown")]


def _pretrained_model(facts: Facts) -> Layer | None:
    is_vocabulary = facts.limit.key == "vocab_size" or facts.kind == "token"
    return next(
        (each for each in facts.limit.lineage if is_vocabulary and transformers.is_pretrained_model(each.module)), None
    )


def _own_tokenizer(facts: Facts, vocabulary: Vocabulary, checkpoint: str) -> list[Edit]:
    code = f"AutoTokenizer.from_pretrained({checkpoint!r})"
    made = facts.bindings.definition(vocabulary.path)
    if not made or not isinstance(made.node, ast.Assign) or not isinstance(call := made.node.value, ast.Call):
        return [Edit(f"{vocabulary.path} = {code}")]
    is_auto = ast.unparse(call.func).endswith("AutoTokenizer.from_pretrained") and call.args
    return [replace(made, {call.args[0]: repr(checkpoint)} if is_auto else {call: code})]


def _frozen_rows(facts: Facts, model: Layer) -> list[Proposal]:
    configs = [call for _, call in facts.bindings.calls_to("LoraConfig")]
    if not configs and not any(transformers.is_peft_model(each.module) for each in facts.limit.lineage):
        return []
    if configs and re.search(r"embed|wte|trainable_token", ast.unparse(configs[0])):
        return []
    text = (
        "LoRA freezes the embeddings, so the new rows would stay random. Unless they are only padding, train and save "
        "them with `modules_to_save`."
    )
    return [Proposal("tokens_added", text, resize.trainable_embeddings(facts, model))]


def _just_past_the_end(facts: Facts, model: Layer) -> list[Proposal]:
    """Recognises added tokens with no tokenizer to ask, by ids that follow a pretrained table's last row."""
    if facts.role != "token" or facts.limit.key != "vocab_size" or facts.suspect("pad", "fill", "write"):
        return []
    if transformers.special_id_settings(model.module, facts.largest):
        return []
    text = f"The ids reach {facts.largest:,}, but {the_size(facts)}. "
    if facts.largest >= facts.bound + thresholds.MAX_ADDED_TOKENS:
        text += (
            "That is far past it, so they probably come from another model's tokenizer. Tokenize with this model's own."
        )
        return [Proposal("wrong_tokenizer", text)] if len(facts.numbers) > 1 else []
    text += (
        "That is just past it, so tokens were probably added without resizing the model. Call "
        "`resize_token_embeddings` with the tokenizer's length."
    )
    return [Proposal("tokens_added", text), *_frozen_rows(facts, model)]


def special_id(facts: Facts) -> list[Proposal]:
    """Recognises an id that the model's own settings put into its input, and that it has no row for."""
    model = _pretrained_model(facts)
    settings = transformers.special_id_settings(model.module, facts.numbers[0]) if model else []
    if not model or not settings or len(facts.numbers) > 1 or facts.role != "token":
        return []
    text = (
        f"{some(f'`{model.path}.{each}`' for each in settings)} {'is' if len(settings) == 1 else 'are'} "
        f"{facts.numbers[0]}, which the model puts into its input, but {the_size(facts)}. Set "
        f"{'it' if len(settings) == 1 else 'them'} to the tokenizer's id for that token."
    )
    return [Proposal("special_token_id", text, [], "shown")]


def token_types(facts: Facts) -> list[Proposal]:
    if facts.role != "token_type" or facts.is_negative:
        return []
    if facts.largest >= thresholds.MAX_TOKEN_TYPES:
        text = (
            f"The token types reach {facts.largest:,}, while {the_size(facts)}. These are probably token ids or "
            "positions, passed in the wrong place. Pass the arguments by name."
        )
        return [Proposal("token_types", text)]
    text = f"The token types go up to {facts.largest}, but {the_size(facts)}. "
    if facts.call and facts.call.direct:
        text += "It probably needs a row for each."
        return [Proposal("token_types", text, resize.resized(facts, facts.largest + 1))]
    if facts.bound == 1:
        text += (
            "The model was trained without them, and they probably come from another model's tokenizer. Leave them out."
        )
    else:
        text += f"They probably number more than {facts.bound} segments. Use at most {facts.bound}, or leave them out."
    return [Proposal("token_types", text, _without_types(facts))]


def _without_types(facts: Facts) -> list[Edit]:
    call, hop = facts.call, facts.passed
    if not call or not hop or not isinstance(call.node, ast.Call) or not isinstance(hop.node, ast.expr):
        return []
    if hop.keys:
        return [before(call.statement, f'{operand(call.statement, hop.node)}.pop("token_type_ids", None)')]
    if argument(call.node, None, "token_type_ids"):
        return [with_keywords(call.statement, call.node, token_type_ids=None)]
    return [replace(call.statement, {hop.node: "None"})]
