"""Goes on with a cell that a stop has ended, at its next batch.

The result is that of the same program with the batch loop's body in `try: ... except StoppedCallError: continue`.
`held` keeps the loops' own iterators at the stop, `batch_loop` picks the loop, `rest` writes the code that goes on,
and `since` undoes or notices what other cells did meanwhile. Whatever cannot be exact raises `Refusal`, before anything
is changed. `stopped_cell` runs the rest, and `offer` knows whether it may.
"""
