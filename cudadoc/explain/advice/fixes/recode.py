"""Lines that renumber or rescale the values of every split: where they are stored, or else where they are read."""

import ast
from typing import NamedTuple

from torch.utils.data import DataLoader

from ....program.adapters import adapt, torchvision
from ....program.source.document import Statement
from ....program.source.edits import Edit, after, before, merged, operand, put_through, replace, with_keywords
from ....program.source.nodes import argument, bare, called
from ....report.render.words import listed
from ...fix import Promise
from ..facts import Facts
from ..facts.columns import Column
from ..facts.suspects import Suspect
from ..hypothesis import Remedy
from .pasting import unused_name
from .samples import last_change

_MAX_SPELLED_OUT = 24
_MAKE_TENSORS = ("tensor", "as_tensor", "from_numpy", "long", "LongTensor")


class Recode(NamedTuple):
    """Templates with {x} for each kind of container, and what they do to the values."""

    tensor: str
    array: str
    series: str
    number: str
    mapping: dict[int, int]
    divisor: float = 1
    setup: str = ""  # a line that must come first

    def promise(self, columns: list[Column], at_call: bool = False) -> Promise:
        paths = [column.path for column in columns if column.container != "other"]
        return Promise(self.mapping, self.divisor, at_call, columns=paths)


def arithmetic(template: str, mapping: dict[int, int], divisor: float = 1) -> Recode:
    return Recode(template, template, template, template, mapping, divisor)


def shift(facts: Facts, amount: int, first: int = 0) -> Recode:
    """Adds an amount to all values but the ignored one, so that they run from `first` to the last valid one."""
    template = f"{{x}} {'+' if amount > 0 else '-'} {abs(amount)}"
    if (ignored := ignored_in_use(facts)) is not None:
        template += f" * ({{x}} != {ignored})"
    return arithmetic(template, {new - amount: new for new in range(first, facts.bound)})


def renumber(facts: Facts, values: list[int], first: int = 0) -> Recode | None:
    """Numbers these values, which are in order, from `first` without gaps."""
    numbers, ignored = {old: new for new, old in enumerate(values, first)}, ignored_in_use(facts)
    if len({new - old for old, new in numbers.items()}) == 1:
        return shift(facts, first - values[0], first)
    if len(moved := [(old, new) for old, new in numbers.items() if old != new]) == 1:
        old, new = moved[0]
        where = f"where({{x}} == {old}, {new}, {{x}})"
        number = f"({new} if {{x}} == {old} else {{x}})"
        return Recode(f"torch.{where}", f"np.{where}", f"{{x}}.replace({old}, {new})", number, numbers)
    setup, listing, mapping = "", str(values), str(numbers if ignored is None else {**numbers, ignored: ignored})
    if len(values) > _MAX_SPELLED_OUT:
        if not facts.column or ignored is not None or first:
            return None
        mapping = unused_name(facts, "number_of")
        stored = ", ".join(f"*{_elements(each)}" for each in facts.splits.roots)
        setup, listing = f"{mapping} = {{old: new for new, old in enumerate(sorted({{{stored}}}))}}", f"list({mapping})"
    offset = f" + {first}" if first else ""
    tensor = f"torch.searchsorted(torch.tensor({listing}, device={{x}}.device), {{x}}){offset}"
    array = f"np.searchsorted({listing}, {{x}}){offset}"
    if ignored is not None:
        tensor = f"torch.where({{x}} == {ignored}, {{x}}, {tensor})"
        array = f"np.where({{x}} == {ignored}, {{x}}, {array})"
    return Recode(tensor, array, f"{{x}}.map({mapping})", f"{mapping}[int({{x}})]", numbers, setup=setup)


