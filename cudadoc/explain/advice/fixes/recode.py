"""Lines that renumber labels or ids: where they are stored if that can be found, and for every split."""

import ast
from typing import NamedTuple

from ....program.adapters import adapt
from ....program.objects import peek
from ....program.source.document import Statement
from ....program.source.nodes import argument, bare, called
from ..facts import Facts
from ..facts.columns import Column
from .edits import Edit, after, before, operand, pasteable, put_through, replace, twins, unused_name, with_keywords

_MAX_SPELLED_OUT = 24
_EVERYWHERE = " Do the same wherever else they are read, such as in the evaluation."


class Recode(NamedTuple):
    """Templates with {x}, for each kind of container."""

    tensor: str
    array: str
    series: str
    number: str
    setup: str = ""  # a line that must come first


def arithmetic(template: str) -> Recode:
    return Recode(template, template, template, template)


def shift(facts: Facts, amount: int) -> Recode:
    """Adds an amount to all values but the ignored one."""
    sign = "+" if amount > 0 else "-"
    if (ignored := ignored_in_use(facts)) is not None:
        return arithmetic(f"{{x}} {sign} {abs(amount)} * ({{x}} != {ignored})")
    return arithmetic(f"{{x}} {sign} {abs(amount)}")


def renumber(facts: Facts, values: list[int]) -> Recode | None:
    """Makes these values, which are in order, 0, 1, 2 and so on."""
    numbers, ignored = {old: new for new, old in enumerate(values)}, ignored_in_use(facts)
    moved = [(old, new) for old, new in numbers.items() if old != new]
    if len(moved) == 1:
        old, new = moved[0]
        where = f"where({{x}} == {old}, {new}, {{x}})"
        number = f"({new} if {{x}} == {old} else {{x}})"
        return Recode(f"torch.{where}", f"np.{where}", f"{{x}}.replace({old}, {new})", number)
    setup, listing, mapping = "", str(values), str(numbers if ignored is None else {**numbers, ignored: ignored})
    if len(values) > _MAX_SPELLED_OUT:
        if not facts.column or ignored is not None:
            return None
        mapping = unused_name(facts, "number_of")
        stored = ", ".join(f"*{_elements(each)}" for each in [facts.column, *facts.splits])
        setup, listing = f"{mapping} = {{old: new for new, old in enumerate(sorted({{{stored}}}))}}", f"list({mapping})"
    tensor = f"torch.searchsorted(torch.tensor({listing}, device={{x}}.device), {{x}})"
    array = f"np.searchsorted({listing}, {{x}})"
    if ignored is not None:
        tensor = f"torch.where({{x}} == {ignored}, {{x}}, {tensor})"
        array = f"np.where({{x}} == {ignored}, {{x}}, {array})"
    return Recode(tensor, array, f"{{x}}.map({mapping})", f"{mapping}[int({{x}})]", setup)


def recode(facts: Facts, how: Recode | None, splits: list[Column] | None = None) -> tuple[str, list[Edit]]:
    """Returns a sentence on what the edits cover, and the edits. By default they cover all the other splits."""
    if how is None:
        return "", []
    splits = facts.splits if splits is None else splits
    names = " and ".join(f"`{each.path}`" for each in splits)
    if facts.column and (edits := pasteable(facts, _in_columns(facts, how, [facts.column, *splits]))):
        return f" {names} must change in the same way." if splits else "", edits
    if how.setup:
        return _EVERYWHERE, []
    if edits := _in_dataset(facts, how):
        return "", edits
    return f" Do the same for {names}." if splits else _EVERYWHERE, at_the_call(facts, how.tensor)


def at_the_call(facts: Facts, template: str) -> list[Edit]:
    """Changes a batch before the call, so that the lines below it agree, and anything else within the call."""
    hop = facts.passed
    if hop is None or not isinstance(hop.node, ast.expr):
        return []
    if hop.keys:
        item = f'{operand(hop.statement, hop.node)}["{hop.keys[0]}"]'
        return [before(hop.statement, f"{item} = {template.replace('{x}', item)}")]
    name = bare(hop.node)
    definition = facts.bindings.definition(name.id, hop.statement) if isinstance(name, ast.Name) else None
    if isinstance(name, ast.Name) and definition and definition.is_in_loop:
        return [before(hop.statement, f"{name.id} = {template.replace('{x}', name.id)}")]
    return [put_through(hop.statement, hop.node, template)]


