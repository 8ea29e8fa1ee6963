"""Passes that write one layer in another way, for which the runtime has other kernels.

None of them is always faster, so an experiment times each on the layers that it fits. Some only
hold at the samples' sizes, on tensors that are not empty, on finite values, or on small integers.
An If then tests each call, and runs the original layer for any other.
"""
