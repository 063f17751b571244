"""The benchmark. Run `python -m bench [SECTION ...]` from the top of the repository."""
