"""Builds the report of a finding: the samples behind it, the origin of the bad value, and advice."""
