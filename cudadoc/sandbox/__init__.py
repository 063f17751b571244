"""Keeps a replay from doing harm: its file changes go to scratch, and it reaches no program, network or keyboard.

This guards against ordinary notebook code, not against code that tries to escape. Importing it changes nothing.
"""

from .containment import NotEnforced, Sandbox, install
from .enforcement import confine, describe, dismiss, is_enforced, warning
from .refusals import Refusal
from .variables import ALLOWABLE, environment

__all__ = [
    "ALLOWABLE",
    "NotEnforced",
    "Refusal",
    "Sandbox",
    "confine",
    "describe",
    "dismiss",
    "environment",
    "install",
    "is_enforced",
    "warning",
]
