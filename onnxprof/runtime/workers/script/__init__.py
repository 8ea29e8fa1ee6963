"""The code that runs inside a worker process, which holds a runtime session.

It may run under another environment's interpreter (Python 3.10, onnxruntime 1.20 or later), so it
uses only the standard library, numpy and onnxruntime, and imports its own modules relatively.
Only `pytorch.py` needs more, and it is imported when a case asks for it.
"""
