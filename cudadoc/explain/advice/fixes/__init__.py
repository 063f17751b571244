"""Writes the lines to paste, in the user's own names. Nothing here decides what the cause is."""
