"""What a report says of where the value came from: its samples, its trail and the scan."""

from collections.abc import Iterator

from .. import Finding, Offender, Origin, Sample, Scan, SplitCount, Step
from .blocks import Block, Card, CodeLine, Marked, Name, Phrase, Table, name_list, say
from .safe import one_line
from .words import SHOWN_ITEMS, SHOWN_NAMES, counted, listed, number

_SHOWN_OFFENDERS = 10
_FOLDED_OFFENDERS = 50
_SCAN = {
    "running": "The scan is running.",
    "timed_out": "The scan ran out of time, so there may be more.",
    "cancelled": "The scan was stopped, so there may be more.",
    "failed": "The scan could not finish.",
}


def origin_blocks(finding: Finding) -> Iterator[Block]:
    """Yields what stays in view: the samples, and whether the fault is a NaN."""
    origin = finding.origin or Origin()
    if statement := _statement(origin):
        yield say(*statement)
    if origin.changes_when_read:
        dataset = Name(origin.dataset) if origin.dataset else "The dataset"
        unknown = "" if origin.link else " So no sample can be named."
        yield say(dataset, f" changes as it is read: loading a sample again gives other values.{unknown}")
    if origin.came_with:
        yield say("It came with ", *_samples(origin.came_with, origin), ".")
    cards = [card for card in map(_card, origin.shown_samples) if card.fields or card.thumbnail or card.title[1:]]
    yield from cards[:SHOWN_NAMES]
    shown = {sample.index for sample in origin.shown_samples}
    files = dict(zip(origin.samples, origin.sample_files, strict=False))
    rows: list[list[Phrase]] = [[(str(n),), (Name(file),)] for n, file in files.items() if file and n not in shown]
    if rows:
        yield Table(rows[:SHOWN_NAMES], ["Sample", "File"], obvious=not shown)
    if origin.from_non_finite:
        yield say("This index was computed from a NaN or inf, so that is the fault to look for.")
    if names := origin.non_finite_parameters:
        noun, verb = ("parameter", "holds") if len(names) == 1 else ("parameters", "hold")
        yield say(f"The {noun} ", *name_list(names), f" already {verb} NaN or inf.")
        if origin.parameters_changed_at:
            yield CodeLine(origin.parameters_changed_at, ("the last line that changed the weights (inferred)",))


def trail_blocks(finding: Finding) -> Iterator[Block]:
    """Yields the lines that made the value, oldest first."""
    origin = finding.origin or Origin()
    if origin.variable:
        yield say(Name(origin.variable), " already held the value when the cell began.")
    first, trail = origin.first_non_finite, origin.trail[-SHOWN_ITEMS:]
    steps = [first if first and (it.site.line_key, it.op) == (first.site.line_key, first.op) else it for it in trail]
    for step in [first, *steps] if first and first not in steps else steps:
        yield _step(step, is_first_non_finite=step is first)
    if origin.forward_site:
        node = Name(finding.backward) if finding.backward else "the failing node"
        yield CodeLine(origin.forward_site, ("the forward call that made ", node))
    if origin.index_changed:
        yield say("The index was changed between the forward call and the backward pass.")


def _samples(numbers: list[int], origin: Origin) -> Phrase:
    dataset = Name(origin.dataset) if origin.dataset else "the dataset"
    noun = f"{origin.unit} " if len(numbers) == 1 else f"{origin.unit}s "
    return (noun, *name_list(list(map(str, numbers)), plain=True), " of ", dataset)


def _statement(origin: Origin) -> Phrase:
    """Returns the sentence that says which samples, or which stage of loading, gave the value."""
    samples = _samples(origin.samples, origin)
    in_sample = (", in field ", Name(origin.sample_field)) if origin.sample_field else ()
    in_batch = ("field ", Name(origin.batch_field), " of the batch") if origin.batch_field else ("the batch",)
    in_batch = (Name(origin.arrays[0]),) if origin.arrays else in_batch
    converted = (", which is then converted as ", Name(f"x {origin.conversion}")) if origin.conversion else ()
    if origin.length_limit is not None:
        limit = f": at most {origin.length_limit:,} elements fit."
        if not origin.samples:
            return ("These are positions in ", *in_batch, ", which is too long", limit)
        verb = "is" if len(origin.samples) == 1 else "are"
        return ("In this batch, ", *samples, f" {verb} too long", *in_sample, limit)
    if origin.samples:
        lead = "Preprocessing put the value into " if origin.made_by == "transform" else "The value was already in "
        if origin.link and origin.link.test == "non_finite":
            lead = "A NaN or inf was already in "
        return (lead, *samples, *in_sample, *converted, ".")
    if origin.arrays and origin.made_by == "data":
        return ("The value was already in ", Name(origin.arrays[0]), *in_sample, *converted, ".")
    if origin.made_by == "collator":
        return ("The collator put the value into ", *in_batch, ". No sample holds it.")
    if converted:
        return ("The argument comes from ", *in_batch, *converted, ".")
    if origin.link and not origin.link.is_certain and not origin.came_with:
        return ("The value was written after loading: ", *in_batch, " does not hold it.")
    return ()


