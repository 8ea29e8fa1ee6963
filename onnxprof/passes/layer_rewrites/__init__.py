"""The table of equal forms: other ways to write a layer, for which the runtime has other kernels.

No form claims to be faster. Experiments time each on the layers that it fits.
"""

from onnxprof.passes.layer_rewrites.layer import FORMS

__all__ = ["FORMS", "arithmetic", "axes", "moves", "products", "windows"]
