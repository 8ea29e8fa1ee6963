"""Descriptions of the machine, its GPUs, its onnxruntime and the execution providers."""