def recode(facts: Facts, how: Recode | None) -> list[Remedy]:
    """Lists the ways to recode all splits. A split that holds other values than `how` expects is numbered rightly."""
    if how is None:
        return []

    def affected(columns: list[Column]) -> list[Column]:
        return [each for each in columns if each.counts.keys() <= {*how.mapping, facts.ignored}]

    splits = facts.splits
    found: list[Remedy] = []
    promise = how.promise(affected(splits.family))
    for columns in (affected(splits.roots), affected(splits.leaves)):
        if edits := _in_columns(facts, how, columns):
            found.append(Remedy(edits, promise if not found else how.promise(columns), _coverage(facts, columns)))
    is_shifted_elsewhere = any(set(each.counts) == set(map(str, how.mapping.values())) for each in facts.scanned[1:])
    if found and is_shifted_elsewhere and (own := affected(splits.family[:1])):  # on the way to another loader
        found.append(Remedy(_in_columns(facts, how, own), how.promise(own)))
    # Where the values are read, a stored split that the program uses directly would be missed.
    held = (each for each in splits.family if each.container != "other")
    stored = [f"`{each.path}`" for each in held if facts.stored_at(each.holder) is not None]
    if not how.setup and not (len(stored) > 1 and facts.column and facts.column.statement):
        on_cpu = how._replace(tensor=how.tensor.replace(", device={x}.device", ""))
        note = f"That changes what is read, and not what is stored in {listed(stored)}." if stored else ""
        found += [Remedy(at(facts, on_cpu), how.promise([]), note) for at in (_in_dataset, _in_tensor_datasets)]
        found.append(Remedy(_in_collator(facts, how), how.promise([]), note))
    if not how.setup and not splits.relatives and len(facts.namespace.of_type(DataLoader)) <= 1:
        note = "Do the same wherever else they are read, such as in an evaluation."
        found.append(Remedy(at_the_call(facts, how.tensor), how.promise([], at_call=True), note))
    maps = [each.path for each in facts.classes if each.numbers.keys() == how.mapping.keys()]
    rest = _left_alone(facts, maps)
    found = [each._replace(note=f"{each.note} {rest}".strip()) for each in found if each.edits]
    return [*_in_class_map(facts, how, maps, promise), *found]


def _left_alone(facts: Facts, maps: list[str]) -> str:
    """Says what a fix does not renumber. `maps` give names to just the old numbers, which may be chance."""
    sentences = []
    if alike := [f"`{each.path}`" for each in facts.splits.look_alikes]:
        sentences.append(f"The same values are in {listed(alike)}: if that is another split, change it too.")
    if maps:
        sentences.append(f"If the names in {listed([f'`{each}`' for each in maps])} are these classes, renumber them.")
    if facts.is_class or facts.is_binary_label:
        sentences.append("Labels kept elsewhere or loaded later, and class names kept by number, need the same change.")
    return " ".join(sentences)


def _in_class_map(facts: Facts, how: Recode, maps: list[str], promise: Promise) -> list[Remedy]:
    """Renumbers the earliest dict that the labels are looked up in, so that whatever is made from it follows."""
    program, hops = facts.bindings.program, (hop for hop in facts.flow[::-1] if isinstance(hop.node, ast.Name))
    name = next((it.node.id for it in hops if it.node.id in maps and not it.statement.function_owning(it.node.id)), "")
    table, made = facts.variables.get(name), next((at for at in program.writers(name, None) if not at.definition), None)
    if how.setup or type(table) is not dict or not made:
        return []
    number, is_by_name = how.number.replace("{x}", "number"), str in map(type, table)
    pairs = f"name: {number} for name, number" if is_by_name else f"{number}: name for number, name"
    later = program.top_level[program.top_level.index(made) + 1 :]
    following = {name}.union(*(each.binds for each in map(program.effects, later) if name in each.reads))
    note = _left_alone(facts, [each for each in maps if each not in following])
    return [Remedy([after(made, f"{name} = {{{pairs} in {name}.items()}}")], promise, note)]


def _coverage(facts: Facts, columns: list[Column]) -> str:
    """Names the other splits that the lines change."""
    others = [f"`{each.path}`" for each in columns if each is not facts.column]
    return f"{listed(others)} must change in the same way." if others and len(columns) > 1 else ""


def at_the_call(facts: Facts, template: str) -> list[Edit]:
    """Changes a fresh batch before the call, so that the lines below it agree, and anything else within the call."""
    if (hop := facts.passed) is None:
        return []
    if hop.keys:
        item = f'{operand(hop.statement, hop.node)}["{hop.keys[0]}"]'
        return [before(hop.statement, f"{item} = {template.replace('{x}', item)}")]
    name = bare(hop.node)
    definition = facts.bindings.last_new_values(name.id, hop.statement) if isinstance(name, ast.Name) else None
    if isinstance(name, ast.Name) and definition and definition.is_in_loop:
        return [before(hop.statement, f"{name.id} = {template.replace('{x}', name.id)}")]
    return [put_through(hop.statement, hop.node, template)]


