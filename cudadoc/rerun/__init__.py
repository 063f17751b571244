"""Replays and scans. A replay runs the failing step, or else its cell, in a worker: a new process that has no GPU.

The modules here run in the kernel, and those in `worker` run in that process. `job` is all that crosses between them.
"""
