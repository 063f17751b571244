"""The replay: runs the failing cell again in a new process that has no GPU.

In the kernel:  replay decides which attempts to make, process runs each, and lineage picks earlier cells.
In the worker:  worker is the entry point, contain keeps it harmless, gpu lets CUDA code run unedited,
                cells runs the source, and witness stops at the bad call.
"""
