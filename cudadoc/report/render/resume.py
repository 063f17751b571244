"""Words the offer to resume a stopped cell, and the account of a resume."""

from collections.abc import Iterator

from .. import Resume, Skipped
from .blocks import Block, Marked, Name, Paragraph, Phrase, name_list, say
from .words import SHOWN_ITEMS, counted

_SHOWN_SAMPLES = 30


def resume_blocks(resume: Resume) -> Iterator[Block]:
    offer = (
        ": press the button below, or run `%cudadoc resume`. The cell continues at its next batch, and no "
        "training is lost. Later bad batches are skipped too, and listed at the end."
    )
    states = {
        "offered": Paragraph((Marked("Skip this batch and go on"), offer), name="offer"),
        "refused": say(f"The cell cannot be resumed: {resume.detail}."),
        "running": say("The cell was resumed at its next batch."),
        "done": say(Marked("The cell was resumed, and ran to its end.")),
        "ended": say(Marked("The cell was resumed, but did not reach its end"), f": {resume.detail}."),
    }
    if resume.state in states:
        yield states[resume.state]
    for each in resume.skipped[:SHOWN_ITEMS]:
        count = "1 batch was" if each.batches == 1 else f"{each.batches:,} batches were"
        loop = "training loop" if each.trains else "loop", *((" over ", Name(each.loader)) if each.loader else ())
        yield say(f"{count} skipped in the ", *loop, f" at {each.where}. ", *_samples(each))
        if not each.trains:
            lost = f"up to {counted(each.most_samples, 'sample')} in a pass" if each.most_samples else "those batches"
            mean = "a mean that divides by the full length is too low"
            yield say(f"Whatever that loop measures or collects leaves out {lost}, good ones too, and {mean}.")


def _samples(skipped: Skipped) -> Phrase:
    if not (numbers := list(map(str, skipped.bad_samples))):
        return ("The bad value could not be traced to samples there.",)
    named = "".join(name_list(numbers, plain=True, most=_SHOWN_SAMPLES))
    dataset = (" of ", Name(skipped.dataset)) if skipped.dataset else ()
    untraced = f" In {skipped.untraced:,} of the batches, none could be named." if skipped.untraced else ""
    plural, verb = ("s", "are") if numbers[1:] else ("", "is")
    return (f"{skipped.unit.capitalize()}{plural} {named}", *dataset, f" {verb} bad.{untraced}")
