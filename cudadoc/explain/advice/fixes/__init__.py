"""Writes the lines to paste that several causes need, in the user's own names. Nothing here decides the cause."""
