"""Which samples of which dataset went into a batch, and which of them hold a bad value."""
