"""What `%%cudadebug --dry-run` checked, and what it could not."""

from dataclasses import dataclass, field

from .advice import Advice
from .finding import Finding, Valid
from .origin import Link, Scan
from .site import Site


@dataclass
class Limit:
    """A range that a call requires of its argument, and how the data keeps to it."""

    call: str
    site: Site
    valid: Valid
    link: Link | None = None  # from a batch to the argument. None if no field is known to give it
    scan: Scan | None = None  # of that field, in every loader that gave it to such a call
    finding: Finding | None = None  # set once the call was seen to get a bad value, with the fields below
    advice: list[Advice] = field(default_factory=list)
    suggestions: list[str] = field(default_factory=list)
    rerun: list[int] = field(default_factory=list)
    rerun_notes: list[str] = field(default_factory=list)

    @property
    def is_broken(self) -> bool:
        return bool(self.finding or (self.scan and self.scan.offender_count))


@dataclass
class DryRun:
    limits: list[Limit] = field(default_factory=list)
    unjudged: list[str] = field(default_factory=list)  # what it could not check, a sentence each