def without_shift(facts: Facts, suspect: Suspect) -> list[Remedy]:
    """Takes a `+ 1` or a `-= 1` out, also of the same statement for another split."""
    edits, variables = [], {each.variable for each in facts.splits.family}
    for twin, part in facts.bindings.twins(suspect.statement, suspect.node):
        effects = facts.bindings.program.effects(twin)
        if twin is suspect.statement or twin.definition or variables & (effects.may_bind | effects.changes):
            edit = replace(twin, {part: twin.code(part.left) if isinstance(part, ast.BinOp) else "pass"})
            target, _, value = edit.code.partition(" = ")
            edits.append(edit._replace(code="pass") if target == value else edit)
    undoing, at_call = shift(facts, -suspect.amount), suspect.stage == "loop"
    return [Remedy(edits, undoing.promise([facts.column] if facts.column and not at_call else [], at_call))]


def _in_columns(facts: Facts, how: Recode, columns: list[Column]) -> list[Edit]:
    if not columns or any(facts.stored_at(column.holder) is None for column in columns):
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
    number = how.number.replace("{x}", f"row[{key!r}]")
    changed = f"{key!r}: {number}"
    if column.container == "records":
        fields = (number if place == key else f"row[{place}]" for place in range(len(column.value[0])))
        row = f"({', '.join(fields)})" if type(column.value[0]) is tuple else f"{{**row, {changed}}}"
        return f"{holder} = [{row} for row in {holder}]"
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
    for number, hop in enumerate(hops := facts.flow_in_dataset or (facts.flow if facts.passed else [])):
        node, statement = hop.node, hop.statement
        is_field = statement.site.function == "__getitem__" and not hop.keys
        if is_field and isinstance(node, ast.expr) and not isinstance(node, (ast.Tuple, ast.Dict)):
            is_tensor = any(called(each.node) in _MAKE_TENSORS for each in hops[number:])
            template = how.tensor if is_tensor else how.number if is_number or how.number == how.tensor else None
            return [put_through(statement, node, template)] if template else []
        is_builtin = isinstance(statement.node, ast.Assign) and statement.node.value is node and is_number
        if is_builtin and isinstance(node, ast.Call) and not argument(node, None, "target_transform"):
            made = facts.bindings.value(statement.node.targets[0], statement)  # type: ignore[attr-defined]
            if torchvision.is_labelled_dataset(made):
                same = {each.text: (each, call) for each, call in facts.bindings.calls_to(called(node))[::-1]}
                function = f"lambda label: {how.number.replace('{x}', 'label')}"
                return [with_keywords(each, call, target_transform=function) for each, call in same.values()]
    return []


def _in_collator(facts: Facts, how: Recode) -> list[Edit]:
    """Recodes the labels that the user's collator returns. It leaves sequences alone, which may be padded."""
    if facts.role != "label" or len(facts.shape) != 1:
        return []
    hops = (hop for hop in facts.flow if hop.stage == "collator" and isinstance(hop.statement.node, ast.Return))
    return [put_through(hop.statement, hop.node, how.tensor) for hop in hops if not hop.keys][:1]


def _in_tensor_datasets(facts: Facts, how: Recode) -> list[Edit]:
    """Recodes one argument of the `TensorDataset` on the value's way, and of each like it in the same cell."""
    hop = next((each for each in facts.flow if called(each.node) == "TensorDataset" and each.keys), None)
    if not hop or not isinstance(call := hop.node, ast.Call) or type(position := hop.keys[0]) is not int:
        return []
    made = (each for each in facts.bindings.calls_to("TensorDataset") if each[0].document is hop.statement.document)
    given = [(at, each.args[position]) for at, each in made if len(each.args) == len(call.args) > position]
    return merged([(at, {node: how.tensor.replace("{x}", operand(at, node))}) for at, node in given])


def _elements(column: Column) -> str:
    return f"{column.path}.flatten().tolist()" if column.container in ("tensor", "array") else column.path


def ignored_in_use(facts: Facts) -> int | None:
    """Returns the loss's `ignore_index`, if the user chose it or the data holds it."""
    ignored, picture = facts.ignored, facts.finding.picture
    is_seen = bool(picture and any(bar.state == "ignored" for bar in picture.bars))
    is_stored = bool(facts.column and ignored in facts.column.counts)
    return ignored if is_seen or is_stored or ignored not in (None, -100) else None
