"""The version number of onnxprof, shared by its full and its slim package."""

__version__ = "0.1.0"
