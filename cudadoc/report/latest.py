"""The newest report of this process, from a notebook or a script."""

from . import Report

report: Report | None = None
