"""Turns a name, a file or a module into an ONNX file."""
