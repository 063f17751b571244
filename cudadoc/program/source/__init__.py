"""The user's code: cells as typed, what they read and write, and which frames are the user's own."""
