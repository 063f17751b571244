"""Lines that give a layer or a table a new size, where it is built."""

from __future__ import annotations

import ast

from torch import nn

from ....program.adapters import transformers
from ....program.objects import peek
from ....program.source.document import Statement
from ....program.source.nodes import argument, called, variable_of
from ..facts import Facts
from ..facts.namespace import Layer
from ..facts.size import SIZE_NAME
from ..facts.vocabulary import Vocabulary
from .edits import Edit, after, before, replace, with_keywords
from .paste import first_pasteable

_CONVOLUTION_DEFAULTS = {
    "kernel_size": None,
    "stride": 1,
    "padding": 0,
    "dilation": 1,
    "output_padding": 0,
    "groups": 1,
}


def resized(facts: Facts, needed: int, code: str | None = None) -> list[Edit]:
    """Gives the layer a new size. `code` is an expression for that, which is preferred where its names exist."""
    if facts.is_pretrained and facts.limit.key == "num_labels":
        return _with_num_labels(facts, needed)
    if (size := facts.size) and size.added:
        return [replace(size.statement, {size.node: str(needed - size.added)})]
    if size:
        is_counted = not isinstance(size.node, ast.Constant) and needed == facts.bound + 1
        plain = f"{size.code} + 1" if is_counted and not isinstance(size.node, ast.IfExp) else str(needed)
        options = [_parameter_worth(facts, size.statement, needed), code, plain]
        edits = [replace(size.statement, {size.node: each}) for each in options if each and each != size.code]
        return first_pasteable(facts, *([edit] for edit in edits))
    return [] if facts.is_pretrained else replaced_layer(facts, needed)


def _parameter_worth(facts: Facts, statement: Statement, number: int) -> str | None:
    """Returns a variable of the same function that already has the right size."""
    names = sorted(statement.function.local_names) if statement.function else []
    fitting = (name for name in names if SIZE_NAME.search(name))
    return next((name for name in fitting if facts.bindings.number(ast.Name(name), statement) == number), None)


def replaced_layer(facts: Facts, needed: int) -> list[Edit]:
    """Replaces the layer straight after the model is built, and so before an optimizer collects its parameters."""
    layer = facts.limit.layer
    options = _layer_arguments(layer.module, needed) if layer else None
    if not layer or not options or not (built := facts.bindings.definition(variable_of(layer.path))):
        return []
    made = f"nn.{peek.class_name(layer.module)}({', '.join(options)})"
    return [after(built, f"{layer.path} = {made}.to({layer.path}.weight)")]


def for_vocabulary(facts: Facts, vocabulary: Vocabulary) -> list[Edit]:
    """Sizes the table for a vocabulary: by its own size, if it has stopped growing when the table is built."""
    rows = max(facts.largest, vocabulary.base_size - 1)
    while vocabulary.text(rows) is not None:
        rows += 1
    changed = facts.bindings.of_name(variable_of(vocabulary.path), None)
    size, order = facts.size, facts.bindings.program.top_level
    is_settled = size and changed and size.statement in order and order.index(changed[0]) < order.index(size.statement)
    return resized(facts, rows, vocabulary.size_code if is_settled else None)


def resized_embeddings(facts: Facts, model: Layer, size: str, tokenizer: str | None) -> list[Edit]:
    """Resizes once the model and the new tokens are there, and if possible before the model is wrapped for LoRA."""
    bindings, order = facts.bindings, facts.bindings.program.top_level
    added = [each for each in bindings.of_name(tokenizer, None)[:1] if each in order] if tokenizer else []
    for statement, call in bindings.calls_to("get_peft_model"):
        is_later = statement in order and all(order.index(each) < order.index(statement) for each in added)
        if call.args and is_later:
            return [before(statement, f"{statement.code(call.args[0])}.resize_token_embeddings({size})")]
    line = f"{model.path}.resize_token_embeddings({size})"
    places: list[Statement] = [*added, *filter(None, [bindings.definition(variable_of(model.path))])]
    return first_pasteable(facts, [after(max(places, key=order.index), line)] if places else [], [Edit(line)])


def trainable_embeddings(facts: Facts, model: Layer) -> list[Edit]:
    """Adds the embedding and the head to the modules that the user's LoraConfig trains."""
    table = facts.limit.layer
    names = [table.path.rpartition(".")[2]] if table and peek.is_a(table.module, nn.Embedding) else []
    names += ["lm_head"] if names and peek.attribute(model.module, "lm_head") is not None else []
    for statement, call in facts.bindings.calls_to("LoraConfig") if names else ():
        given = argument(call, None, "modules_to_save")
        code = f"[*{statement.code(given)}, {str(names)[1:]}" if given else str(names)
        return [with_keywords(statement, call, modules_to_save=code)]
    return []


def _with_num_labels(facts: Facts, count: int) -> list[Edit]:
    """Sets `num_labels` where a transformers model or its config is built, and drops name maps of the old size."""
    owner = facts.limit.configured
    if not owner:
        return []
    kind, config = peek.class_name(owner.module), peek.class_name(peek.attribute(owner.module, "config"))
    extra = {"ignore_mismatched_sizes": True} if transformers.checkpoint_has_head(owner.module) else {}
    for statement, call in facts.bindings.calls:
        maker = ast.unparse(call.func).removesuffix(".from_pretrained").rpartition(".")[2]
        is_model = called(call) == "from_pretrained" and (maker == kind or maker.startswith("AutoModelFor"))
        if (is_model and not argument(call, None, "config")) or maker in (config, "AutoConfig"):
            maps = {
                name: facts.bindings.value(argument(call, None, name), statement) for name in ("id2label", "label2id")
            }
            stale = {name: None for name, value in maps.items() if peek.length(value) != count}
            return [with_keywords(statement, call, num_labels=count, **stale, **(extra if is_model else {}))]
    return []


def _layer_arguments(module: object, size: int) -> list[str] | None:
    if peek.package_of(type(module)) != "torch":
        return None
    own = peek.attributes(module)
    if peek.is_a(module, nn.Embedding, nn.EmbeddingBag):
        kept = [name for name in ("padding_idx", "max_norm", "sparse", "mode") if own.get(name) not in (None, "mean")]
        keywords = [f"{name}={own[name]!r}" for name in kept if own[name] is not False]
        return [str(size), str(own["embedding_dim"]), *keywords]
    options = [str(own.get("in_features", own.get("in_channels"))), str(size)]
    for name, default in _CONVOLUTION_DEFAULTS.items():
        value = own.get(name, default)
        value = value[0] if type(value) is tuple and len(set(value)) == 1 else value
        if value != default:
            options.append(f"{name}={value!r}")
    return options if peek.attribute(module, "bias") is not None else [*options, "bias=False"]
