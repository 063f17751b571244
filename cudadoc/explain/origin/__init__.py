"""Where a bad value came from: its samples, the earlier statements that made it, and what a replay traced."""
