"""Follows each operator in a replay, to find the lines that made the bad value."""
