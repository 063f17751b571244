"""Where a bad value came from: traced in the replay's process, and inferred from earlier cells in the kernel."""