def _card(sample: Sample) -> Card:
    title: Phrase = (f"Sample {sample.index}",)
    if sample.row is not None:
        title += (" is row ", *_row(sample))
    others = ", ".join(file for file in sample.files if file != sample.file)
    fields = [
        ("the value is in" if sample.file_holds_value else "file", sample.file),
        ("it also reads" if sample.file else "it reads", others),
        ("length", None if sample.length is None else f"{sample.length:,}"),
        (sample.id_name or "", None if sample.id_name in sample.parts else sample.id),
        *sample.parts.items(),
    ]
    shown = [(one_line(name, 60), one_line(value, 400)) for name, value in fields if value]
    return Card(title, shown[:SHOWN_ITEMS], sample.thumbnail)


def _step(step: Step, is_first_non_finite: bool) -> CodeLine:
    note: Phrase = (step.note,) if step.note else ()
    if is_first_non_finite:
        note = (Marked("first NaN or inf"), *((", made by ", Name(step.op.removeprefix("aten::"))) if step.op else ()))
    if step.module:
        note += (" in " if note else "in ", Name(step.module))
    if step.step:
        note += (", " if note else "", f"on run {step.step + 1:,} of this line")
    if step.inferred:
        note += (" (inferred)" if note else "(inferred)",)
    return CodeLine(step.site, note)


def scan_blocks(scan: Scan) -> Iterator[Block]:
    if scan.state == "not_run":
        return
    if scan.scanned or (scan.state == "done" and scan.conclusive):
        yield say(*_scan_result(scan))
    if named := [split for split in scan.splits if split.name and (split.name != scan.dataset or scan.splits[1:])]:
        yield say(*_splits_read(named))
    if scan.offenders:
        yield _offenders(scan, 0, _SHOWN_OFFENDERS)
    if len(scan.offenders) > _SHOWN_OFFENDERS:
        yield say(f"Those are the first {_SHOWN_OFFENDERS} of the {scan.offender_count:,}.", quiet=True)
    if ending := " ".join(filter(None, [_SCAN.get(scan.state), scan.detail])):
        yield say(ending)


def _scan_result(scan: Scan) -> Phrase:
    whole = scan.total is None or scan.total <= scan.scanned
    extent = counted(scan.scanned, scan.unit) if whole else f"the first {scan.scanned:,} of {scan.total:,} {scan.unit}s"
    where = (extent, " in ", Name(scan.dataset)) if scan.dataset else (extent,)
    if not (scan.offender_count or scan.conclusive):
        return ("The scan read ", *where, " and did not meet the value.")
    count = Marked(f"{scan.offender_count:,}") if scan.offender_count else "None"
    holds, is_ = ("hold", "are") if scan.offender_count > 1 else ("holds", "is")
    fault = f" {holds} a bad value" if scan.length_limit is None else f" {is_} longer than {scan.length_limit:,}"
    field = (" in field ", Name(scan.field_name)) if scan.field_name else ()
    return (count, " of ", *where, fault, *field, f": {_tally(scan.value_counts)}." if scan.value_counts else ".")


def _splits_read(splits: list[SplitCount]) -> Phrase:
    phrase: Phrase = ()
    for split in splits[:SHOWN_ITEMS]:
        count = f"{split.bad_samples:,}" if split.bad_samples else "none"
        phrase += (", " if phrase else "It read ", Name(split.name or ""), f" ({count} of {split.samples:,} bad)")
    return (*phrase, f" and {len(splits) - SHOWN_ITEMS} more." if len(splits) > SHOWN_ITEMS else ".")


def more_offender_blocks(scan: Scan) -> Iterator[Block]:
    if len(scan.offenders) > _SHOWN_OFFENDERS:
        yield _offenders(scan, _SHOWN_OFFENDERS, _FOLDED_OFFENDERS)
    if len(scan.offenders) > _FOLDED_OFFENDERS:
        yield say(f"The report's field `scan.offenders` lists {len(scan.offenders):,}.", quiet=True)


def _offenders(scan: Scan, start: int, end: int) -> Table:
    """Lists some offenders, without the columns that are empty. Where it read several datasets, it names each."""
    header = [scan.unit.capitalize(), "Bad values" if scan.length_limit is None else "Length", "Row", "Id", "File"]
    rows: list[list[Phrase]] = [
        [
            (
                str(each.index),
                *((" of ", Name(each.dataset)) if each.dataset and not scan.dataset else ()),
                *((", which is ", Name(each.within)) if each.within else ()),
            ),
            (_tally(each.values) if each.length is None else f"{each.length:,}",),
            () if each.row is None else _row(each),
            (Name(one_line(f"{each.id_name}: {each.id}", 120)),) if each.id else (),
            (Name(each.file),) if each.file else (),
        ]
        for each in scan.offenders[start:end]
    ]
    used = [column for column in range(len(header)) if any(row[column] for row in rows)]
    return Table([[row[column] for column in used] for row in rows], [header[column] for column in used])


def _row(sample: Sample | Offender) -> Phrase:
    row = sample.row or ""
    return (row if row.isdecimal() else Name(row), " of ", Name(sample.table) if sample.table else "its table")


def _tally(counts: dict[str, int]) -> str:
    commonest = sorted(counts.items(), key=lambda item: -item[1])[:4]
    texts = [number(value) + (f" ({count:,} times)" if count > 1 else "") for value, count in commonest]
    return listed([*texts, "others"] if len(counts) > len(texts) else texts)
