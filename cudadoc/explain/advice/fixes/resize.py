"""Lines that give a layer or a table a new size, where it is built."""

import ast

from torch import nn

from ....program.adapters import transformers
from ....program.objects import peek
from ....program.source.edits import Edit, after, replace, with_keywords
from ....program.source.nodes import argument, called, variable_of
from ..facts import Facts
from ..hypothesis import Remedy, remedy

_EMBEDDING_OPTIONS = ("padding_idx", "max_norm", "sparse")


def resized(facts: Facts, needed: int, code: str | None = None) -> list[Remedy]:
    """Lists the ways to give the layer a new size. `code` is an expression for that size, which is preferred."""
    if facts.is_pretrained and facts.limit.key == "num_labels":
        return remedy(_with_num_labels(facts, needed), new_size=needed)
    options = []
    for size in facts.sizes:
        is_counted = not isinstance(size.node, (ast.Constant, ast.IfExp)) and needed == facts.bound + 1
        plain = f"{size.code} + 1" if is_counted else str(needed)
        match size.node:
            case ast.BinOp(whole, ast.Sub(), ast.Constant(1)) if is_counted:
                plain = size.statement.code(whole)
        codes = [str(needed - size.added)] if size.added else [code, plain]
        options += [[replace(size.statement, {size.node: each})] for each in codes if each and each != size.code]
    if not options and not facts.is_pretrained:
        options = [_replaced_layer(facts, needed)]
    keeps_rows = facts.kind == "token" and has_loaded_weights(facts)
    return [each for edits in options for each in remedy(edits, new_size=needed, keeps_rows=keeps_rows)]


def has_loaded_weights(facts: Facts) -> bool:
    """Says whether the model with the failing layer got its weights from a checkpoint."""
    model = variable_of(facts.limit.layer.path) if facts.limit.layer else ""
    return any(each.calls("load_state_dict|from_pretrained|load") for each in facts.bindings.of_name(model, None))


def _replaced_layer(facts: Facts, needed: int) -> list[Edit]:
    """Replaces the layer straight after the model is built, and so before an optimizer collects its parameters."""
    layer, kind = facts.limit.layer, type(facts.table)
    built = facts.bindings.definition(variable_of(layer.path)) if layer else None
    if not layer or not built or kind not in (nn.Embedding, nn.Linear):
        return []
    own = peek.attributes(layer.module)
    if kind is nn.Embedding:
        kept = [name for name in _EMBEDDING_OPTIONS if own[name] is not None and own[name] is not False]
        options = [needed, own["embedding_dim"], *(f"{name}={own[name]}" for name in kept)]
    else:
        options = [own["in_features"], needed, f"bias={peek.attribute(layer.module, 'bias') is not None}"]
    made = f"nn.{kind.__name__}({', '.join(map(str, options))})"
    return [after(built, f"{layer.path} = {made}.to({layer.path}.weight)")]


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
            maps = {name: argument(call, None, name) for name in ("id2label", "label2id")}
            stale = {name: None for name in maps if peek.length(facts.bindings.value(maps[name], statement)) != count}
            return [with_keywords(statement, call, num_labels=count, **stale, **(extra if is_model else {}))]
    return []
