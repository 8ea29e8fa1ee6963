"""Makes cases ready to run, checks their outputs, and benchmarks them interleaved."""
