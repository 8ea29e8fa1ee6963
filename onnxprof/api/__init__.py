"""The functions that `onnxprof` exports."""
