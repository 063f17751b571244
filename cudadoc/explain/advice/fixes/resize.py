"""Lines that give a layer or a table a new size, where it is built."""

import ast

from torch import nn

from ....program.adapters import transformers
from ....program.objects import peek
from ....program.source.nodes import argument, called, variable_of
from ..facts import Facts
from .edits import Edit, after, first_pasteable, replace, with_keywords


def resized(facts: Facts, needed: int, code: str | None = None) -> list[Edit]:
    """Gives the layer a new size. `code` is an expression for that, which is preferred where its names exist."""
    if facts.is_pretrained and facts.limit.key == "num_labels":
        return _with_num_labels(facts, needed)
    if (size := facts.size) and size.added:
        return [replace(size.statement, {size.node: str(needed - size.added)})]
    if size:
        is_counted = not isinstance(size.node, ast.Constant) and needed == facts.bound + 1
        plain = f"{size.code} + 1" if is_counted and not isinstance(size.node, ast.IfExp) else str(needed)
        edits = [replace(size.statement, {size.node: each}) for each in (code, plain) if each and each != size.code]
        return first_pasteable(facts, *([edit] for edit in edits))
    return [] if facts.is_pretrained else _replaced_layer(facts, needed)


def _replaced_layer(facts: Facts, needed: int) -> list[Edit]:
    """Replaces the layer straight after the model is built, and so before an optimizer collects its parameters."""
    layer, kind = facts.limit.layer, type(facts.table)
    built = facts.bindings.definition(variable_of(layer.path)) if layer else None
    if not layer or not built or kind not in (nn.Embedding, nn.Linear):
        return []
    own = peek.attributes(layer.module)
    if kind is nn.Embedding:
        kept = [
            name for name in ("padding_idx", "max_norm", "sparse") if own[name] is not None and own[name] is not False
        ]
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
