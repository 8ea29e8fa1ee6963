"""The functions and result objects that `onnxprof` exports."""
