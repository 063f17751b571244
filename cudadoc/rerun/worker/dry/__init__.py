"""A dry run, inside the worker: `first_steps` cuts the loops, `limits` learns from them, and `run` reads the data."""
