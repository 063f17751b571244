"""`python -m cudadoc.selfcheck`, for a machine without Jupyter."""

from . import run

print(run())
