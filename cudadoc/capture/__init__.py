"""Sees each risky operator before it runs: to record its arguments, or to stop it."""
