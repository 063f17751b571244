"""Reads the user's program, without running it: its source, its objects, and the libraries that it uses."""
