"""Records the loads and calls of the sessions in a running program.

This package is copied into the program's environment. It needs only Python 3.8, numpy and
onnxruntime, and it imports nothing from the rest of onnxprof.
"""
