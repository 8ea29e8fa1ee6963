"""Passes that replace one layer with equivalent operators, which the runtime may run faster.

No rewrite is always faster, so each is benchmarked on the layers that it matches. Some are correct
only for certain inputs: the samples' shapes, non-empty tensors, finite values or small integers.
Those are wrapped in an If that runs the original layer for any other input.
"""
