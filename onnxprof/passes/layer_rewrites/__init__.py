"""Passes that write one layer in another way, for which the runtime has other kernels.

None of them claims to be faster. Experiments time each on the layers that it fits.
"""
