"""The ways to time a model's kernels: clock nodes, traces and a device's own records."""
