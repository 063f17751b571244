"""Where a bad value came from.

In the replay, tracer gives every storage a trail, batches remembers which samples each batch held, and follower turns
both into an Origin. In the kernel, inference continues the trail through the source of earlier cells. scan checks a
whole dataset.
"""
