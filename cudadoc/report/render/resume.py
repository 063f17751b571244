"""Words the offer to resume a stopped cell, and the account of a resume."""

from collections.abc import Iterator

from .. import Resume, Skipped
from .blocks import Block, Marked, Name, Phrase, say
from .words import SHOWN_ITEMS, counted, listed

_SHOWN_SAMPLES = 30


def resume_blocks(resume: Resume) -> Iterator[Block]:
    match resume.state:
        case "offered":
            yield say(
                Marked("Skip this batch and go on"),
                ": press the button below, or run `%cudadoc resume`. The cell continues at its next batch, and no "
                "training is lost. Later bad batches are skipped too, and listed at the end.",
            )
        case "refused":
            yield say(f"The cell cannot be resumed: {resume.detail}.")
        case "running":
            yield say("The cell was resumed at its next batch.")
        case "done":
            yield say(Marked("The cell was resumed, and ran to its end."))
        case "ended":
            yield say(Marked("The cell was resumed, but did not reach its end"), f": {resume.detail}.")
    for each in resume.skipped[:SHOWN_ITEMS]:
        yield say(*_skipped(each), *_samples(each))
        if not each.trains:
            lost = f"up to {counted(each.most_samples, 'sample')} in a pass" if each.most_samples else "those batches"
            yield say(
                f"Whatever that loop measures or collects leaves out {lost}, good ones too, and a mean that "
                "divides by the full length is too low."
            )


def _skipped(skipped: Skipped) -> Phrase:
    count = "1 batch was" if skipped.batches == 1 else f"{skipped.batches:,} batches were"
    loader = (" over ", Name(skipped.loader)) if skipped.loader else ()
    return (
        f"{count} skipped in the {'training loop' if skipped.trains else 'loop'}",
        *loader,
        f" at {skipped.where}. ",
    )


def _samples(skipped: Skipped) -> Phrase:
    numbers, more = list(map(str, skipped.bad_samples[:_SHOWN_SAMPLES])), skipped.bad_samples[_SHOWN_SAMPLES:]
    if not numbers:
        return ("The bad value could not be traced to samples there.",)
    named = listed([*numbers, f"{len(more):,} more"] if more else numbers)
    dataset = (" of ", Name(skipped.dataset)) if skipped.dataset else ()
    untraced = f" In {skipped.untraced:,} of the batches, none could be named." if skipped.untraced else ""
    plural, verb = ("s", "are") if numbers[1:] else ("", "is")
    return (f"{skipped.unit.capitalize()}{plural} {named}", *dataset, f" {verb} bad.{untraced}")
