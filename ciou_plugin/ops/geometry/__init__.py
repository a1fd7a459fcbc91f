"""The geometry, written once.

As they stand these files run on torch tensors. `backends.binding` gives the same functions to Numba and to
Triton, with their own primitives in place of torch's. So the code keeps to what all three understand:
arithmetic, comparisons, tuples and named tuples, float literals, and `if` on options only. A setting or a
number in capitals stands to the right of its operator, which Triton's interpreter needs.
"""
