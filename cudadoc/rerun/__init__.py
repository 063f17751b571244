"""The replay: a failed cell run again on the CPU, in a process of its own."""