def without_shift(facts: Facts, statement: Statement, node: ast.AST) -> list[Edit]:
    """Takes a `+ 1` or a `-= 1` out, in every split."""
    edits = []
    for twin, part in twins(facts, statement, node):
        edit = replace(twin, {part: twin.code(part.left) if isinstance(part, ast.BinOp) else "pass"})
        target, _, value = edit.code.partition(" = ")
        edits.append(edit._replace(code="pass") if target == value else edit)
    return edits


def last_change(facts: Facts, column: Column) -> Statement | None:
    """Returns the last top-level statement that sets or changes the column's variable before it is read."""
    statements = facts.bindings.of_name(column.variable, column.statement)
    return next((each for each in statements if not each.definition), None)


def _in_columns(facts: Facts, how: Recode, columns: list[Column]) -> list[Edit]:
    if columns[0].statement is None:
        return []
    order = facts.bindings.program.top_level
    lines: dict[str, Statement] = {}
    for column in columns:
        line, place = _assignment(facts, how, column), last_change(facts, column)
        if line is None or place is None:
            return []
        lines[line] = place
    places = sorted(lines.values(), key=order.index)
    between = order[order.index(places[0]) + 1 : order.index(places[-1]) + 1]
    variables = {column.variable for column in columns}
    if not any(variables & facts.bindings.program.effects(each).reads for each in between if each not in places):
        return [after(places[-1], "\n".join(filter(None, [how.setup, *lines])))]
    return [] if how.setup else [after(place, line) for line, place in lines.items()]


def _assignment(facts: Facts, how: Recode, column: Column) -> str | None:
    """Returns the line that recodes a column where it is stored, if its container allows one."""
    holder, path, key = column.holder, column.path, column.key
    if column.numbers.lengths is not None:
        return None
    if column.container in ("tensor", "array", "series", "frame"):
        template = {"tensor": how.tensor, "array": how.array}.get(column.container, how.series)
        return f"{path} = {template.replace('{x}', path)}"
    if column.container == "list":
        return f"{path} = [{how.number.replace('{x}', 'value')} for value in {path}]"
    changed = f"{key!r}: {how.number.replace('{x}', f'row[{key!r}]')}"
    if column.container == "records" and type(key) is str:
        return f"{holder} = [{{**row, {changed}}} for row in {holder}]"
    if column.container == "arrow":
        is_split = bool(adapt(facts.variables.get(column.variable)).splits())
        holder = column.variable if is_split else holder
        return f"{holder} = {holder}.map(lambda row: {{{changed}}})"
    return None


def _in_dataset(facts: Facts, how: Recode) -> list[Edit]:
    """Recodes in the user's `__getitem__`, or by torchvision's `target_transform`. Both serve every split."""
    is_number = facts.role == "label" and len(facts.shape) == 1
    if any(isinstance(hop.node, ast.BinOp) and hop.stage in ("loop", "collator") for hop in facts.flow):
        return []  # the dataset gives other values than the call got
    for number, hop in enumerate(facts.flow):
        node, statement = hop.node, hop.statement
        is_returned = isinstance(statement.node, ast.Return) and statement.site.function == "__getitem__"
        if is_returned and not hop.keys and isinstance(node, ast.expr) and not isinstance(node, (ast.Tuple, ast.Dict)):
            is_tensor = any(called(each.node) in ("tensor", "from_numpy", "long") for each in facts.flow[number:])
            template = how.tensor if is_tensor else how.number if is_number or how.number == how.tensor else None
            return [put_through(statement, node, template)] if template else []
        is_builtin = isinstance(statement.node, ast.Assign) and statement.node.value is node and is_number
        if is_builtin and isinstance(node, ast.Call) and not argument(node, None, "target_transform"):
            made = facts.bindings.value(statement.node.targets[0], statement)  # type: ignore[attr-defined]
            if peek.package_of(type(made)) == "torchvision" and "target_transform" in peek.attributes(made):
                same = {each.text: (each, call) for each, call in facts.bindings.calls_to(called(node))[::-1]}
                function = f"lambda label: {how.number.replace('{x}', 'label')}"
                return [with_keywords(each, call, target_transform=function) for each, call in same.values()]
    return []


def _elements(column: Column) -> str:
    return f"{column.path}.flatten().tolist()" if column.container in ("tensor", "array") else column.path


def ignored_in_use(facts: Facts) -> int | None:
    """Returns the loss's `ignore_index`, if the user chose it or the data holds it."""
    ignored, picture = facts.ignored, facts.finding.picture
    is_seen = bool(picture and any(bar.state == "ignored" for bar in picture.bars))
    is_stored = bool(facts.column and ignored in facts.column.counts)
    return ignored if is_seen or is_stored or ignored not in (None, -100) else None
