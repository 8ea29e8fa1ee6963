"""An ONNX model's file, graph and shapes."""
