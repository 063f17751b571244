"""Rules that hold only for one library's objects or calls. What they know of the library comes from its adapter."""
