"""Turns a model's name, its path or a PyTorch module into an ONNX file."""
