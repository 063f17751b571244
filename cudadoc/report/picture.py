"""The part of the checked tensor that a report draws."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Picture:
    pass
