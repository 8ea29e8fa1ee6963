"""Ways to time a model's kernels: inserted timestamp nodes, profiler traces and CUPTI."""
